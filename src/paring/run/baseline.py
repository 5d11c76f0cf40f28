"""The dense baseline: the user's weights, or a training that is cached under a hash of all that affects it."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from paring import __version__
from paring.calibration.scans.tables import weights_hash
from paring.config.defaults import defaults_of
from paring.config.schema import Config, TrainerConfig
from paring.errors import ParingError
from paring.graph.calls import call, copy_of, evaluating
from paring.graph.layouts import faster_layout
from paring.layers.folds import reestimate_bn
from paring.models.heads import keeps_head
from paring.plugins.registry import usual_task
from paring.reports.terminal import say
from paring.run.context import RunContext
from paring.run.plausibility import check_given_weights
from paring.run.storage.code_identity import code_of
from paring.run.storage.folder import locked
from paring.run.stored import model_from_file
from paring.run.training.module import TrainingModule
from paring.run.training.monitor import Monitor
from paring.run.training.optimization import Optimization
from paring.run.training.saver import Saver
from paring.run.training.trainer import fit
from paring.system.digests import cache_key
from paring.system.files import write_bytes
from paring.tasks.choice import handler_of


def model_identity(config: Config, model: nn.Module) -> list[object]:
    """What tells one model from another. For a user's own, that includes its code and the modules that it imports."""
    sources = []
    for kind in {type(module) for module in model.modules()} if config.model.kind in ("custom", "given") else ():
        with suppress(OSError, TypeError):
            sources.append(hashlib.sha256(Path(inspect.getfile(kind)).read_bytes()).hexdigest())
    versions = [__version__, str(torch.__version__)]
    return [
        config.model,
        code_of(config.model),
        repr(model),
        sorted(set(sources)),
        weights_hash(model),
        *versions,
    ]


def _train(run: RunContext, model: nn.Module, checkpoint: Path) -> None:
    config, data, settings, device = run.config, run.data, run.config.baseline, run.device
    # Pretrained networks without batch norms, which are mostly transformers, forget at higher rates.
    normalised = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    rate = settings.lr or ((2e-3 if normalised else 2e-4) if config.model.pretrained else 5e-3)
    rate = 5e-5 if not settings.lr and rate == 2e-4 and config.model.kind == "hf" else rate
    optimization = Optimization("adamw", rate, weight_decay=settings.weight_decay, warmup=0.15)
    arguments = TrainerConfig(defaults_of("trainer/default")).changed(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        deterministic=config.trainer.deterministic,
        max_epochs=settings.epochs,
        limit_train_batches=settings.limit_train_batches,
    )
    monitor = Monitor("Baseline", run.bars, lambda _: None, 50)
    task = TrainingModule(model, optimization, layout=faster_layout(model, data.example), task=run.scorer())
    callbacks = [monitor, Saver(checkpoint, {}, monitor, config.checkpoint)]
    fit(
        task,
        data,
        arguments,
        callbacks,
        seed=config.seed,
        checkpoint=checkpoint if checkpoint.exists() else None,
    )
    # After a short training the running statistics still lag behind the weights.
    reestimate_bn(model.to(device), (images for images, _ in data.calibration(config.seed, 1024)))


def _require_fit(run: RunContext, model: nn.Module) -> None:
    with evaluating(model):
        run.scorer().require_fit(call(model, run.data.example))


def _as_given(run: RunContext) -> nn.Module | None:
    """Return the model with the user's or its pretrained weights, or None if a baseline is to be trained."""
    config, kept = run.config, not run.data.model_is_trained and keeps_head(run.config, run.data.classes)
    if config.weights is not None:
        return model_from_file(run.build, Path(config.weights))
    headless = "train" in run.data.unlabelled and not run.data.classes and config.model.pretrained
    headless = headless or (run.data.model_is_trained and config.model.get("head", "auto") == "auto")
    if config.baseline.epochs and not headless and not (kept and config.model.head == "auto"):
        return None
    if kept and not headless:
        say(
            f"Baseline: the pretrained model keeps its head for its own {len(run.data.classes):,} classes, and is not "
            "trained. To train a head for your classes alone, set model.head=new."
        )
    return run.build(True).float()


def _on_its_labels(run: RunContext) -> RunContext:
    """Return the job of training the baseline, which learns the labels even where the run imitates it."""
    data = run.data.as_read
    if not run.task.imitates:
        return replace(run, data=data) if run.imitates else run
    task = usual_task(data.labels)
    return replace(run, data=data, handler=handler_of(task.name)).with_config(task={"kind": task.name, "metric": None})


def _check_given(run: RunContext, model: nn.Module) -> None:
    """Refuse a trained model whose outputs do not fit the task, and warn of one that scores at chance."""
    _require_fit(run, model)
    if "val" not in run.data.unlabelled and not run.task.by_blocks:  # such a model's outputs are too many to hold
        trial = copy_of(model).to(run.device)
        faster_layout(trial, run.data.example)
        check_given_weights(trial, run.data, run.scorer())


def _cache_folder(run: RunContext, model: nn.Module) -> Path:
    """Return the folder whose name is a hash of all that affects the training."""
    config = run.config
    machine = [run.device.type, torch.get_num_threads(), config.trainer.deterministic]
    training = [config.baseline, config.seed, config.data.batch_size, run.data.fingerprint]
    if config.data.kind in ("custom", "given") or config.data.transforms:  # the fingerprint sees no later epoch
        given = {key: value for key, value in config.data.items() if key not in ("root", "tuning_batch_size")}
        training += [given, code_of(config.data)]
    if run.task.labels in ("values", "any") or not run.task.is_built_in:  # the settings may choose the loss
        training += [run.task_settings, code_of({"task": config.task, "plugins": config.plugins})]
    return run.scratch / f"baseline-{cache_key(model_identity(config, model), training, machine)}"


def dense_baseline(run: RunContext, before_training: Callable[[nn.Module], None] = lambda model: None) -> nn.Module:
    """Return the dense model. If it has to be trained, `before_training` first gets the untrained one."""
    imitates, run = run.imitates, _on_its_labels(run)
    model = _as_given(run)
    if model is not None:
        if not imitates:
            _check_given(run, model)
        return model.cpu()
    advice = "give weights=, or baseline.epochs=0 if the model comes trained"
    run.data.require_labels("train", "training a baseline", advice)
    model = run.build(True).float()
    _require_fit(run, model)
    folder = _cache_folder(run, model) if run.own_scorer is None else run.folder.path / "baseline"
    weights, checkpoint = folder / "dense.safetensors", folder / "last.ckpt"
    with locked(folder, "Waiting for another job, which is training the same baseline"):
        if weights.exists():
            say(f"Baseline: cached in {folder}")
        else:
            if not imitates:
                before_training(model)
            _train(run, model, checkpoint)
            state = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
            write_bytes(weights, safetensors.torch.save(state))
            checkpoint.unlink(missing_ok=True)
    try:
        return model_from_file(run.build, weights)
    except ParingError as error:
        raise ParingError(f"{error}\nDelete {folder} to train the baseline again.") from error
