"""Error-compensating weight rounding (GPTQ; Frantar et al., 2023) that respects a pruning mask."""

import torch
from torch import Tensor

from paring.formats.numbers import Rounding

_BLOCK = 128  # columns whose errors move on to the others in one product
_POLISHING_PASSES = 2


def _polish(
    work: Tensor, weight: Tensor, hessian: Tensor, scale: Tensor, low: Tensor, high: Tensor, rounding: Rounding
) -> None:
    """Lower the output error of `work` in place, by coordinate descent.

    This wins back what the first pass moved onto masked weights.
    """
    for start in [*range(0, work.shape[1], _BLOCK)] * _POLISHING_PASSES:
        block = slice(start, start + _BLOCK)
        slope = hessian[:, block] @ (work - weight)
        for offset, i in enumerate(range(work.shape[1])[block]):
            best = work[:, i] - slope[:, offset] / hessian[:, i, i, None]
            rounded = rounding((best / scale[:, i]).clamp_(low[:, i], high[:, i])).mul_(scale[:, i])
            slope.baddbmm_(hessian[:, block, i, None], (rounded - work[:, i])[:, None])
            work[:, i] = rounded


def trusted(share: Tensor) -> Tensor:
    """Return how far to follow an estimate of which this `share` is not noise. One that is nearly all real is kept."""
    return share.nan_to_num(0).clamp(0, 1).masked_fill(share > 0.9, 1)


def shrink_correlations(hessian: Tensor, rows: int) -> None:
    """Scale X'X [G, D, D] off its diagonal, in place, by the share that chance alone would not give so many `rows`.

    Rounding that is fitted to chance correlations is worse on new inputs than rounding to nearest. The share is Schäfer
    and Strimmer's (2005), with ((1 - r²)² + 2 / rows) / rows for the variance of a correlation r.
    """
    energy = hessian.diagonal(dim1=1, dim2=2).clone()
    inverse = energy.reciprocal().nan_to_num(0, 0)
    squares = hessian.square().mul_(inverse[:, None]).mul_(inverse[..., None])
    squares.diagonal(dim1=1, dim2=2).zero_()
    alive = (energy > 0).sum(1)
    found = squares.sum((1, 2))
    chance = (alive * (alive - 1) * (1 + 2 / rows) - 2 * found + squares.square_().sum((1, 2))) / rows
    real = 1 - chance / found.clamp_min(1e-12)
    hessian.mul_(trusted(real)[:, None, None]).diagonal(dim1=1, dim2=2).copy_(energy)


def compensated_round(
    weight: Tensor,
    hessian: Tensor,
    scale: Tensor,
    high: int | Tensor,
    mask: Tensor,
    *,
    damping: float = 0.01,
    low: Tensor | None = None,
    polish: bool = True,
    rounding: Rounding = torch.round,
) -> Tensor:
    """Round one input column at a time, and move its error onto the columns still to come.

    `weight` and `mask` are [G, O, D] and `hessian` is X'X [G, D, D], for G conv groups. `scale` is [G, O] or [G, O, D],
    and the levels run from `low` (by default -`high`) to `high`. Columns with the most energy go first. Masked weights
    end at exactly zero.

    With X'X = U D U' for a unit upper triangle U, column i becomes Q(w_i + sum over j < i of (w_j - q_j) U_ji). That is
    GPTQ's result from one factorisation and no inverse (Chee et al., 2023).
    """
    energy = hessian.diagonal(dim1=1, dim2=2)
    order = energy.sum(0).argsort(descending=True, stable=True)
    hessian = hessian[:, order.flip(0)][:, :, order.flip(0)]
    hessian.diagonal(dim1=1, dim2=2).add_(damping * energy.mean(1, keepdim=True) + 1e-12)
    lower, failed = torch.linalg.cholesky_ex(hessian)
    if failed.any():  # with little damping
        lower = torch.linalg.cholesky(hessian.cpu().double()).float().to(hessian.device)
    feedback = lower.div_(lower.diagonal(dim1=1, dim2=2)[:, None].clone()).flip(1, 2)
    if scale.dim() != 3:
        scale = scale[..., None]
    # From here on, tensors are [G, D, O] with the columns in `order`. A masked weight's only level is zero.
    parts = weight, scale, (-high if low is None else low) * mask, high * mask
    weight, scale, low, high = (part.expand_as(mask).mT[:, order].to(weight.dtype).contiguous() for part in parts)
    work = weight.clone()
    errors = torch.empty_like(weight)
    for start in range(0, len(order), _BLOCK):
        stop = min(start + _BLOCK, len(order))
        work[:, start:stop] += feedback[:, :start, start:stop].mT @ errors[:, :start]
        local = feedback[:, start:stop, start:stop].mT.contiguous()
        for i in range(start, stop):
            aim = torch.baddbmm(work[:, i, None], local[:, i - start, None, : i - start], errors[:, start:i])[:, 0]
            work[:, i] = rounding(aim.div_(scale[:, i]).clamp_(low[:, i], high[:, i])).mul_(scale[:, i])
            torch.sub(weight[:, i], work[:, i], out=errors[:, i])
    if polish:
        _polish(work, weight, hessian.flip(1, 2), scale, low, high, rounding)
    return work[:, order.argsort()].mT
