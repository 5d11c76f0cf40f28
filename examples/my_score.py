"""The tutorial's idea: a weight matters by its size, and by how much the loss depends on it."""

from torch import Tensor


def tempered(weight: Tensor, fisher: Tensor) -> Tensor:
    return weight.square() * fisher.sqrt()
