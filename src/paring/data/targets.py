"""Reading the labels of a user's own batches, in each form that is usual for their task.

A "form" says what one sample's label is:

    class    the index of a class
    mask     the index of a class for each pixel
    flag     a yes or a no, for the sample or for each of its pixels
    flags    a yes or a no for each of several classes
    values   numbers to predict
    none     nothing, since the task uses no labels

A task may also name a form that is not listed here. Its labels are then passed on unchecked.
"""

from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.graph.trees import Targets, first_tensor, in_float32, tensors_in
from paring.plugins.task import LabelForm

IGNORED = -100
"""The label with which torch and transformers leave a sample or a token out."""
_VOID = 255  # the value with which masks mark a pixel to ignore
_EXPECTED_LABELS = {
    "values": "one tensor",
    "flags": "one tensor",
    "mask": "class indices of [batch, height, width]",
    "class": f"class indices from 0, or one-hot rows, with {IGNORED} for a sample to ignore",
    "flag": f"0 and 1, with {IGNORED} for one to ignore",
}
"""What an error says that the labels of each form must be. Labels of any other form are not checked."""


def are_distributions(labels: Tensor) -> bool:
    """Return whether the labels are one-hot or smoothed along their second axis."""
    if labels.dim() not in (2, 4) or labels.shape[1] < 2:  # [batch, classes], or that with height and width
        return False
    return bool((labels >= 0).all() and ((labels.float().sum(1) - 1).abs() < 1e-3).all())


def are_whole(labels: Tensor) -> bool:
    """Return whether every label is a whole number, or NaN."""
    has_fractions = labels.is_floating_point() and bool((labels % 1 > 0).any())
    return not has_fractions


def form_of(labels: Any, loader: str) -> LabelForm:
    """Return the form of a batch's labels from the labels alone, for when no model has been built yet.

    `loader` is what a message calls their source.
    """
    if not tensors_in(labels):
        return "none"
    if not isinstance(labels, Tensor):  # a list or a dict of tensors shows no form
        return "class"
    if not labels.is_floating_point():
        return "mask" if labels.dim() > 2 else "class"
    rows_sum_to_one = labels.dim() == 2 and are_distributions(labels)
    if rows_sum_to_one and are_whole(labels):  # one-hot
        return "class"
    if rows_sum_to_one or are_whole(labels):
        raise ParingError(
            f"the labels of {loader} are floats that may be class indices or values. Set task=classification, "
            "task=binary for a model with one output, or task=regression"
        )
    return "values"


def _yes_or_no(labels: Tensor) -> Tensor | None:
    """Return labels from 0 to 1 as [batch] or [batch, channels, ...], with -1 for each one to ignore.

    Return None if any label is out of that range.
    """
    labels = labels.float()
    is_ignored = labels == IGNORED
    if not (is_ignored | ((labels >= 0) & (labels <= 1))).all():
        return None
    labels = labels.masked_fill(is_ignored, -1)
    if labels[0].numel() == 1:  # one label for each sample
        return labels.flatten()
    return labels[:, None] if labels.dim() == 3 else labels  # [batch, height, width] gets an axis of one channel


def _in_form(labels: Tensor, form: LabelForm) -> Tensor | None:
    """Return the labels in this form, or None if they cannot have it. In a mask, -1 marks a pixel to ignore."""
    if form in ("values", "flags"):
        return labels.float()
    if form == "flag":
        return _yes_or_no(labels)
    axes = 3 if form == "mask" else 1  # [batch, height, width] or [batch]
    if labels.dim() == axes + 1:  # an extra axis after the batch must either be one-hot or have a size of 1
        labels = labels.float().argmax(1) if are_distributions(labels) else labels.squeeze(1)
    indices = labels.long()
    if labels.dim() != axes or (labels != indices).any():
        return None
    if form == "mask":
        return indices.masked_fill((indices == _VOID) | (indices == IGNORED), -1)
    return indices if ((indices >= 0) | (indices == IGNORED)).all() else None


def as_target(labels: Any, inputs: Any, form: LabelForm, loader: str) -> Any:
    """Return a batch's labels as a task of this form takes them. `loader` is what a message calls their source."""
    if form == "none":  # a zero stands in for each sample's label
        return torch.zeros(len(first_tensor(inputs)), dtype=torch.long)
    if not tensors_in(labels):
        raise ParingError(
            f"{loader} must give (inputs, labels), or a dict with the key 'labels'; without any, set task=fidelity"
        )
    is_one_tensor = isinstance(labels, Tensor) and labels.dim() > 0
    if form not in _EXPECTED_LABELS:
        labels = in_float32(labels)
        # `Targets` wraps labels of any other structure, together with the number of samples.
        return labels if is_one_tensor else Targets(labels, len(first_tensor(inputs)))
    target = _in_form(labels, form) if is_one_tensor else None
    if target is None:
        raise ParingError(
            f"the labels of {loader} must be {_EXPECTED_LABELS[form]}; for others see task=regression and task=custom, "
            "or task=fidelity to ignore them"
        )
    return target
