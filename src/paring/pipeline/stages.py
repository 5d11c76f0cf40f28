"""`paring train`: baseline, compress, export, verify, report.

Each stage starts from `last.ckpt` and ends by writing it, so a fresh run and a resumed one take the same path.
"""

import warnings
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import nn

from paring.callbacks.base import begin, finish
from paring.callbacks.selection import CompressedCheckpoint, CompressedEarlyStopping
from paring.config.validation import Config, require_files, validate
from paring.data.batches import Data, Shard
from paring.errors import HopelessError, ParingError, ParingWarning
from paring.files import read_mapping
from paring.graph.calls import probe
from paring.graph.layouts import faster_layout
from paring.layers.adoption import adopt
from paring.layers.checkpoints import Checkpoint, read_checkpoint, section_for, write_checkpoint
from paring.layers.masks import keep_zeros
from paring.layers.recipe import recipe_of
from paring.methods.kd.callback import Distillation
from paring.models.weights import read_weights
from paring.pipeline.assembly import announce_device, load_data, model_from_file, show_data
from paring.pipeline.baseline import dense_baseline
from paring.pipeline.findings import context_for
from paring.pipeline.measurement import export_and_measure
from paring.pipeline.methods import build_methods
from paring.pipeline.module import Classification, Optimization
from paring.pipeline.monitor import Monitor
from paring.pipeline.ranks import joined, ranks
from paring.pipeline.saver import Saver
from paring.pipeline.stored import compressed_model, stored_model
from paring.pipeline.trainer import determinism, fit, main_device
from paring.runs.folder import RunFolder
from paring.runs.process import SIGNALS, quiet_libraries
from paring.runs.records import Record
from paring.runs.reports import close_run, tracked
from paring.runs.terminal import Bars
from paring.seeding import seed_everything
from paring.tracking.wandb_run import Tracker


def _packed(model: nn.Module) -> dict[str, Any]:
    state = {name: tensor.detach().cpu().clone() for name, tensor in model.state_dict().items()}
    return {"state": state, "channels": list(recipe_of(model).get("channels", []))}


def _packed_teacher(config: Config, data: Data, path: Path) -> dict[str, Any]:
    """A run of another built-in architecture can teach, if it took the same input."""
    path = RunFolder(path).checkpoint if path.is_dir() else path
    note, own = read_weights(path)[1], {}
    if "run" in note and note["run"]["config"]["model"]["kind"] != "custom":
        if (note["input"]["classes"], note["input"]["preprocessing"]) != (data.classes, data.preprocessing):
            raise ParingError(f"distill.teacher={path} was trained on other classes, or with other preprocessing")
        own = {"config": validate(note["run"]["config"])}
    return {**_packed(model_from_file(own.get("config", config), len(data.classes), data.shape, path)), **own}


def _start(record: Record, folder: RunFolder, data: Data, bars: Bars) -> Checkpoint:
    """The baseline, after all the work that precedes training."""
    config = record.config
    require_files(config)
    extras: dict[str, Any] = {}
    if config["distill"].get("teacher", "dense") not in ("dense", "ema"):
        extras["teacher"] = _packed_teacher(config, data, Path(config["distill"]["teacher"]))
    model = dense_baseline(config, data, bars)
    extras["dense"] = _packed(model)
    model.to(main_device(config["trainer"]))
    context = context_for(config, folder, data, bars)
    faster_layout(model, torch.zeros(2, *data.shape))
    adopt(model, context.example)
    keep_zeros(model, config["keep_zeros"])
    seed_everything(config["seed"], "start")
    begin(build_methods(config), model, context)
    source = {"shape": list(data.shape), "classes": data.classes, "preprocessing": data.preprocessing}
    return {
        "state_dict": {f"model.{name}": tensor for name, tensor in _packed(model)["state"].items()},
        "global_step": 0,
        "epoch": 0,
        "paring": {
            **section_for(model, "model."),
            **extras,
            "run": record.stored(),
            "input": {**source, "fingerprint": data.fingerprint},
            "trained": config["trainer"]["max_epochs"] == 0,
        },
    }


