"""Wanda (Sun et al., 2024): a weight's magnitude times the norm of its input, compared within each output."""

from torch import Tensor


def score(weight: Tensor, input_rms: Tensor) -> Tensor:
    rows = (weight.abs() * input_rms).flatten(1)
    return rows.argsort(1).argsort(1).div(rows.shape[1]).reshape(weight.shape)  # each output loses the same share
