"""Published ways to score single weights, of which the highest stay. Each names what it needs, as a user's does."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def wanda(weight: Tensor, input_rms: Tensor) -> Tensor:
    """Return each weight's rank within its output, by its magnitude times its input's (Sun et al., 2024)."""
    order = (weight.abs() * input_rms).flatten(1).argsort(dim=1, stable=True)
    ranks = torch.arange(1, order.shape[1] + 1, device=weight.device).float().expand_as(order)
    return (torch.empty_like(ranks).scatter_(1, order, ranks) / order.shape[1]).reshape(weight.shape)


def random(weight: Tensor) -> Tensor:
    """Return uniform noise."""
    return torch.rand(weight.shape)


def lamp(weight: Tensor) -> Tensor:
    """Return each weight's square, over the sum of its layer's that are at least as large (Lee et al., 2021)."""
    squares, order = weight.flatten().double().square().sort(descending=True, stable=True)
    scores = squares / squares.cumsum(0).clamp_min(1e-300)
    return torch.empty_like(scores).scatter_(0, order, scores).reshape(weight.shape).float()


def snip(weight: Tensor, gradient: Tensor) -> Tensor:
    """Return the first-order change in the mean loss (Lee et al., 2019)."""
    return (weight * gradient).abs()


def taylor(weight: Tensor, fisher: Tensor) -> Tensor:
    """Return the mean square of the first-order change in each sample's loss (Molchanov et al., 2019)."""
    return weight.square() * fisher


def synflow(weight: Tensor, flow: Tensor) -> Tensor:
    """Return the share of all paths' strength that passes through the weight (Tanaka et al., 2020)."""
    return (weight * flow).abs()


def movement(weight: Tensor, movement: Tensor) -> Tensor:
    """Return how far training has pushed the weight away from zero (Sanh et al., 2020)."""
    return movement


SCORES: dict[str, Callable[..., Tensor]] = {
    score.__name__: score for score in (wanda, random, lamp, snip, taylor, synflow, movement)
}


def erk_sparsities(shapes: Sequence[Sequence[int]], sparsity: float) -> list[float]:
    """Give each layer weights in proportion to the sum of its sizes, and at most all (Evci et al., 2020)."""
    counts, sums = torch.tensor([[math.prod(shape), sum(shape)] for shape in shapes], dtype=torch.float64).T
    full = torch.zeros(len(shapes), dtype=torch.bool)
    while True:
        densities = sums / counts * ((1 - sparsity) * counts.sum() - counts[full].sum()) / sums[~full].sum()
        over = (densities > 1) & ~full
        if not over.any():
            return list(map(float, 1 - densities.masked_fill(full, 1)))
        full |= over
