"""Comparing a model with the dense one on the same samples, which tells far more than two separate scores do.

The uncertainty comes from the jackknife: the samples are divided into blocks, and the score is computed again with each
block left out in turn.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.graph.trees import Targets, has_rows, map_tensors
from paring.records.summaries import Figures
from paring.scoring.scorer import ByClass, Outputs, Scorer
from paring.system.files import PlainData

_MOST_BLOCKS = 2000  # the most blocks for the jackknife, unless the scorer sets its own `most_blocks`
_Z = 1.96  # standard errors on each side of a 95% interval
_FEWEST_FOR_AN_INTERVAL = 10  # samples


def _parts(task: Scorer, outputs: Outputs, targets: Iterable[Any], size: int) -> Iterator[tuple[int, Any]]:
    """Cut each batch into parts of up to `size` samples, and yield each part's number of samples and statistics.

    A batch can be cut only if all its tensors have a row for each sample. Any other batch is one part.
    """
    for output, target in zip(outputs, targets, strict=True):
        divisible = isinstance(target, Tensor) or target.by_sample
        if not divisible or not has_rows((output, target), len(target)):
            yield len(target), task.statistics(output, target).cpu().double()
            continue
        for start in range(0, len(target), size):
            rows, labels = map_tensors(lambda _, y: y[start : start + size], (output, target))  # noqa: B023
            if isinstance(labels, Targets):
                labels.count = min(size, len(target) - start)
            yield len(labels), task.statistics(rows, labels).cpu().double()


def _blocks(task: Scorer, outputs: Outputs, targets: Sequence[Any]) -> list[Any]:
    """Divide the samples into the jackknife's blocks, and return the statistics of each."""
    size = math.ceil(sum(map(len, targets)) / getattr(task, "most_blocks", _MOST_BLOCKS))
    blocks: list[Any] = []
    in_last_block = size  # as if a block were full, so that the first part starts a new one
    for count, statistics in _parts(task, outputs, targets, size):
        if in_last_block >= size:
            blocks.append(0)
            in_last_block = 0
        blocks[-1] += statistics
        in_last_block += count
    return blocks


def _score(task: Scorer, statistics: Any) -> float:
    return task.scores(statistics)[task.metric.name]


def _without_each(task: Scorer, blocks: Sequence[Any]) -> list[float]:
    """Return the score with each block left out in turn."""
    total = sum(blocks)
    return [_score(task, total - block) for block in blocks]


def paired_drop(task: Scorer, outputs: Outputs, dense: Outputs, targets: Sequence[Any]) -> Figures:
    """Return the `drop` from the dense score, in the metric's points, with its standard error and its 95% interval.

    The error comes from the jackknife, so this works for any metric whose statistics add up. If the two models differ
    on only a few samples, that error is near zero. So for a metric that is a share, the error is never less than what
    one more differing sample or pixel would give. That floor is not needed, and is left out, where every sample differs
    by its own amount, as with a cosine.
    """
    metric = task.metric
    dense_blocks = _blocks(task, dense, targets)
    our_blocks = _blocks(task, outputs, targets)
    dense_total: Any = sum(dense_blocks)
    dense_scores = task.scores(dense_total)
    # The size of the whole score, in points.
    scale = 100.0 if metric.is_share else metric.points * abs(dense_scores[metric.name])
    try:
        leave_one_out = list(map(metric.lost, _without_each(task, dense_blocks), _without_each(task, our_blocks)))
        drops = torch.tensor(leave_one_out).double()
        variance = float(drops.var(correction=0)) * (len(drops) - 1)
        # Blocks on which the models do not differ give the same drop, so few distinct drops mean that few differ.
        few_differ = len(drops.unique()) <= len(drops) / 2 + 1
    except ParingError:  # one block holds every labelled sample, so nothing is left to score without it
        variance = scale**2
        few_differ = True
    if metric.is_share and few_differ:
        variance += (scale / dense_scores.get("count", sum(map(len, targets)))) ** 2
    drop = metric.lost(dense_scores[metric.name], _score(task, sum(our_blocks)))
    error = math.sqrt(variance)
    return {"drop": drop, "drop_error": error, "drop_low": drop - _Z * error, "drop_high": drop + _Z * error}


def as_reported(drop: Figures, count: int) -> Figures:
    """Return the drop's figures, without the error and the interval if the `count` of samples is too small.

    The spread of so few samples says next to nothing.
    """
    left_out = ("drop_error", "drop_low", "drop_high") if count < _FEWEST_FOR_AN_INTERVAL else ()
    return {key: value for key, value in drop.items() if key not in left_out}


def scores_by_block(task: Scorer, outputs: Outputs, targets: Sequence[Any]) -> PlainData:
    """Return the `score`, and under `blocks` the jackknife's estimate of how much each block of samples adds to it.

    For a mean over samples, such as accuracy, that estimate is the block's own score minus the overall score.
    """
    blocks = _blocks(task, outputs, targets)
    score = _score(task, sum(blocks))
    try:
        contributions = [(len(blocks) - 1) * (score - without_block) for without_block in _without_each(task, blocks)]
    except ParingError:  # one block holds every labelled sample, so nothing is left to score without it
        contributions = []
    return {"score": score, "blocks": [float(f"{contribution:.4g}") for contribution in contributions]}


def class_scores(task: Scorer, outputs: Outputs, targets: Sequence[Tensor]) -> ByClass:
    """Return each class's own score, if the task has such scores."""
    return task.class_scores(outputs, targets)
