"""The objects that a run works on (its task, its data and a builder of its model), and how a config gives them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from paring import migrations
from paring.config.schema import Config
from paring.data.batches import Data
from paring.errors import ParingError
from paring.graph.calls import call, evaluating
from paring.layers.checkpoints import InputRecord
from paring.plugins.task import Task
from paring.scoring.scorer import Scorer
from paring.system.progress import Progress
from paring.system.seeding import seed_everything
from paring.tasks.choice import handler_of, load_data, task_for
from paring.tasks.task import Builder, TaskHandler


@dataclass(frozen=True)
class Workload:
    """Holds a task's data, a function that builds its model, and the handler, which has the task's own code."""

    handler: TaskHandler
    data: Data
    build: Builder
    own_scorer: Scorer | None = None
    """The loss and metric that were passed to `paring.compress`, which replace the task's."""


Source = Callable[[Config, Progress, InputRecord | None], Workload]
"""A function that returns a workload.

If the run has started before, the last argument is the form of the data that it recorded then (see `input_record`).
"""


def _require_takes_input(model: nn.Module, recorded_input: InputRecord) -> None:
    """Refuse a model whose forward pass fails on an input of the recorded form."""
    shape = tuple(recorded_input["shape"])
    try:
        with evaluating(model):
            call(model, recorded_input.get("example", torch.zeros(2, *shape)))
    except (RuntimeError, AssertionError, ValueError, TypeError, KeyError, IndexError) as error:
        inputs = "input_ids and attention_mask"
        if shape:  # texts have no fixed shape
            inputs = f"inputs of shape {shape}; see data.image_size and data.channels"
        raise ParingError(f"the model cannot take {inputs}. It says: {error}") from error


def configured_model(config: Config, recorded_input: InputRecord) -> Builder:
    """Return a builder of the model that the config names, for the recorded task and form of input."""
    # A record from an early release names no task.
    handler = handler_of(recorded_input.get("task", migrations.FORMER_DEFAULT_TASK)["kind"])

    def build(pretrained: bool) -> nn.Module:
        seed_everything(config.seed, "model")
        model = handler.build_model(config, recorded_input, pretrained)
        if not handler.task.by_blocks:  # a model that is compressed block by block is too large for float32
            _require_takes_input(model.float(), recorded_input)
        return model

    return build


def input_record(task: Task, data: Data) -> InputRecord:
    """Describe the form of the data, which is all that is needed to build its model again."""
    record = InputRecord(shape=list(data.shape), classes=data.classes, task={"kind": task.name, **data.task})
    # Zeros of the recorded shape can stand in for a single float tensor. Any other input needs a real example.
    if not isinstance(data.example, torch.Tensor) or not data.example.is_floating_point():
        record["example"] = data.example
    return record


def from_config(config: Config, progress: Progress, started: InputRecord | None = None) -> Workload:
    """Load the data that the config names, and return it with its task and its model's builder.

    This is the usual `Source`. `started` is what the run recorded of its input, if it has started before.
    """
    if "given" in (config.model.kind, config.data.kind):  # the kind of an object that was passed in Python
        raise ParingError("this run is of objects that were given to paring.compress; call that again with its `out`")
    task = task_for(config)  # for `task=auto`, this works out which task it is
    data = load_data(config.changed(task=config.task.changed(kind=task.name)), progress, started)
    return Workload(handler_of(task.name), data, configured_model(config, input_record(task, data)))
