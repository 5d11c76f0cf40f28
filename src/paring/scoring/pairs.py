"""Comparing a model with the dense one on the same samples, which tells far more than two separate scores do.

The uncertainty comes from the jackknife: the samples are divided into blocks, and the score is computed again with each
block left out in turn. That is cheap, since a scorer's `statistics` are sums, which can be added and subtracted. The
dense model is the uncompressed one. A drop is counted in points, which for a share such as accuracy are percentage
points. An argument called `task` is the task's scorer.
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


def _parts(outputs: Outputs, targets: Iterable[Any], size: int) -> Iterator[tuple[Any, Any]]:
    """Cut each batch into parts of up to `size` samples, and yield each part's output and target.

    A batch can be cut only if all its tensors have a row for each sample. Any other batch is one part.
    """
    for output, target in zip(outputs, targets, strict=True):
        # A target that is not one tensor is a `Targets`, which says itself whether it may be cut into samples.
        divisible = isinstance(target, Tensor) or target.by_sample
        if not divisible or not has_rows((output, target), len(target)):
            yield output, target
            continue
        for start in range(0, len(target), size):
            output_part, target_part = map_tensors(lambda _, y: y[start : start + size], (output, target))  # noqa: B023
            if isinstance(target_part, Targets):
                target_part.count = min(size, len(target) - start)
            yield output_part, target_part


def _jackknife(task: Scorer, outputs: Outputs, targets: Sequence[Any]) -> tuple[Figures, list[float]]:
    """Return the scores on all the samples, and a list of the metric with each block of samples left out in turn.

    The list is empty if one block holds every labelled sample, since nothing is left to score without it.
    """
    block_size = math.ceil(sum(map(len, targets)) / getattr(task, "most_blocks", _MOST_BLOCKS))
    blocks: list[Any] = []  # the statistics of each block
    samples_in_last_block = 0
    for output, target in _parts(outputs, targets, block_size):
        if not blocks or samples_in_last_block >= block_size:
            blocks.append(0)  # the start of the new block's sum
            samples_in_last_block = 0
        blocks[-1] += task.statistics(output, target).cpu().double()
        samples_in_last_block += len(target)
    total: Any = sum(blocks)
    scores = task.scores(total)
    try:
        return scores, [task.scores(total - block)[task.metric.name] for block in blocks]
    except ParingError:  # no labelled sample is left
        return scores, []


def paired_drop(task: Scorer, outputs: Outputs, dense: Outputs, targets: Sequence[Any]) -> Figures:
    """Return the `drop` from the dense score, in the metric's points, with its standard error and its 95% interval.

    The error comes from the jackknife, so this works for any metric whose statistics add up. If the two models differ
    on only a few samples, that error is near zero. So for a metric that is a share, the error is never less than what
    one more differing sample or pixel would give. That floor is not needed, and is left out, where every sample differs
    by its own amount, as with a cosine.
    """
    metric = task.metric
    dense_scores, dense_without_each = _jackknife(task, dense, targets)
    our_scores, ours_without_each = _jackknife(task, outputs, targets)
    dense_score = dense_scores[metric.name]
    # The points that the whole score is worth: 100 for a share such as accuracy, and otherwise the dense score itself.
    all_points = 100.0 if metric.is_share else metric.points * abs(dense_score)
    drops = torch.tensor(list(map(metric.lost, dense_without_each, ours_without_each))).double()
    # This is the jackknife's estimate of the variance. If no block can be left out, the error is the whole score.
    variance = float(drops.var(correction=0)) * (len(drops) - 1) if len(drops) else all_points**2
    # Blocks on which the models do not differ give the same drop, so few distinct drops mean that few differ.
    few_differ = len(drops.unique()) <= len(drops) / 2 + 1
    if metric.is_share and few_differ:
        variance += (all_points / dense_scores["count"]) ** 2
    drop = metric.lost(dense_score, our_scores[metric.name])
    error = math.sqrt(variance)
    return {"drop": drop, "drop_error": error, "drop_low": drop - _Z * error, "drop_high": drop + _Z * error}


def as_reported(drop: Figures, count: int) -> Figures:
    """Return the drop's figures, without the error and the interval if the `count` of samples is too small.

    The spread of so few samples says next to nothing.
    """
    return {key: value for key, value in drop.items() if key == "drop" or count >= _FEWEST_FOR_AN_INTERVAL}


def scores_by_block(task: Scorer, outputs: Outputs, targets: Sequence[Any]) -> PlainData:
    """Return the `score`, and under `blocks` the jackknife's estimate of how much each block of samples adds to it.

    For a mean over samples, such as accuracy, that estimate is the block's own score minus the overall score.
    """
    scores, without_each = _jackknife(task, outputs, targets)
    score = scores[task.metric.name]
    contributions = [(len(without_each) - 1) * (score - without_block) for without_block in without_each]
    # Four significant digits keep the stored list short.
    return {"score": score, "blocks": [float(f"{contribution:.4g}") for contribution in contributions]}


def class_scores(task: Scorer, outputs: Outputs, targets: Sequence[Tensor]) -> ByClass:
    """Return each class's own score, if the task has such scores."""
    return task.class_scores(outputs, targets)
