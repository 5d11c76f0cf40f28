"""The dense baseline: the user's weights, or a training that is cached under a hash of all that affects it."""

import hashlib
import inspect
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from paring import __version__
from paring.calibration.scans.tables import weights_hash
from paring.config.defaults import defaults_of
from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import ParingError
from paring.files import write_bytes
from paring.graph.calls import call, evaluating
from paring.graph.layouts import faster_layout
from paring.layers.folds import reestimate_bn
from paring.reports.terminal import Bars, say
from paring.run.assembly import model_from_file, new_model, task_for, task_settings
from paring.run.plausibility import check_given_weights
from paring.run.storage.code_identity import code_of
from paring.run.storage.folder import locked
from paring.run.training.module import TrainingModule
from paring.run.training.monitor import Monitor
from paring.run.training.optimization import Optimization
from paring.run.training.saver import Saver
from paring.run.training.trainer import fit, main_device
from paring.tasks.classification.heads import keeps_head


def model_identity(config: Config, model: nn.Module) -> list[object]:
    """What tells one model from another. For a user's own, that includes its code and the modules that it imports."""
    sources = []
    for kind in {type(module) for module in model.modules()} if config["model"]["kind"] == "custom" else ():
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


def cache_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def _train(config: Config, data: Data, model: nn.Module, checkpoint: Path, bars: Bars) -> None:
    settings, device = config["baseline"], main_device(config["trainer"])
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
    monitor = Monitor("Baseline", bars, lambda _: None, 50)
    task = TrainingModule(model, optimization, layout=faster_layout(model, data.example), task=task_for(config, data))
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


def _require_fit(config: Config, data: Data, model: nn.Module) -> None:
    with evaluating(model):
        task_for(config, data).require_fit(call(model, data.example))


def dense_baseline(config: Config, data: Data, bars: Bars) -> nn.Module:
    classes, kept = len(data.classes), keeps_head(config, data.classes)
    untrained = config["baseline"]["epochs"] == 0 or (kept and config["model"]["head"] == "auto")
    if kept and untrained and config["weights"] is None:
        say(
            f"Baseline: the pretrained model keeps its head for its own {classes:,} classes, and is not trained. "
            "To train a head for your classes alone, set model.head=new."
        )
    if config["weights"] is not None or untrained:
        if config["weights"] is None:
            model = new_model(config, classes, data.shape, download=True, example=data.example)
        else:
            model = model_from_file(config, classes, data.shape, Path(config["weights"]), data.example)
        _require_fit(config, data, model)
        if "val" not in data.unlabelled and data.task["kind"] != "causal_lm":  # whose logits are too many to hold
            check_given_weights(model.to(main_device(config["trainer"])), data, task_for(config, data))
        return model.cpu()
    data.require_labels("train", "training a baseline", "give weights=")
    model = new_model(config, classes, data.shape, download=True, example=data.example)
    _require_fit(config, data, model)
    machine = [main_device(config["trainer"]).type, torch.get_num_threads(), config["trainer"]["deterministic"]]
    training = [config["baseline"], config["seed"], config["data"].get("batch_size"), data.fingerprint]
    if config["data"]["kind"] == "custom" or config["data"].get("transforms"):  # the fingerprint sees no later epoch
        given = {key: value for key, value in config["data"].items() if key not in ("root", "tuning_batch_size")}
        training += [given, code_of(config["data"])]
    if (task := task_settings(config, data))["kind"] in ("regression", "custom"):  # which choose the loss
        training += [task, code_of(task)]
    folder = Path(config["cache_dir"], f"baseline-{cache_key(model_identity(config, model), training, machine)}")
    weights, checkpoint = folder / "dense.safetensors", folder / "last.ckpt"
    with locked(folder, "Waiting for another job, which is training the same baseline"):
        if weights.exists():
            say(f"Baseline: cached in {folder}")
        else:
            _train(config, data, model, checkpoint, bars)
            state = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
            write_bytes(weights, safetensors.torch.save(state))
            checkpoint.unlink(missing_ok=True)
    try:
        return model_from_file(config, classes, data.shape, weights, data.example)
    except ParingError as error:
        raise ParingError(f"{error}\nDelete {folder} to train the baseline again.") from error
