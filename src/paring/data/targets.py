"""Reading the labels of a user's own batches, in each form that is usual for their task."""

from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.graph.trees import Targets, first_tensor, map_tensors, tensors_in

IGNORED = -100
"""The label with which torch and transformers leave a sample or a token out."""
_FORMS = {
    "regression": "one tensor",
    "segmentation": "class indices of [batch, height, width]",
    "classification": f"class indices from 0, or one-hot rows, with {IGNORED} for a sample to ignore",
    "binary": f"0 and 1, with {IGNORED} for one to ignore",
}


def are_distributions(labels: Tensor) -> bool:
    """Return whether the labels are one-hot or smoothed along their second axis."""
    if labels.dim() not in (2, 4) or labels.shape[1] < 2:
        return False
    return bool((labels >= 0).all() and ((labels.float().sum(1) - 1).abs() < 1e-3).all())


def are_whole(labels: Tensor) -> bool:
    known = labels[~labels.isnan()]
    return not labels.is_floating_point() or bool((known == known.round()).all())


def task_of(labels: Any, loader: str) -> str:
    """Return the task that these labels are for, where there is no model yet to tell by."""
    if not tensors_in(labels):
        return "fidelity"
    if not isinstance(labels, Tensor):
        return "classification"
    if not labels.is_floating_point():
        return "segmentation" if labels.dim() > 2 else "classification"
    rows_add_up, whole = labels.dim() == 2 and are_distributions(labels), are_whole(labels)
    if rows_add_up and whole:  # one-hot
        return "classification"
    if rows_add_up or whole:
        raise ParingError(
            f"the labels of {loader} are floats that may be class indices or values. Set task=classification, "
            "task=binary for a model with one output, or task=regression"
        )
    return "regression"


def _indices(labels: Tensor, axes: int) -> Tensor | None:
    """Return class indices with this number of axes, or None if the labels are none."""
    if labels.dim() == axes + 1:
        labels = labels.float().argmax(1) if are_distributions(labels) else labels.squeeze(1)
    return labels.long() if labels.dim() == axes and (labels == labels.long()).all() else None


def _yes_or_no(labels: Tensor) -> Tensor | None:
    """Return [batch] or [batch, channels, ...], with -1 for what is ignored."""
    labels = labels.float()
    ignored = labels == IGNORED
    if not (ignored | ((labels >= 0) & (labels <= 1))).all():
        return None
    labels = labels.masked_fill(ignored, -1)
    if labels[0].numel() == 1:
        return labels.flatten()
    return labels[:, None] if labels.dim() == 3 else labels


def _of_tensor(labels: Tensor, task: str) -> Tensor | None:
    if task == "regression":
        return labels.float()
    if task == "binary":
        return _yes_or_no(labels)
    if task == "segmentation" and (mask := _indices(labels, 3)) is not None:
        return mask.masked_fill((mask == 255) | (mask == IGNORED), -1)
    if task == "classification" and (classes := _indices(labels, 1)) is not None:
        return classes if ((classes >= 0) | (classes == IGNORED)).all() else None
    return None


def as_target(labels: Any, inputs: Any, task: str, loader: str) -> Any:
    """Return a batch's labels as the task takes them. `loader` is what a message calls their source."""
    if task == "fidelity":
        return torch.zeros(len(first_tensor(inputs)), dtype=torch.long)
    if not tensors_in(labels):
        raise ParingError(
            f"{loader} must give (inputs, labels), or a dict with the key 'labels'; without any, set task=fidelity"
        )
    if task == "custom":
        labels = map_tensors(lambda _, y: y.float() if y.is_floating_point() else y, labels)
        return labels if isinstance(labels, Tensor) and labels.dim() else Targets(labels, len(first_tensor(inputs)))
    if isinstance(labels, Tensor) and labels.dim() and (target := _of_tensor(labels, task)) is not None:
        return target
    raise ParingError(
        f"the labels of {loader} must be {_FORMS.get(task, 'class indices')}; for others see task=regression and "
        "task=custom, or task=fidelity to ignore them"
    )
