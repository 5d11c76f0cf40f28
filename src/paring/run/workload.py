"""The live objects that a run works on, and how the command line builds them from a config."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import ParingError
from paring.graph.blocks import sparing_the_outside
from paring.graph.calls import call, evaluating
from paring.layers.checkpoints import InputRecord
from paring.models.builders import build_model
from paring.models.language_models import load_language_model
from paring.run.loading import load_data
from paring.scoring.scorer import Scorer
from paring.system.progress import Progress
from paring.system.seeding import seed_everything
from paring.tasks import part_of

Builder = Callable[[bool], nn.Module]
"""Returns a new dense model each time. Given True it has its pretrained weights; given False, any weights will do."""


@dataclass(frozen=True)
class Workload:
    data: Data
    build: Builder
    task: Scorer | None = None
    """The user's own task. By default the task follows from the config and the data."""


Source = Callable[[Config, Progress, InputRecord | None], Workload]
"""Opens a workload. The last argument is what a run that has already started recorded of its input."""


def configured_model(config: Config, source: InputRecord) -> Builder:
    """Return a builder of the model that the config names, for the classes and the input that `source` describes."""
    shape = tuple(source["shape"])

    def build(pretrained: bool) -> nn.Module:
        seed_everything(config["seed"], "model")
        if source.get("task", {}).get("kind") == "causal_lm":
            model = load_language_model(config["model"], download=pretrained)
            return sparing_the_outside(model, config["blocks"]["also"]).train()
        if (own := part_of(source.get("task", {}).get("kind", ""), "source")) is not None:
            model = own.build_model(config, source, pretrained).float()
        else:
            outputs = 1 if source.get("task", {}).get("kind") == "binary" else len(source["classes"])
            model = build_model(config["model"], outputs, shape, download=pretrained).float()
        try:
            with evaluating(model):
                call(model, source.get("example", torch.zeros(2, *shape)))
        except (RuntimeError, AssertionError, ValueError, TypeError, KeyError, IndexError) as error:
            raise ParingError(
                f"the model cannot take inputs of shape {shape}; see data.image_size and data.channels. "
                f"It says: {error}"
                if shape
                else f"the model cannot take input_ids and attention_mask. It says: {error}"
            ) from error
        return model

    return build


def input_record(data: Data) -> InputRecord:
    """Describe the form of the data, which is all that is needed to build its model again."""
    record = InputRecord(shape=list(data.shape), classes=data.classes, task=data.task)
    if not isinstance(data.example, torch.Tensor) or not data.example.is_floating_point():
        record["example"] = data.example
    return record


def from_config(config: Config, progress: Progress, started: InputRecord | None = None) -> Workload:
    if "given" in (config["model"]["kind"], config["data"]["kind"]):
        raise ParingError("this run is of objects that were given to paring.compress; call that again with its `out`")
    data = load_data(config, progress, started)
    return Workload(data, configured_model(config, input_record(data)))
