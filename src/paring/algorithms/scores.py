"""Published ways to score single weights. The weights with the highest scores are kept.

Like a user's score function, each one asks for the data that it needs by the names of its parameters.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def wanda(weight: Tensor, input_rms: Tensor) -> Tensor:
    """Return each weight's rank within its output channel, by |weight| x its input's RMS (Sun et al., 2024).

    The ranks are divided by the number of weights in a channel, so the highest is 1.
    """
    order = (weight.abs() * input_rms).flatten(1).argsort(dim=1, stable=True)
    places = torch.arange(1, order.shape[1] + 1, device=weight.device).expand_as(order)
    ranks = torch.empty_like(order).scatter_(1, order, places)  # this inverts the order, faster than a second sort
    return (ranks.float() / order.shape[1]).reshape(weight.shape)


def random(weight: Tensor) -> Tensor:
    """Return uniform noise."""
    return torch.rand(weight.shape)


def lamp(weight: Tensor) -> Tensor:
    """Return each weight's square, divided by the sum of the layer's squares that are as large or larger.

    This is the score of Lee et al. (2021).
    """
    squares, order = weight.flatten().double().square().sort(descending=True, stable=True)
    scores = squares / squares.cumsum(0).clamp_min(1e-300)
    # Put the scores back into the weights' own order.
    return torch.empty_like(scores).scatter_(0, order, scores).reshape(weight.shape).float()


def snip(weight: Tensor, gradient: Tensor) -> Tensor:
    """Return the size of the first-order change in the mean loss if the weight is removed (Lee et al., 2019)."""
    return (weight * gradient).abs()


def taylor(weight: Tensor, fisher: Tensor) -> Tensor:
    """Return the mean square of the first-order change in each sample's loss (Molchanov et al., 2019).

    `fisher` is the mean over the samples of each weight's squared gradient.
    """
    return weight.square() * fisher


def synflow(weight: Tensor, flow: Tensor) -> Tensor:
    """Return the share of all paths' strength that passes through the weight (Tanaka et al., 2020).

    A path leads from an input to an output, and its strength is the product of its weights' magnitudes. `flow` is the
    gradient of the log of all paths' summed strength.
    """
    return (weight * flow).abs()


def movement(weight: Tensor, movement: Tensor) -> Tensor:
    """Return how far training has pushed the weight away from zero (Sanh et al., 2020).

    The pruning callback sums `movement` during training, so this function only has to ask for it.
    """
    return movement


SCORES: dict[str, Callable[..., Tensor]] = {
    score.__name__: score for score in (wanda, random, lamp, snip, taylor, synflow, movement)
}


def erk_sparsities(shapes: Sequence[Sequence[int]], sparsity: float) -> list[float]:
    """Return a sparsity for each weight's shape, so that together they have this `sparsity` (Evci et al., 2020).

    This is the Erdős-Rényi-Kernel rule: the number of weights that a layer keeps is proportional to the sum of its
    dimensions. A layer that would get more weights than it has stays dense, and the rest is divided among the others.
    """
    weight_counts, dim_sums = torch.tensor([[math.prod(shape), sum(shape)] for shape in shapes], dtype=torch.float64).T
    is_dense = torch.zeros(len(shapes), dtype=torch.bool)
    while True:
        left_to_divide = (1 - sparsity) * weight_counts.sum() - weight_counts[is_dense].sum()
        densities = dim_sums / weight_counts * left_to_divide / dim_sums[~is_dense].sum()
        overfull = (densities > 1) & ~is_dense
        if not overfull.any():
            return list(map(float, 1 - densities.masked_fill(is_dense, 1)))
        is_dense |= overfull
