"""Finding a model's class scores or predicted values in its output, checking them, and pairing them with targets.

A sample may have one set of class scores, or a set for each of its tokens or pixels. Each of those is a "position".
"""

from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError, name_some
from paring.graph.trees import tensors_in

LEAST_PROBABILITY = 1e-12  # keeps a logarithm finite
LEAST_LOG_PROBABILITY = -100.0  # stands in for minus infinity and for NaN
_SUM_TOLERANCE = 1e-3  # how far the sum of probabilities may be from 1
_VOID = 255  # the label of a pixel that has no class


def usual_class_axis(logits: Tensor) -> int:
    """Return the class axis: sequences are [batch, time, classes], and maps [batch, classes, height, width]."""
    return 1 if logits.dim() > 3 else logits.dim() - 1


def logits_of(output: Any) -> Tensor:
    """Return the class scores among a model's outputs: the tensor named `logits`, or else the first."""
    tensors = tensors_in(output)
    if not tensors:
        raise ParingError(f"this needs a tensor of class scores, but the model gives a {type(output).__name__}")
    return tensors.get(("logits",), next(iter(tensors.values())))  # a key is the tensor's path within the output


def as_rows(logits: Tensor, axis: int) -> Tensor:
    """Return the scores as [positions, classes], given the `axis` of their classes."""
    return logits.movedim(axis, -1).reshape(-1, logits.shape[axis])


def require_logits(output: Any, *sizes: int | str, advice: str = "") -> None:
    """Refuse class scores that do not have these `sizes`. A word stands for an axis of any size, as in "batch", 10.

    `advice` is appended to the message.
    """
    shape = tuple(logits_of(output).shape)
    axes_fit = (isinstance(size, str) or size == actual for size, actual in zip(sizes, shape, strict=True))
    if len(shape) != len(sizes) or not all(axes_fit):  # the generator runs only if the two lengths are equal
        raise ParingError(f"the model must give logits of [{name_some(sizes)}], but gives {shape}{advice}")


def require_floats(output: Any) -> None:
    """Refuse a model whose scores or values are whole numbers."""
    if not logits_of(output).is_floating_point():
        raise ParingError(
            "this task needs floating-point logits, probabilities or values, but the model gives whole numbers"
        )


def flat_pair(values: Tensor, target: Tensor, advice: str = "") -> tuple[Tensor, Tensor]:
    """Return a model's values and their targets, both flat, in float32 and on the values' device.

    The two shapes may differ only in axes of length one. Nothing is broadcast.
    """
    if values.squeeze().shape != target.squeeze().shape:
        raise ParingError(
            f"this task needs one output for each target, but the model gives {tuple(values.shape)} and the "
            f"targets are {tuple(target.shape)}{advice}"
        )
    values = values.flatten().float()
    return values, target.flatten().to(values)


def are_probabilities(scores: Tensor, axis: int = -1) -> Tensor:
    """Return whether the scores along this axis have been through a softmax already, as a tensor of one boolean."""
    return (scores >= 0).all() & ((scores.sum(axis) - 1).abs() < _SUM_TOLERANCE).all()


def as_logits(scores: Tensor, axis: int = 1) -> Tensor:
    """Return the scores as logits: their logarithm if the model has applied a softmax, or else the scores unchanged."""
    # On the CPU, the scores of the first position are usually enough to show that they are logits already.
    first_position = scores.movedim(axis, -1)[(slice(1),) * (scores.dim() - 1)]  # `[:1]` on every axis but the last
    if scores.is_cpu and not torch.compiler.is_compiling() and not are_probabilities(first_position):
        return scores
    # An `if` in place of `where` would read the answer, and so make a training step wait for its device.
    return torch.where(are_probabilities(scores, axis), scores.clamp_min(LEAST_PROBABILITY).log(), scores)


def log_probabilities(rows: Tensor) -> Tensor:
    """Return finite log probabilities, for [positions, classes] of logits or of probabilities."""
    if are_probabilities(rows):
        return rows.clamp_min(LEAST_PROBABILITY).log()
    return rows.log_softmax(1).nan_to_num(nan=LEAST_LOG_PROBABILITY, neginf=LEAST_LOG_PROBABILITY)


def _class_axis(logits: Tensor, labels: Tensor) -> int:
    """Return the class axis: the axis whose removal gives the scores the labels' shape, ignoring axes of length one."""
    for axis in (usual_class_axis(logits), 1, logits.dim() - 1):
        first_class = logits.select(axis, 0)
        if first_class.squeeze().shape == labels.squeeze().shape:
            if logits.shape[axis] > 1:
                return axis
            break  # the axis fits, but it holds only one class
    raise ParingError(
        f"scores of shape {tuple(logits.shape)} and labels of shape {tuple(labels.shape)} do not give "
        "one label, and a score for each of two or more classes, at each position"
    )


def labelled_rows(output: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits as [positions, classes] and the labels as [positions], for the positions that have a label.

    A negative label marks a position to ignore. So does the label 255, if a sample has many positions and the model has
    no class of that number.
    """
    logits = logits_of(output)
    if logits.dim() < 2:
        raise ParingError(f"this needs a tensor of class scores, but the model gives {tuple(logits.shape)}")
    if labels.is_floating_point():
        raise ParingError(f"this needs class indices as labels, but they are {labels.dtype}")
    rows = as_logits(as_rows(logits, _class_axis(logits, labels)))
    labels = labels.to(logits.device).flatten().long()
    classes = rows.shape[1]
    is_labelled = labels >= 0
    if logits.dim() > 2 and classes <= _VOID:
        is_labelled &= labels != _VOID
    if not is_labelled.all():
        rows = rows[is_labelled]
        labels = labels[is_labelled]
    if (labels >= classes).any():
        raise ParingError(f"a label is {int(labels.max())}, but the model has {classes} classes, which count from 0")
    return rows, labels
