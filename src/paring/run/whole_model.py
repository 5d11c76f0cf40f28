"""Compressing a model that is held whole: the methods' work before training, the training, and their work after it.

Each stage starts from `last.ckpt` and ends by writing it, so a fresh run and a resumed one take the same path.

A method is a compression technique, such as pruning, in the form of a Lightning callback. `begin` attaches the methods
to a model, and has each do its work before training, unless the model's checkpoint records that work as done. `finish`
has them do their work after training. The "dense" model is the uncompressed baseline, and `packed` gives a model's
stored form. The weights that "ship" are those that are exported. A `section` is Paring's own part of a checkpoint.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn

from paring.calibration.walk import WalkedBlock
from paring.callbacks.base import CompressionCallback
from paring.callbacks.building import build_methods
from paring.callbacks.options import Keywords
from paring.callbacks.order import Methods, begin, finish
from paring.callbacks.selection import CompressedCheckpoint, CompressedEarlyStopping
from paring.config.choices import is_qat_only
from paring.config.plugins import needs_in, whole_model_cause
from paring.config.schema import plain_data
from paring.config.validation import checkpoint_in, require_files
from paring.data.batches import Shard
from paring.errors import HopelessError, ParingError, warn
from paring.graph.calls import probe
from paring.graph.inputs import Inputs
from paring.graph.layouts import faster_layout
from paring.layers.adoption import make_compressible
from paring.layers.checkpoints import (
    Checkpoint,
    PackedModel,
    ParingSection,
    load_strictly,
    packed,
    read_checkpoint,
    section_for,
    without_training_state,
    write_checkpoint,
)
from paring.layers.masks import keep_zeros
from paring.layers.recipe import recipe_of
from paring.models.weights import read_weights
from paring.records.metrics import Metric
from paring.reports.terminal import say
from paring.run.context import RunContext
from paring.run.method_context import context_for
from paring.run.parts import own_callbacks
from paring.run.processes.launchers import Launch
from paring.run.rehearsal import rehearse
from paring.run.shipping.compressed import Compressed
from paring.run.shipping.files import bytes_for_weights
from paring.run.start import require_same_input, starting_point
from paring.run.stored import (
    compressed_model,
    is_users_own,
    model_config,
    model_from_file,
    stored_dense_model,
    stored_teacher,
)
from paring.run.training.best_weights import BestWeights
from paring.run.training.module import TrainingModule
from paring.run.training.monitor import Monitor
from paring.run.training.optimization import Optimization
from paring.run.training.ranks import join_launched_ranks, ranks
from paring.run.training.saver import Saver
from paring.run.training.trainer import fit
from paring.run.trials import TrialOrder, trial_callbacks
from paring.run.workload import configured_model, input_record
from paring.scoring.scorer import Scorer
from paring.system.seeding import derive_seed, seed_everything


def _packed_teacher(run: RunContext, path: Path) -> PackedModel:
    """Load the teacher for distillation from `path`, in the form in which a checkpoint stores it.

    The teacher normally has the student's architecture. It may also be a run of another built-in architecture, if that
    run took the same input. Its config is then stored with it, so that it can be built again.
    """
    path = checkpoint_in(path)
    _, metadata = read_weights(path)
    # Plain weights, and a run of the user's own model, are loaded into the student's architecture.
    if "run" not in metadata or is_users_own(metadata["run"]["config"]["model"]):
        return packed(model_from_file(run.build, path))
    require_same_input(f"distill.teacher={path}", metadata["input"], run.data)
    teacher_config = model_config(metadata["run"]["config"])
    teacher = model_from_file(configured_model(teacher_config, input_record(run.task, run.data)), path)
    return {**packed(teacher), "config": plain_data(teacher_config)}


def _require_labels(run: RunContext) -> None:
    """Refuse data without labels if the training or a method needs them."""
    if run.config.trainer.max_epochs:
        run.data.require_labels("train", "training", "set task=fidelity, or use quant=ptq or prune=obs")
    cause = needs_in(run.config).get("labels")  # the setting that makes a method need labels, if any
    # In a run that `imitates`, the dense model's outputs stand in for labels.
    if cause and ("train" in run.data.unlabelled or run.imitates):
        raise ParingError(f"{cause} needs labels, but the training samples have none")


def _first_checkpoint(run: RunContext, *, is_trial: bool) -> Checkpoint:
    """Return the run's first checkpoint: the starting model after the work that the methods do before training.

    `is_trial` says that the run is one of a search's trials.
    """
    config = run.config
    require_files(config)
    _require_labels(run)
    extras: ParingSection = {}  # more entries for the checkpoint's section "paring"
    if config.distill.get("teacher", "dense") not in ("dense", "ema"):  # any other teacher is the path of a file
        extras["teacher"] = _packed_teacher(run, Path(config.distill.teacher))
    # A rehearsal sends one batch through every stage, so that a mistake shows early. A trial needs none, since the
    # search's baseline has been through every stage.
    needs_rehearsal = not is_trial

    def rehearse_untrained(model: nn.Module) -> None:
        nonlocal needs_rehearsal
        rehearse(run, model, untrained=True)
        needs_rehearsal = False

    # `starting_point` calls `rehearse_untrained` only if it has to train the dense baseline first.
    model, extras["dense"] = starting_point(run, rehearse_untrained)
    if needs_rehearsal:
        rehearse(run, stored_dense_model(run.build, extras["dense"]))
    run.place(model)
    context = context_for(run)
    # With this, a method can ask how many bytes `quant.size_budget` leaves for the weights.
    context.weight_bytes = partial(bytes_for_weights, run, extras["dense"])
    make_compressible(model, context.example)
    keep_zeros(model, config.keep_zeros)  # masks the zeros of weights that were pruned elsewhere
    seed_everything(config.seed, "start")
    began = time.perf_counter()
    begin(build_methods(config), model, context)
    extras["seconds"] = time.perf_counter() - began
    run.backend.require_writable(model, config.quant)
    return {
        "state_dict": {f"model.{name}": tensor for name, tensor in packed(model)["state"].items()},
        "global_step": 0,
        "epoch": 0,
        "paring": {
            **section_for(model, "model."),
            **extras,
            "run": run.record.stored(),
            "input": {**input_record(run.task, run.data), **run.metadata(), "fingerprint": run.data.fingerprint},
            "trained": config.trainer.max_epochs == 0,  # whether no training is left to do
        },
    }


def _can_compile(methods: Methods) -> bool:
    """Return whether every method allows a compiled training step. If one does not, warn with its reason."""
    for method in methods:
        if reason := method.why_not_compiled():
            warn(f"the training step is not compiled, since {reason}")
            return False
    return True


def _selection_callbacks(run: RunContext, metric: Metric, *, from_start: bool) -> Iterator[Callback]:
    """Yield the callbacks that stop the training early and keep the best weights.

    With `from_start`, the weights from before the training are a candidate for the best too.
    """
    settings = run.config.checkpoint
    watched: Keywords = {"monitor": f"val/{metric.name}", "mode": "max" if metric.higher_is_better else "min"}
    if settings.patience:
        yield CompressedEarlyStopping(**watched, patience=settings.patience, check_on_train_epoch_end=True)
    if from_start or settings.best or settings.patience:
        yield BestWeights(metric, from_start=from_start)
    if settings.best:
        yield CompressedCheckpoint(
            dirpath=run.folder.best.parent,
            filename="best",
            **watched,
            save_on_train_epoch_end=True,
            enable_version_counter=False,
        )


def _training_module(run: RunContext, model: nn.Module, methods: Methods, scorer: Scorer) -> TrainingModule:
    """Wrap `model` for Lightning. The methods may add terms to the loss, and restart the learning rate's schedule."""

    def with_methods_terms(loss: Tensor, output: Any, inputs: Inputs) -> Tensor:
        for method in methods:
            loss = method.adjust_loss(loss, output, inputs)
        return loss

    def cycles(epochs: int) -> int:  # how many times the learning rate's schedule is run through
        return max([1, *(method.cycles(epochs) for method in methods)])

    # A method adds to the loss if its class overrides `adjust_loss`.
    adjusts_loss = any(type(method).adjust_loss is not CompressionCallback.adjust_loss for method in methods)
    return TrainingModule(
        model,
        replace(Optimization.of(run.config), cycles=cycles),
        extra_loss=with_methods_terms if adjusts_loss else None,
        layout=faster_layout(model, run.data.example),
        compiled=run.config.compile and _can_compile(methods),
        fixed_shapes=run.data.has_fixed_shapes,
        task=scorer,
    )


