"""From a config to the task and the dense model."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import ParingError, ParingWarning, name_some
from paring.graph.blocks import sparing_the_outside
from paring.graph.calls import call, evaluating
from paring.graph.channels.edits import remove_channels
from paring.graph.inputs import Inputs
from paring.layers.checkpoints import InputRecord, read_checkpoint, restore
from paring.layers.masks import keep_zeros
from paring.layers.plain import plain_state
from paring.layers.recipe import only_rounded, recipe_of
from paring.models.builders import build_model
from paring.models.language_models import load_language_model
from paring.models.weights import load_weights, read_weights
from paring.reports.terminal import say
from paring.run.loading import load_data as load_data
from paring.run.loading import show_data as show_data
from paring.run.storage.records import Record
from paring.run.training.trainer import device_name, main_device, world_size
from paring.seeding import seed_everything
from paring.tasks.choice import build_task
from paring.tasks.task import Task


def announce_device(record: Record) -> str:
    settings = record.config["trainer"]
    name, count = device_name(main_device(settings)), world_size(settings) * settings["num_nodes"]
    say(f"Device: {name}{f', {count} ranks' * (count > 1)}; CPU threads: {record.threads}")
    return name


def task_settings(config: Config, data: Data) -> dict[str, Any]:
    """The config's, with what it leaves to the data."""
    if config["task"]["kind"] == "custom":
        return config["task"]
    return {**data.task, **{key: value for key, value in config["task"].items() if value not in (None, "auto")}}


def task_for(config: Config, data: Data, *, smoothed: bool = False) -> Task:
    return build_task(task_settings(config, data), data.classes, config["optim"]["label_smoothing"] * smoothed)


def metadata_for(config: Config, data: Data) -> InputRecord:
    """What an exported file says of itself. It never names code."""
    record = InputRecord(classes=data.classes, preprocessing=data.preprocessing)
    if (settings := task_settings(config, data)) != {"kind": "classification"}:
        record["task"] = {"kind": "custom"} if settings["kind"] == "custom" else settings
    return record


def language_model(config: Config, *, download: bool) -> nn.Module:
    return sparing_the_outside(load_language_model(config["model"], download=download), config["blocks"]["also"])


def new_model(
    config: Config, classes: int, shape: tuple[int, ...], *, download: bool = False, example: Inputs | None = None
) -> nn.Module:
    """The configured model with seeded weights, checked on `example`, or else on one tensor of samples of `shape`.

    One of Hugging Face's without classes is a language model.
    """
    seed_everything(config["seed"], "model")
    if config["model"]["kind"] == "hf" and not classes:
        model = language_model(config, download=download).float().train()
    else:
        model = build_model(config["model"], classes, shape, download=download).float()
    try:
        with evaluating(model):
            call(model, torch.zeros(2, *shape) if example is None else example)
    except (RuntimeError, AssertionError, ValueError, TypeError, KeyError, IndexError) as error:
        raise ParingError(
            f"the model cannot take inputs of shape {shape}; see data.image_size and data.channels. It says: {error}"
            if shape
            else f"the model cannot take input_ids and attention_mask. It says: {error}"
        ) from error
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
