"""The dense baseline: the user's weights, or a training that is cached under a hash of all that affects it."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from paring import __version__
from paring.calibration.scans.tables import weights_hash
from paring.config.defaults import defaults_of
from paring.config.schema import Config
from paring.errors import ParingError
from paring.graph.calls import call, copy_of, evaluating
from paring.graph.layouts import faster_layout
from paring.layers.folds import reestimate_bn
from paring.reports.terminal import say
from paring.run.job import Job, task_settings
from paring.run.plausibility import check_given_weights
from paring.run.storage.cache import cache_key
from paring.run.storage.code_identity import code_of
from paring.run.storage.folder import locked
from paring.run.stored import model_from_file
from paring.run.training.module import TrainingModule
from paring.run.training.monitor import Monitor
from paring.run.training.optimization import Optimization
from paring.run.training.saver import Saver
from paring.run.training.trainer import fit
from paring.system.files import write_bytes
from paring.tasks import imitates
from paring.tasks.heads import keeps_head


def model_identity(config: Config, model: nn.Module) -> list[object]:
    """What tells one model from another. For a user's own, that includes its code and the modules that it imports."""
    sources = []
    for kind in {type(module) for module in model.modules()} if config["model"]["kind"] in ("custom", "given") else ():
        with suppress(OSError, TypeError):
            sources.append(hashlib.sha256(Path(inspect.getfile(kind)).read_bytes()).hexdigest())
    versions = [__version__, str(torch.__version__)]
    return [
        config["model"],
        code_of(config["model"]),
        repr(model),
        sorted(set(sources)),
        weights_hash(model),
        *versions,
    ]


def _train(job: Job, model: nn.Module, checkpoint: Path) -> None:
    config, data, settings, device = job.config, job.data, job.config["baseline"], job.device
    # Pretrained networks without batch norms, which are mostly transformers, forget at higher rates.
    normalised = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    rate = settings["lr"] or ((2e-3 if normalised else 2e-4) if config["model"].get("pretrained") else 5e-3)
    rate = 5e-5 if not settings["lr"] and rate == 2e-4 and config["model"]["kind"] == "hf" else rate
    optimization = Optimization("adamw", rate, weight_decay=settings["weight_decay"], warmup=0.15)
    arguments: Any = {
        **defaults_of("trainer/default"),
        "accelerator": device.type,
        "devices": [device.index] if device.type == "cuda" else 1,
        "deterministic": config["trainer"]["deterministic"],
        "max_epochs": settings["epochs"],
        "limit_train_batches": settings["limit_train_batches"],
    }
    monitor = Monitor("Baseline", job.bars, lambda _: None, 50)
    task = TrainingModule(model, optimization, layout=faster_layout(model, data.example), task=job.task())
    callbacks = [monitor, Saver(checkpoint, {}, monitor, config["checkpoint"])]
    fit(
        task,
        data,
        arguments,
        callbacks,
        seed=config["seed"],
        checkpoint=checkpoint if checkpoint.exists() else None,
    )
    # After a short training the running statistics still lag behind the weights.
    reestimate_bn(model.to(device), (images for images, _ in data.calibration(config["seed"], 1024)))


def _require_fit(job: Job, model: nn.Module) -> None:
    with evaluating(model):
        job.task().require_fit(call(model, job.data.example))


def _as_given(job: Job) -> nn.Module | None:
    """Return the model with the user's or its pretrained weights, or None if a baseline is to be trained."""
    config, kept = job.config, not job.data.model_is_trained and keeps_head(job.config, job.data.classes)
    if config["weights"] is not None:
        return model_from_file(job.build, Path(config["weights"]))
    headless = "train" in job.data.unlabelled and not job.data.classes and config["model"].get("pretrained")
    headless = headless or (job.data.model_is_trained and config["model"].get("head", "auto") == "auto")
    if config["baseline"]["epochs"] and not headless and not (kept and config["model"]["head"] == "auto"):
        return None
    if kept and not headless:
        say(
            f"Baseline: the pretrained model keeps its head for its own {len(job.data.classes):,} classes, and is not "
            "trained. To train a head for your classes alone, set model.head=new."
        )
    return job.build(True).float()


def dense_baseline(job: Job, before_training: Callable[[nn.Module], None] = lambda model: None) -> nn.Module:
    """Return the dense model. If it has to be trained, `before_training` first gets the untrained one."""
    if unscored := imitates(task_settings(job.config, job.data)):  # any baseline trains on the labels
        plain: Config = {**job.config, "task": {**job.config["task"], "kind": "auto", "metric": None}}
        job = replace(job, data=getattr(job.data, "inner", job.data), record=replace(job.record, config=plain))
    config, data = job.config, job.data
    if (model := _as_given(job)) is not None:
        if unscored:
            return model
        _require_fit(job, model)
        # A language model has too many logits to hold.
        if "val" not in data.unlabelled and data.task["kind"] != "causal_lm":
            faster_layout(trial := copy_of(model).to(job.device), data.example)
            check_given_weights(trial, data, job.task())
        return model.cpu()
    data.require_labels(
        "train", "training a baseline", "give weights=, or baseline.epochs=0 if the model comes trained"
    )
    _require_fit(job, model := job.build(True).float())
    machine = [job.device.type, torch.get_num_threads(), config["trainer"]["deterministic"]]
    training = [config["baseline"], config["seed"], config["data"].get("batch_size"), data.fingerprint]
    if config["data"]["kind"] in ("custom", "given") or config["data"].get(
        "transforms"
    ):  # the fingerprint sees no later epoch
        given = {key: value for key, value in config["data"].items() if key not in ("root", "tuning_batch_size")}
        training += [given, code_of(config["data"])]
    if (task := task_settings(config, data))["kind"] in ("regression", "custom"):  # which choose the loss
        training += [task, code_of(task)]
    folder = Path(config["cache_dir"], f"baseline-{cache_key(model_identity(config, model), training, machine)}")
    weights, checkpoint = folder / "dense.safetensors", folder / "last.ckpt"
    if job.own_task is not None:  # whose loss no key describes
        folder = job.folder.path / "baseline"
    with locked(folder, "Waiting for another job, which is training the same baseline"):
        if weights.exists():
            say(f"Baseline: cached in {folder}")
        else:
            if not unscored:
                before_training(model)
            _train(job, model, checkpoint)
            state = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
            write_bytes(weights, safetensors.torch.save(state))
            checkpoint.unlink(missing_ok=True)
    try:
        return model_from_file(job.build, weights)
    except ParingError as error:
        raise ParingError(f"{error}\nDelete {folder} to train the baseline again.") from error