def train_stage(run: RunContext, logger: Logger, shard: Shard, trial: TrialOrder | None = None) -> None:
    """Train the model in `last.ckpt` with its methods, from the step that the checkpoint has reached.

    `shard` says which part of each batch this process takes. `trial` is given if the run is one of a search's trials.
    """
    config = run.config
    folder = run.folder
    checkpoint = read_checkpoint(folder.checkpoint)
    section = checkpoint["paring"]
    model = compressed_model(run.build, checkpoint, live=True)  # the weights that training left, not those that ship
    teacher = None
    # No teacher is loaded without distillation, or for "ema", which is a moving average of the student itself.
    if "teacher" in config.distill and config.distill.teacher != "ema":
        teacher = stored_teacher(run.build, section)
        faster_layout(teacher, run.data.example)  # moves it to channels-last, if it is sure to run that way
    methods = build_methods(config, teacher)
    begin(methods, model, context_for(run))

    scorer = run.scorer(training=True)
    monitor = Monitor("Compression", run.bars, config.trainer.log_every_n_steps)
    callbacks = [*methods, monitor, *own_callbacks(config)]
    if trial:
        callbacks += trial_callbacks(trial, monitor, folder.path, shard.world)
    # The weights from before the training may be the best ones if the model only learns to give the dense model's
    # outputs, and quantization is its only change.
    from_start = run.imitates and is_qat_only(config)
    # A sanity check over the whole validation split, which -1 asks for, scores the weights from before the training.
    settings = config.trainer.changed(num_sanity_val_steps=-1) if from_start else config.trainer
    callbacks += _selection_callbacks(run, scorer.metric, from_start=from_start)
    section["run"] = run.record.stored()
    # "evaluated" holds the tensors that ship with other values than training has, such as a moving average. A method
    # that has such tensors stores its current ones at each save.
    section.pop("evaluated", None)
    callbacks.append(Saver(folder.checkpoint, section, monitor, config.checkpoint))

    fit(
        _training_module(run, model, methods, scorer),
        run.data.in_batches_of(config.data.tuning_batch_size),
        settings,
        callbacks,
        # Each run in a chain of `steps=[...]` gets its own seed, so that it sees other batches.
        seed=derive_seed(config.seed, run.record.step) if run.record.step else config.seed,
        # The run's first checkpoint has no training state, so Lightning cannot resume from it.
        checkpoint=folder.checkpoint if "optimizer_states" in checkpoint else None,
        shard=shard,
        logger=logger,
        root=folder.path / "lightning",
    )


