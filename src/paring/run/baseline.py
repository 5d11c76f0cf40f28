"""The dense baseline: the user's weights, or a training that is cached under a hash of all that affects it.

The baseline is the uncompressed model that a run starts from and is compared with. A run "imitates" if it uses that
model's outputs in place of labels. A model or data of the kind "custom" is named by its import path, and one of the
kind "given" was passed to `paring.compress` as an object.
"""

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
from paring.graph.calls import call, evaluating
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
from paring.system.digests import cache_key, file_digest
from paring.system.files import write_bytes
from paring.tasks.choice import handler_of

_LOG_EVERY_STEPS = 50
_BATCH_NORM_SAMPLES = 1024  # from which the running statistics are estimated again


def model_identity(config: Config, model: nn.Module) -> list[object]:
    """Return the values that tell one model from another, for the key of a cache.

    For a model of the user's own, they include digests of its code and of the modules which that code imports.
    """
    source_digests = set()
    if config.model.kind in ("custom", "given"):
        for module_class in set(map(type, model.modules())):
            with suppress(OSError, TypeError):  # a class may have no source file
                source_digests.add(file_digest(Path(inspect.getfile(module_class)), digits=64))  # the whole SHA-256
    return [
        config.model,
        code_of(config.model),
        repr(model),
        sorted(source_digests),
        weights_hash(model),
        __version__,
        str(torch.__version__),
    ]


def _default_learning_rate(config: Config, model: nn.Module) -> float:
    """Return the baseline's learning rate for a config that sets none. A pretrained model gets a lower one."""
    if not config.model.pretrained:
        return 5e-3
    if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        return 2e-3
    # Pretrained networks without batch norms, which are mostly transformers, forget at higher rates.
    return 5e-5 if config.model.kind == "hf" else 2e-4


def _train(run: RunContext, model: nn.Module, checkpoint: Path) -> None:
    """Train the baseline in place on one device, going on from `checkpoint` if that exists."""
    config = run.config
    data = run.data
    device = run.device
    settings = config.baseline
    rate = settings.lr or _default_learning_rate(config, model)
    optimization = Optimization("adamw", rate, weight_decay=settings.weight_decay, warmup=0.15)
    arguments = TrainerConfig(defaults_of("trainer/default")).changed(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        deterministic=config.trainer.deterministic,
        max_epochs=settings.epochs,
        limit_train_batches=settings.limit_train_batches,
    )
    monitor = Monitor("Baseline", run.bars, _LOG_EVERY_STEPS)
    module = TrainingModule(model, optimization, layout=faster_layout(model, data.example), task=run.scorer())
    callbacks = [monitor, Saver(checkpoint, extras={}, monitor=monitor, settings=config.checkpoint)]
    fit(module, data, arguments, callbacks, seed=config.seed, checkpoint=checkpoint if checkpoint.exists() else None)
    # After a short training the running statistics still lag behind the weights.
    reestimate_bn(model.to(device), (images for images, _ in data.calibration(config.seed, _BATCH_NORM_SAMPLES)))


def _require_outputs_fit_task(run: RunContext, model: nn.Module) -> None:
    """Refuse a model whose outputs have another form than the task scores."""
    with evaluating(model):
        run.scorer().require_fit(call(model, run.data.example))


def _comes_trained(run: RunContext) -> bool:
    """Return whether the model is used as it is built or loaded, so that no baseline is trained.

    If that is because a pretrained model keeps its head, tell the user so.
    """
    config = run.config
    data = run.data
    # This comes before any return, because `keeps_head` also refuses classes that do not fit the model's head.
    keeps_own_head = not data.model_is_trained and keeps_head(config, data.classes)
    if config.weights:
        return True
    is_head_automatic = config.model.get("head", "auto") == "auto"
    has_no_classes = "train" in data.unlabelled and not data.classes
    if has_no_classes and config.model.pretrained:  # there is nothing to train a new head on
        return True
    if data.model_is_trained and is_head_automatic:  # the task has found the model trained for these classes
        return True
    # If epochs are set, a baseline is trained, unless `model.head=auto` has found that the pretrained head fits.
    if config.baseline.epochs and not (keeps_own_head and is_head_automatic):
        return False
    if keeps_own_head:
        say(
            f"Baseline: the pretrained model keeps its head for its own {len(data.classes):,} classes, and is not "
            "trained. To train a head for your classes alone, set model.head=new."
        )
    return True


