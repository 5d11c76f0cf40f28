"""From a config to the data and the dense model."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paring.config.schema import Config
from paring.data.batches import Data, ImageData
from paring.data.builtin import read_builtin
from paring.data.custom import CustomData
from paring.data.folder_images import read_folder
from paring.data.preprocessing import Preprocessing
from paring.errors import ParingError, ParingWarning, name_some
from paring.graph.calls import call, evaluating
from paring.graph.channels.edits import remove_channels
from paring.graph.inputs import Inputs
from paring.layers.checkpoints import read_checkpoint, restore
from paring.layers.masks import keep_zeros
from paring.layers.plain import plain_state
from paring.layers.recipe import only_rounded, recipe_of
from paring.models.builders import build_model, expected_input
from paring.models.weights import load_weights, read_weights
from paring.pipeline.heads import own_classes
from paring.pipeline.trainer import device_name, main_device, world_size
from paring.runs.cache import trim_cache
from paring.runs.records import Record
from paring.runs.terminal import Bars, say
from paring.seeding import seed_everything
from paring.targets import call_target, instantiate
from paring.tasks.classification import ClassificationTask
from paring.tasks.task import Task


def announce_device(record: Record) -> str:
    settings = record.config["trainer"]
    name, count = device_name(main_device(settings)), world_size(settings) * settings["num_nodes"]
    say(f"Device: {name}{f', {count} ranks' * (count > 1)}; CPU threads: {record.threads}")
    return name


def load_data(config: Config, bars: Bars, started: Mapping[str, Any] | None = None) -> Data:
    """`started` is the checkpoint's record of the input, for a run that goes on with the crop that it began with."""
    settings = config["data"]
    if settings["kind"] == "custom":
        given = {key: value for key, value in settings.items() if key not in ("kind", "_target_")}
        module = call_target(settings["_target_"], "data._target_", given, {})
        return CustomData(module, progress=bars)

    wanted = Preprocessing(**expected_input(config["model"]))
    if started is not None and "resize_to_cover" in started["preprocessing"]:
        wanted = replace(wanted, crop_mode="center")
    if settings["image_size"] is not None:
        wanted = replace(wanted, size=(settings["image_size"],) * 2)
    if settings["channels"] not in (None, wanted.channels):
        wanted = replace(wanted, channels=settings["channels"], mean=None, std=None)
    wanted = replace(wanted, **{key: tuple(settings[key]) for key in ("mean", "std") if settings[key]})  # type: ignore[arg-type]
    root = Path(settings.get("root", "."))
    if settings["kind"] == "folder":
        options = {key: settings[key] for key in ("memory_mb", "workers", "skip_unreadable", "classes")}
        cache = Path(config["cache_dir"])

        def known(folders: Sequence[str]) -> list[str] | None:
            if started is None:
                return own_classes(config, folders)
            return started["classes"] if set(folders) <= set(started.get("classes") or ()) else None

        collection = read_folder(root, wanted, cache=cache, progress=bars, own=[cache], known=known, **options)
        trim_cache(cache, config["cache_mb"])
    else:
        options = {"download": settings.get("download", False), "memory_mb": settings["memory_mb"]}
        collection = read_builtin(settings["kind"], root, wanted, **options)
    if any(value > 1 for value in settings["mean"] or ()) or any(value > 10 for value in settings["std"] or ()):
        collection.notes.append("data.mean and data.std apply to pixels from 0 to 1, but look made for 0 to 255.")
    shares = {"val_share": settings["val_share"], "test_share": settings.get("test_share", 0)}
    collection.complete_splits(seed=settings["split_seed"], **shares)
    specs = settings["transforms"] or []
    transforms = instantiate(list(specs.values()) if isinstance(specs, dict) else specs, "data.transforms")
    if not all(map(callable, transforms)):
        raise ParingError("each of data.transforms needs a _target_ that gives a transform")
    return ImageData(
        collection, transforms=transforms, **{key: settings[key] for key in ("batch_size", "pad", "flip", "workers")}
    )


def show_data(data: Data) -> None:
    """Say what was read, so that a misread folder shows at once."""
    counts = data.class_counts
    each = [f"{name} ({'/'.join(str(split[i]) for split in counts.values())})" for i, name in enumerate(data.classes)]
    each = [text for i, text in enumerate(each) if any(split[i] for split in counts.values()) or len(each) <= 12]
    totals = ", ".join(
        f"{data.unlabelled[name]:,} {name} without labels" if name in data.unlabelled else f"{sum(split):,} {name}"
        for name, split in counts.items()
    )
    share = "" if len(each) == len(data.classes) else f"{len(each):,} of "
    say(
        f"Data: {totals}"
        + f", in {share}{len(data.classes):,} classes: {name_some(each, 12)}" * (len(data.unlabelled) < 3)
    )
    for note in data.notes:
        warnings.warn(note, ParingWarning, stacklevel=1)


def task_for(config: Config, classes: Sequence[str], *, smoothed: bool = False) -> Task:
    return ClassificationTask(classes, config["optim"]["label_smoothing"] if smoothed else 0.0)


def new_model(
    config: Config, classes: int, shape: tuple[int, ...], *, download: bool = False, example: Inputs | None = None
) -> nn.Module:
    """The configured model with seeded weights, checked on `example`, or else on one tensor of samples of `shape`."""
    seed_everything(config["seed"], "model")
    model = build_model(config["model"], classes, shape, download=download).float()
    try:
        with evaluating(model):
            output = call(model, torch.zeros(2, *shape) if example is None else example)
    except (RuntimeError, AssertionError, ValueError, TypeError, KeyError, IndexError) as error:
        raise ParingError(
            f"the model cannot take inputs of shape {shape}; see data.image_size and data.channels. It says: {error}"
        ) from error
    task_for(config, [str(index) for index in range(classes)]).require_fit(output)
    return model


def with_cuts(model: nn.Module, cuts: list[Any]) -> nn.Module:
    """Remove the channels that an earlier run removed."""
    for entry in cuts:
        try:
            remove_channels(model, entry)
        except AttributeError as error:
            raise ParingError(f"the weights are of another architecture: {error}") from error
        recipe_of(model).setdefault("channels", []).append(entry)
    return model


def model_from_file(
    config: Config, classes: int, shape: tuple[int, ...], path: Path, example: Inputs | None = None
) -> nn.Module:
    """The dense model with the weights in `path`. Of a Paring checkpoint it takes the weights as they ship."""
    state, note = read_weights(path)
    if "recipe" in note:
        compressed = new_model(config, classes, shape, example=example)
        restore(compressed, read_checkpoint(path))
        state, note = plain_state(compressed), dict(note["recipe"])
        note |= {"zeros": "rounded"} if "quant" in note and not note.get("masks") else {}
        note["rounded"] = only_rounded(recipe_of(compressed))
    model = with_cuts(new_model(config, classes, shape, example=example), note.get("channels", []))
    if note.get("zeros") == "rounded":
        keep_zeros(model, False)
    elif note.get("rounded"):
        recipe_of(model)["rounded"] = list(note["rounded"])
    if unused := load_weights(model, state, path):
        message = f"{path} also holds tensors outside the model, which were not used: {name_some(unused)}"
        warnings.warn(message, ParingWarning, stacklevel=2)
    return model