def _finish(run: RunContext) -> None:
    """Let the methods do their work after training, then write the final checkpoint.

    Its `state_dict` keeps the live weights, which are those that training left. The tensors that ship with other values
    are stored beside them, as `evaluated`.
    """
    checkpoint = read_checkpoint(run.folder.checkpoint)
    section = checkpoint["paring"]
    if not section["trained"]:
        raise ParingError(f"training stopped at step {checkpoint['global_step']}, before its end; see your callbacks")
    model = compressed_model(run.build, checkpoint)
    best = checkpoint.get("callbacks", {}).get("BestWeights")
    if best and best["step"] != checkpoint["global_step"]:
        say(f"The best validation score was at step {best['step']}, so those weights ship.")
        load_strictly(model, best["state"])
    run.place(model)
    methods = build_methods(run.config)
    context = context_for(run)
    begin(methods, model, context)
    if not probe(model, context.example).isfinite().all():
        raise HopelessError("training has diverged: the model gives NaN or infinite outputs. Lower optim.lr.")
    seed_everything(run.config.seed, "finish")
    began = time.perf_counter()
    finish(methods)
    section["seconds"] = section.get("seconds", 0.0) + time.perf_counter() - began
    live = {}
    evaluated = {}
    for name, final in packed(model)["state"].items():
        # A method may have given the model other quantizers. Training left no values of their shapes, so the final
        # values count as the live ones too.
        trained = checkpoint["state_dict"].get(f"model.{name}", final)
        if trained.shape != final.shape:
            trained = final
        live[f"model.{name}"] = trained
        if not final.equal(trained):
            evaluated[name] = final
    checkpoint["state_dict"] = live
    section.update({"recipe": recipe_of(model), "evaluated": evaluated, "finished": True})
    write_checkpoint(without_training_state(checkpoint), run.folder.checkpoint)


@dataclass
class WholeModel(WalkedBlock):
    """A model that is compressed in one piece. `last.ckpt` holds its progress, and then its outcome.

    A run walks through a model's blocks, and compresses and stores each in turn. This model is its own only block.
    """

    run: RunContext
    logger: Logger
    launch: Launch | None  # given if torchrun or srun has started the processes
    trial: TrialOrder | None
    section: ParingSection
    """Paring's part of `last.ckpt` as the run found it. It is empty if there was no checkpoint."""

    def is_stored(self) -> bool:
        """Return whether `last.ckpt` holds the finished model already."""
        return self.section.get("finished", False)

    def compress(self) -> None:
        """Run the stages that `last.ckpt` has not been through yet."""
        run = self.run
        folder = run.folder
        section = self.section
        if not section:
            if run.task.by_blocks:  # a language model, which would normally be compressed block by block
                cause = whole_model_cause(run.config)
                say(f"The whole model is held in float32, and not block by block, for {cause}.")
            checkpoint = _first_checkpoint(run, is_trial=bool(self.trial))
            write_checkpoint(checkpoint, folder.checkpoint)
            section = checkpoint["paring"]
        if not section["trained"]:
            if self.launch is None:
                process_group = ranks(run.record, folder.path)
            else:
                process_group = join_launched_ranks(self.launch, run.record, folder.checkpoint)
            with process_group as shard:
                train_stage(run, self.logger, shard, self.trial)
        _finish(run)

    def read_back(self) -> None:
        """Load the finished model from `last.ckpt` into `self.compressed`."""
        self.compressed = Compressed.from_checkpoint(self.run, read_checkpoint(self.run.folder.checkpoint))