def _baseline_context(run: RunContext) -> RunContext:
    """Return the context in which the baseline is trained.

    The baseline learns the data's real labels, even if the rest of the run only imitates the dense model's outputs.
    """
    data = run.data.as_read  # with its own labels, and not the dense model's outputs
    # A run imitates either because its task always does, or because its data is marked as unlabelled. In the second
    # case the task itself can use labels, so it stays.
    if not run.task.imitates:
        return replace(run, data=data) if run.imitates else run
    task = usual_task(data.labels)  # replaces a task that always imitates
    return replace(run, data=data, handler=handler_of(task.name)).with_config(task={"kind": task.name, "metric": None})


def _cache_folder(run: RunContext, model: nn.Module) -> Path:
    """Return the baseline's folder in the cache. Its name is a hash of all that affects the training."""
    config = run.config
    machine = [run.device.type, torch.get_num_threads(), config.trainer.deterministic]
    training = [config.baseline, config.seed, config.data.batch_size, run.data.fingerprint]
    # The data's fingerprint does not cover what later epochs yield, so the settings and the code count too.
    if config.data.kind in ("custom", "given") or config.data.transforms:
        data_settings = {key: value for key, value in config.data.items() if key not in ("root", "tuning_batch_size")}
        training += [data_settings, code_of(config.data)]
    # For labels that are numbers or of a free form, and for a user's task, the task's settings may choose the loss.
    if run.task.labels in ("values", "any") or not run.task.is_built_in:
        training += [run.task_settings, code_of({"task": config.task, "plugins": config.plugins})]
    return run.scratch / f"baseline-{cache_key(model_identity(config, model), training, machine)}"


def dense_baseline(run: RunContext, before_training: Callable[[nn.Module], None] = lambda model: None) -> nn.Module:
    """Return the dense model. If it must be trained, `before_training` is first called with the untrained model."""
    # Whether the dense model's outputs stand in for labels. It is read first, since the next line may change it.
    imitates = run.imitates
    run = _baseline_context(run)
    given_weights = run.config.weights
    if _comes_trained(run):
        model = model_from_file(run.build, Path(given_weights)) if given_weights else run.build(pretrained=True).float()
        if not imitates:
            _require_outputs_fit_task(run, model)
            check_given_weights(run, model)  # warns if they score no better than chance
        return model.cpu()
    advice = "give weights=, or baseline.epochs=0 if the model comes trained"
    run.data.require_labels("train", "training a baseline", advice)
    model = run.build(pretrained=True).float()
    _require_outputs_fit_task(run, model)
    # The cache's key does not cover a scorer that was passed in Python, so that baseline stays in the run's folder.
    folder = _cache_folder(run, model) if run.own_scorer is None else run.folder.path / "baseline"
    weights = folder / "dense.safetensors"
    checkpoint = folder / "last.ckpt"
    with locked(folder, "Waiting for another job, which is training the same baseline"):
        if weights.exists():
            say(f"Baseline: cached in {folder}")
        else:
            if not imitates:
                before_training(model)
            _train(run, model, checkpoint)
            # safetensors refuses tensors that are not contiguous, or that share their memory as tied weights do.
            state = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
            write_bytes(weights, safetensors.torch.save(state))
            checkpoint.unlink(missing_ok=True)
    try:
        return model_from_file(run.build, weights)
    except ParingError as error:
        raise ParingError(f"{error}\nDelete {folder} to train the baseline again.") from error
