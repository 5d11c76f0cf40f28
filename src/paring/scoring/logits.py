"""Class scores with any number of positions in a sample: one, tokens or pixels."""

from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.graph.trees import tensors_in


def usual_class_axis(logits: Tensor) -> int:
    """Sequences are [batch, time, classes], and maps are [batch, classes, height, width]."""
    return 1 if logits.dim() > 3 else logits.dim() - 1


def logits_of(output: Any) -> Tensor:
    """Of several outputs, the one named `logits`, or else the first."""
    tensors = tensors_in(output)
    if not tensors:
        raise ParingError(f"this needs a tensor of class scores, but the model gives a {type(output).__name__}")
    return tensors.get(("logits",), next(iter(tensors.values())))


def as_rows(logits: Tensor, axis: int) -> Tensor:
    """[positions, classes]"""
    return logits.movedim(axis, -1).reshape(-1, logits.shape[axis])


def are_probabilities(scores: Tensor) -> bool:
    """Return whether the scores along the last axis have been through a softmax already."""
    return bool((scores >= 0).all() and ((scores.sum(-1) - 1).abs() < 1e-3).all())


def as_logits(scores: Tensor, axis: int = 1) -> Tensor:
    """Return the logarithm of scores that have been through the model's own softmax, and any others as they are."""
    one = scores.movedim(axis, -1)[(slice(1),) * (scores.dim() - 1)]
    if scores.is_cpu and not torch.compiler.is_compiling() and not are_probabilities(one):
        return scores
    # No `if` decides here, since it would make a training step wait for its device.
    are_shares = (scores >= 0).all() & ((scores.sum(axis) - 1).abs() < 1e-3).all()
    return torch.where(are_shares, scores.clamp_min(1e-12).log(), scores)


def log_probabilities(rows: Tensor) -> Tensor:
    """Return finite log probabilities, for [positions, classes] of logits or of probabilities."""
    if are_probabilities(rows):
        return rows.clamp_min(1e-12).log()
    return rows.log_softmax(1).nan_to_num(-100.0, neginf=-100.0)


def labelled_rows(output: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The scores [positions, classes] and label of each position that has one. The labels tell the class axis.

    A negative label marks a position to ignore, and so does 255 in a map with fewer classes.
    """
    if (logits := logits_of(output)).dim() < 2:
        raise ParingError(f"this needs a tensor of class scores, but the model gives {tuple(logits.shape)}")
    if labels.is_floating_point():
        raise ParingError(f"this needs class indices as labels, but they are {labels.dtype}")

    def sizes(shape: tuple[int, ...]) -> list[int]:
        return [size for size in shape if size != 1]

    axes = [usual_class_axis(logits), 1, logits.dim() - 1]
    axis = next((a for a in axes if sizes(logits.shape[:a] + logits.shape[a + 1 :]) == sizes(labels.shape)), None)
    if axis is None or logits.shape[axis] < 2:
        raise ParingError(
            f"scores of shape {tuple(logits.shape)} and labels of shape {tuple(labels.shape)} do not give "
            "one label, and a score for each of two or more classes, at each position"
        )
    rows, flat = as_logits(as_rows(logits, axis)), labels.to(logits.device).flatten().long()
    used = (flat >= 0) & ((flat != 255) | (logits.dim() == 2 or rows.shape[1] > 255))
    if (used & (flat >= rows.shape[1])).any():
        raise ParingError(
            f"a label is {int(flat[used].max())}, but the model has {rows.shape[1]} classes, which count from 0"
        )
    return (rows, flat) if used.all() else (rows[used], flat[used])
