"""Comparing a model with the dense one on the same samples, which tells far more than two separate scores do."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.tasks.task import Task
from paring.trees import map_tensors

_MOST_BLOCKS, _Z = 2000, 1.96


def _blocks(task: Task, outputs: Iterable[Any], targets: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    for output, target in zip(outputs, targets, strict=True):
        for part in (slice(start, start + size) for start in range(0, len(target), size)):
            yield task.statistics(map_tensors(lambda _, y, part=part: y[part], output), target[part]).cpu().double()  # type: ignore[misc]


def points_lost(task: Task, dense: float, other: float) -> float:
    return task.metric.points * (dense - other) * (1 if task.metric.higher_is_better else -1)


def paired_drop(task: Task, outputs: Iterable[Any], dense: Iterable[Any], targets: list[Tensor]) -> dict[str, float]:
    """The `drop` from the dense score, in the metric's points, with its standard error and its 95% interval.

    The error is the jackknife's, so it serves any metric whose statistics add up. Where few samples differ it would
    be near zero, so it never falls below what one more differing sample would give.
    """
    count = sum(map(len, targets))
    sides = [torch.stack(list(_blocks(task, side, targets, -(-count // _MOST_BLOCKS)))) for side in (dense, outputs)]
    totals = [side.sum(0) for side in sides]

    def drop(*statistics: Tensor) -> float:
        return points_lost(task, *(task.scores(part)[task.metric.name] for part in statistics))

    try:
        without = torch.tensor([drop(totals[0] - a, totals[1] - b) for a, b in zip(*sides, strict=True)]).double()
        variance = float(without.var(correction=0)) * (len(without) - 1)
    except ParingError:  # one block holds all that has a label
        variance = task.metric.points**2
    lost, error = drop(*totals), math.sqrt(variance + (task.metric.points / count) ** 2)
    return {"drop": lost, "drop_error": error, "drop_low": lost - _Z * error, "drop_high": lost + _Z * error}


def class_scores(task: Task, outputs: Iterable[Any], targets: Iterable[Tensor]) -> dict[int, float]:
    """The score on each class's samples. It is empty unless a sample's target is one class."""
    totals: dict[int, Any] = {}
    for output, target in zip(outputs, targets, strict=True):
        if target.dim() != 1 or target.is_floating_point():
            return {}
        for label in target[target >= 0].unique().tolist():
            chosen = target == label
            part = map_tensors(lambda _, y, chosen=chosen: y[chosen], output)  # type: ignore[misc]
            totals[label] = totals.get(label, 0) + task.statistics(part, target[chosen]).cpu().double()
    return {label: task.scores(total)[task.metric.name] for label, total in sorted(totals.items())}
