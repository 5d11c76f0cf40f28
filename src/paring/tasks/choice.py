"""The task that a config, or an exported file's metadata, describes."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from torch import nn

from paring.errors import ParingError, not_among
from paring.scoring.scorer import Scorer
from paring.system.user_code import import_callable
from paring.tasks import METRICS, part_of

Data = TypeVar("Data")


def _module_of(kind: str) -> Any:
    if kind not in METRICS:
        raise ParingError(f"the task {kind!r} is not one that this version of Paring has")
    return importlib.import_module(f"paring.tasks.{kind}.task")


def build_task(settings: Mapping[str, Any], classes: Sequence[str], label_smoothing: float = 0.0) -> Scorer:
    """Build a task from `settings`, whose `kind` is not auto."""
    module, metrics = _module_of(settings["kind"]), METRICS[settings["kind"]]
    if metrics:
        if (name := settings.get("metric") or metrics[0]) not in metrics:
            raise ParingError(not_among(f"task.metric={name} is not a metric for {settings['kind']}", name, metrics))
        settings = {**settings, "metric": name}
    task: Scorer = module.build(settings, classes, label_smoothing)
    return task


def source_for(config: Mapping[str, Any]) -> Any:
    """Return the `source` module of the task that the config names or implies, if that task has one."""
    if (kind := config["task"]["kind"]) != "auto":
        return part_of(kind, "source")
    return next((source for kind in METRICS if (source := part_of(kind, "source")) and source.claims(config)), None)


def with_targets(
    settings: Mapping[str, Any], data: Data, dense: Callable[[], nn.Module], build: Callable[[bool], nn.Module]
) -> Data:
    """Return `data`, with what the task takes from the trained `dense` model, or from one that is just built."""
    path = getattr(importlib.import_module(f"paring.tasks.{settings['kind']}"), "TARGETS", None)
    return data if path is None else cast(Data, import_callable(path, "task")(settings, data, dense, build))
