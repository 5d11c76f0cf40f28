"""Comparing a model with the dense one on the same samples, which tells far more than two separate scores do."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.graph.trees import Targets, has_rows, map_tensors
from paring.scoring.classes import ClassScorer
from paring.scoring.logits import logits_of
from paring.scoring.scorer import Scorer

_MOST_BLOCKS, _Z = 2000, 1.96
_FEWEST_FOR_AN_INTERVAL = 10


def _parts(task: Scorer, outputs: Iterable[Any], targets: Iterable[Any], size: int) -> Iterator[tuple[int, Any]]:
    """The statistics of `size` samples at a time. A batch stays whole unless all its tensors have a row for each."""
    for output, target in zip(outputs, targets, strict=True):
        divisible = isinstance(target, Tensor) or target.by_sample
        if not divisible or not has_rows((output, target), len(target)):
            yield len(target), task.statistics(output, target).cpu().double()
            continue
        for start in range(0, len(target), size):
            rows, own = map_tensors(lambda _, y, start=start: y[start : start + size], (output, target))  # type: ignore[misc]
            if isinstance(own, Targets):
                own.count = min(size, len(target) - start)
            yield len(own), task.statistics(rows, own).cpu().double()


def _blocks(task: Scorer, outputs: Iterable[Any], targets: Iterable[Any], size: int) -> list[Any]:
    blocks, held = list[Any](), size
    for count, statistics in _parts(task, outputs, targets, size):
        if held >= size:
            blocks.append(held := 0)
        blocks[-1], held = blocks[-1] + statistics, held + count
    return blocks


def paired_drop(task: Scorer, outputs: Iterable[Any], dense: Iterable[Any], targets: Sequence[Any]) -> dict[str, float]:
    """The `drop` from the dense score, in the metric's points, with its standard error and its 95% interval.

    The error is the jackknife's, so it serves any metric whose statistics add up. Where few samples differ it would
    be near zero, so that of a share never falls below what one more differing sample or pixel would give. Where every
    sample differs by an amount of its own, as in a cosine, it needs no such floor.
    """
    count = sum(map(len, targets))
    size = -(-count // getattr(task, "most_blocks", _MOST_BLOCKS))
    return drop_between(task, [_blocks(task, side, targets, size) for side in (dense, outputs)], count)


def as_reported(drop: Mapping[str, Any], count: int) -> dict[str, Any]:
    """Leave out the error and the interval of a drop that too few samples give. Their spread says next to nothing."""
    left_out = ("drop_error", "drop_low", "drop_high") if count < _FEWEST_FOR_AN_INTERVAL else ()
    return {key: value for key, value in drop.items() if key not in left_out}


def scores_by_block(task: Scorer, outputs: Iterable[Any], targets: Sequence[Any]) -> dict[str, Any]:
    """Return the `score`, and as `blocks` what each block of the samples adds to it, by the jackknife.

    For a mean over samples, such as accuracy, that is the block's own score less the whole one.
    """
    size = -(-sum(map(len, targets)) // getattr(task, "most_blocks", _MOST_BLOCKS))
    total = sum(blocks := _blocks(task, outputs, targets, size))
    score = task.scores(total)[task.metric.name]  # type: ignore[arg-type]
    try:
        shares = [(len(blocks) - 1) * (score - task.scores(total - block)[task.metric.name]) for block in blocks]
    except ParingError:  # one block holds all that has a label
        shares = []
    return {"score": score, "blocks": [float(f"{share:.4g}") for share in shares]}


def drop_between(task: Scorer, sides: list[list[Any]], count: int) -> dict[str, float]:
    """From the dense model's statistics and the other's, for each block of the `count` samples."""
    totals: list[Any] = [sum(side) for side in sides]

    def drop(*statistics: Any) -> float:
        return task.metric.lost(*(task.scores(part)[task.metric.name] for part in statistics))

    scale = 100.0 if task.metric.is_share else task.metric.points * abs(task.scores(totals[0])[task.metric.name])
    scored = task.scores(totals[0]).get("count", count)
    try:
        without = torch.tensor([drop(totals[0] - a, totals[1] - b) for a, b in zip(*sides, strict=True)]).double()
        variance = float(without.var(correction=0)) * (len(without) - 1)
        ties = len(without) < 3 or len(without.unique()) <= len(without) / 2 + 1
    except ParingError:  # one block holds all that has a label
        variance, ties = scale**2, True
    lost, error = drop(*totals), math.sqrt(variance + (scale / scored) ** 2 * task.metric.is_share * ties)
    return {"drop": lost, "drop_error": error, "drop_low": lost - _Z * error, "drop_high": lost + _Z * error}


def class_scores(task: Scorer, outputs: Iterable[Any], targets: Iterable[Tensor]) -> dict[int, float]:
    """Each class's accuracy, or the task's own `class_scores`. It is empty for a task without classes."""
    if hasattr(task, "class_scores"):
        return task.class_scores(outputs, targets)  # type: ignore[no-any-return]
    if not isinstance(task, ClassScorer):
        return {}
    task, totals = ClassScorer(), dict[int, Any]()
    for output, target in zip(outputs, targets, strict=True):
        if target.dim() != 1:
            return {}
        for label in target[target >= 0].unique().tolist():
            chosen = target == label
            part = logits_of(output)[chosen]
            totals[label] = totals.get(label, 0) + task.statistics(part, target[chosen]).cpu().double()
    return {label: task.scores(total)[task.metric.name] for label, total in sorted(totals.items())}