def _compress(record: Record, folder: RunFolder, data: Data, bars: Bars, tracker: Tracker, shard: Shard) -> None:
    config, checkpoint = record.config, read_checkpoint(folder.checkpoint)
    section, example = checkpoint["paring"], torch.zeros(2, *data.shape)
    model, teacher = compressed_model(config, checkpoint, live=True), None
    if config["distill"].get("teacher", "ema") != "ema":
        teacher = stored_model(config, checkpoint, "teacher" if "teacher" in section else "dense")
        faster_layout(teacher, example)
    methods = build_methods(config, teacher)
    begin(methods, model, context_for(config, folder, data, bars))

    monitor = Monitor("Compression", bars, tracker.log_step, config["trainer"]["log_every_n_steps"])
    callbacks: list[Callback] = [*methods, monitor]
    watched: dict[str, Any] = {"monitor": "val/accuracy", "mode": "max"}
    if config["checkpoint"]["patience"]:
        patience = config["checkpoint"]["patience"]
        callbacks.append(CompressedEarlyStopping(**watched, patience=patience, check_on_train_epoch_end=True))
    if config["checkpoint"]["best"]:
        options: dict[str, Any] = {"save_on_train_epoch_end": True, "enable_version_counter": False}
        callbacks.append(CompressedCheckpoint(folder.checkpoint.parent, "best", **watched, **options))
    extras = {name: section[name] for name in ("dense", "teacher", "input") if name in section}
    callbacks.append(Saver(folder.checkpoint, {**extras, "run": record.stored()}, monitor, config["checkpoint"]))

    task = Classification(
        model,
        Optimization(**config["optim"]),
        extra_loss=next((method.loss for method in methods if isinstance(method, Distillation)), None),
        layout=faster_layout(model, example),
        compiled=config["compile"],
    )
    resume_from = folder.checkpoint if "optimizer_states" in checkpoint else None
    fit(task, data, config["trainer"], callbacks, seed=config["seed"], checkpoint=resume_from, shard=shard)


def _finish(config: Config, folder: RunFolder, data: Data, bars: Bars) -> Checkpoint:
    """Add the weights that ship to the checkpoint, beside the live ones."""
    checkpoint = read_checkpoint(folder.checkpoint)
    section = checkpoint["paring"]
    if not section.get("finished"):
        model = compressed_model(config, checkpoint).to(main_device(config["trainer"]))
        faster_layout(model, torch.zeros(2, *data.shape))
        methods = build_methods(config)
        begin(methods, model, context := context_for(config, folder, data, bars))
        if not probe(model, context.example).isfinite().all():
            raise HopelessError("training has diverged: the model gives NaN or infinite outputs. Lower optim.lr.")
        seed_everything(config["seed"], "finish")
        finish(methods)
        live, final = checkpoint["state_dict"], _packed(model)["state"]
        evaluated = {name: tensor for name, tensor in final.items() if not tensor.equal(live[f"model.{name}"])}
        section.update(recipe=recipe_of(model), evaluated=evaluated, finished=True)
        write_checkpoint(checkpoint, folder.checkpoint)
    return checkpoint


def _require_data_of(section: dict[str, Any], data: Data) -> None:
    if not data.is_as_recorded(section["input"]["fingerprint"], section["run"]["config"]["data"]):
        raise HopelessError("the images, labels or splits have changed since this run started; start a new one")


def require_same_data(record: Record, folder: RunFolder) -> None:
    """For a finished run, whose checkpoint may have been deleted to save space."""
    summary = read_mapping(folder.summary)
    if "identity" in summary:
        source = {"fingerprint": summary["identity"]["data"], "preprocessing": summary["preprocessing"]}
        section = {"input": source, "run": summary}
    elif folder.checkpoint.exists():
        section = read_checkpoint(folder.checkpoint)["paring"]
    else:
        return
    _require_data_of(section, load_data(record.config, Bars(enabled=False), section["input"]))


def train(record: Record, folder: RunFolder) -> None:
    config, bars = record.config, Bars(enabled=record.config["trainer"]["enable_progress_bar"])
    torch.set_num_threads(record.threads)
    device = announce_device(record)
    if not folder.checkpoint.exists() and config["resume"] and Path(config["resume"]).is_file():
        write_checkpoint(read_checkpoint(Path(config["resume"])), folder.checkpoint)
    section = read_checkpoint(folder.checkpoint)["paring"] if folder.checkpoint.exists() else None
    with quiet_libraries() as notes, closing(bars), determinism(config["trainer"]):
        data = load_data(config, bars, section and section["input"])
        show_data(data)
        if section is not None:
            _require_data_of(section, data)
        with tracked(record, folder.path, device) as tracker:
            if section is None:
                checkpoint = _start(record, folder, data, bars)
                write_checkpoint(checkpoint, folder.checkpoint)
                section = checkpoint["paring"]
            if not section["trained"]:
                with ranks(record, folder.path) as shard:
                    _compress(record, folder, data, bars, tracker, shard)
            checkpoint = _finish(config, folder, data, bars)
            summary, history = export_and_measure(record, folder, checkpoint, data, partial(bars, "Verifying"))
            SIGNALS.check()
            close_run(folder, {**summary, "warnings": notes}, history, tracker)


def assist(record: Record, folder: Path, rank: int, meeting: Path) -> None:
    """The work of a DDP rank other than 0."""
    SIGNALS.deferred = True  # rank 0 decides when to stop
    warnings.simplefilter("ignore", ParingWarning)
    bars = Bars(enabled=False)
    data = load_data(record.config, bars, read_checkpoint(RunFolder(folder).checkpoint)["paring"]["input"])
    with joined(record, rank, meeting) as shard:
        _compress(record, RunFolder(folder), data, bars, Tracker(), shard)
