"""Sending one batch through every stage of a run, so that a mistake shows before any long work."""

import tempfile
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import nn

from paring.callbacks.building import build_methods
from paring.callbacks.order import begin, finish
from paring.config.plugins import methods_in
from paring.errors import HopelessError, NothingScoredError, ParingError, ParingWarning
from paring.graph.calls import copy_of
from paring.graph.statelessness import require_stateless
from paring.layers.adoption import make_compressible
from paring.layers.macs import layer_macs
from paring.reports.terminal import Bars
from paring.run.context import RunContext
from paring.run.method_context import context_for
from paring.run.shipping.files import dense_artifact, exporting, graphs_of, write_plain
from paring.run.storage.folder import RunFolder
from paring.run.training.module import set_training_mode
from paring.scoring.scorer import batch_loss
from paring.system.files import PlainData
from paring.system.seeding import kept_generators

# A run counts as long if it takes this many training steps, or this many MACs over all its samples.
_MANY_STEPS = 200
_MANY_MACS = 5e12  # which take a minute or two on one core
_ADVICE = "\nThis showed on one batch, before any long work."


def _is_long(run: RunContext, model: nn.Module, untrained: bool) -> bool:
    """Return whether the work ahead is long enough to justify rehearsing the compressed export too."""
    config = run.config
    data = run.data
    batches = data.batch_count("train")
    steps = batches * (config.trainer.max_epochs or 0)
    if config.trainer.max_steps > 0:  # Lightning's -1 means no limit
        steps = min(steps, config.trainer.max_steps)
    if untrained:
        steps += batches * config.baseline.epochs
    # This is a rough count of forward passes, in which each calibration or training sample counts as three.
    passes = min(config.calibration.samples, data.size("train")) * 3
    passes += 3 * steps * data.size("train") // batches
    _, macs_per_pass = layer_macs(model, run.sample(model, 1))
    return steps >= _MANY_STEPS or macs_per_pass * passes >= _MANY_MACS


def _compressed_quickly(run: RunContext, model: nn.Module) -> RunContext:
    """Compress `model` in place from a few samples, with each method's cheapest options.

    Return the run's context with the config that was used for this.
    """
    cheap: PlainData = {
        "calibration": {"samples": 2, "views": 1},
        "trainer": run.config.trainer.changed(max_epochs=0),
    }
    for method in methods_in(run.config):
        section = run.config.choice(method.group)
        # `method.rehearsal` holds the method's cheapest options. A method that has None there is switched off.
        cheap[method.group] = {"kind": "none"} if method.rehearsal is None else section.changed(**method.rehearsal)
    run = replace(run.with_config(**cheap), bars=Bars(enabled=False))
    context = context_for(run)
    make_compressible(model, context.example)  # swaps in layers that can be masked and quantized
    context.on_finding = lambda name: None  # a rehearsal's scans and plans are not saved
    methods = build_methods(run.config)
    # Run what the methods do before and after a training, with no training in between.
    begin(methods, model, context)
    finish(methods)
    return run


def _try_training(run: RunContext, model: nn.Module) -> None:
    """Run one forward and backward pass, and explain a failure."""
    inputs, target = next(run.data.training(run.config.seed, epoch=0))
    try:
        scorer = run.scorer(training=True)
        set_training_mode(model, scorer)
        if len(target) > 1:  # a batch norm cannot train on one sample alone
            batch_loss(scorer, model, inputs, target).backward()
    except ParingError:
        raise
    except Exception as error:  # the forward and the loss may be the user's code
        raise HopelessError(f"a training step fails: {type(error).__name__}: {error}{_ADVICE}") from error


def rehearse(run: RunContext, dense: nn.Module, *, untrained: bool = False) -> None:
    """Try the loss, the export and the metric on one batch. Before long work, try the compressed export too.

    `dense` is the model before compression, and `untrained` says that it has yet to be trained. If it is trained
    already, exporting it here costs next to nothing, since its file is needed later in any case.
    """
    # `kept_generators` restores the random generators afterwards, so that the rehearsal does not change the run.
    with kept_generators(), warnings.catch_warnings(), tempfile.TemporaryDirectory() as scratch:
        if untrained or run.config.trainer.max_epochs:
            _try_training(run, copy_of(dense))
        if not run.target.holds_graph:  # the file holds no graph, so there is no export of one to try
            return
        # These refuse a model whose output depends on the call before, or differs from what its own library gives.
        require_stateless(dense, run.sample(dense, 1))
        run.handler.require_same_as_library(run.config, run.data.as_read, dense)
        with exporting(_ADVICE):  # any failure within becomes an error that ends with this advice
            artifact = dense_artifact(run, copy_of(dense).eval())
        warnings.simplefilter("ignore", ParingWarning)  # until the `with` block ends
        if methods_in(run.config) and _is_long(run, dense, untrained):
            model = copy_of(dense)
            quick = _compressed_quickly(replace(run, folder=RunFolder(Path(scratch))), model)
            with exporting(_ADVICE):
                artifact = write_plain(quick, graphs_of(quick, model.eval()))
        inputs, target = next(run.data.evaluation("val"))
        # `artifact` is the exported file: the compressed one if that was tried, and else the dense one.
        with exporting(_ADVICE):
            output = artifact.predict(inputs)
        if "val" not in run.data.unlabelled:
            scorer = run.scorer()
            # The scores are computed only to see whether that fails. One batch may well hold nothing to score.
            with suppress(NothingScoredError):
                scorer.scores(scorer.statistics(output, target).cpu().double())
