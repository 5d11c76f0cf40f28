"""Error-compensating weight rounding (GPTQ; Frantar et al., 2023) that respects a pruning mask.

X holds a layer's inputs, one row for each, and the Hessian is X'X. An input's energy is its entry on that diagonal,
which is its sum of squares. Shapes: G conv groups, O outputs per group, D inputs per output.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from paring.formats.numbers import Rounding

_BLOCK = 128  # the errors of this many columns are passed on to the later columns in one matrix product
_POLISHING_PASSES = 2


def _polish(result: Tensor, weight: Tensor, hessian: Tensor, nearest: Callable[[Tensor, int], Tensor]) -> None:
    """Lower the output error of `result`, which is the rounded weight, in place, by one pass of coordinate descent.

    The pass in `compensated_round` moves some error onto masked weights, which cannot take it up. This wins that part
    back. `result` and the unrounded `weight` are [G, D, O], and `nearest(values, i)` rounds to the grid of input i.
    """
    for start in range(0, result.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        # This is the gradient of the error for the block's inputs, up to a factor. It is updated after each change.
        gradient = hessian[:, block] @ (result - weight)
        for offset, i in enumerate(range(result.shape[1])[block]):
            # The Newton step gives the best value for this input while all the others stay as they are.
            rounded = nearest(result[:, i] - gradient[:, offset] / hessian[:, i, i, None], i)
            gradient.baddbmm_(hessian[:, block, i, None], (rounded - result[:, i])[:, None])
            result[:, i] = rounded


def shrinkage_factor(signal_share: Tensor) -> Tensor:
    """Return the factor by which to scale an estimate, given the share of it that is signal and not noise.

    The factor is that share, limited to the range from 0 to 1, except that up to a tenth of noise is tolerated. So an
    estimate is either kept exactly as it is, or shrunk by at least a tenth.
    """
    return signal_share.nan_to_num(nan=0).clamp(0, 1).masked_fill(signal_share > 0.9, 1)


def shrink_correlations(hessian: Tensor, rows: int) -> None:
    """Shrink the off-diagonal entries of X'X [G, D, D] in place, by the share of them that is due to chance.

    `rows` is the number of rows of X. Rounding that is fitted to chance correlations is worse on new inputs than
    rounding to nearest. The share is that of Schäfer and Strimmer (2005), with ((1 - r²)² + 2 / rows) / rows for the
    variance of a correlation r.
    """
    energy = hessian.diagonal(dim1=1, dim2=2).clone()
    inverse = energy.reciprocal().nan_to_num(nan=0, posinf=0)  # 0 for an input that is always zero
    squares = hessian.square().mul_(inverse[:, None]).mul_(inverse[..., None])  # r² for each pair of inputs
    squares.diagonal(dim1=1, dim2=2).zero_()
    live_inputs = (energy > 0).sum(1)
    pairs = live_inputs * (live_inputs - 1)  # the pairs of different inputs, neither of which is always zero
    sum_of_r2 = squares.sum((1, 2))
    sum_of_r4 = squares.square_().sum((1, 2))
    # Multiplied out, the variance is ((1 + 2 / rows) - 2 r² + r⁴) / rows. Its sum over the pairs is the part of
    # `sum_of_r2` that chance alone would give.
    chance = (pairs * (1 + 2 / rows) - 2 * sum_of_r2 + sum_of_r4) / rows
    real_share = 1 - chance / sum_of_r2.clamp_min(1e-12)
    # Scale the whole matrix, and then put its diagonal back.
    hessian.mul_(shrinkage_factor(real_share)[:, None, None]).diagonal(dim1=1, dim2=2).copy_(energy)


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

    `weight` and `mask` are [G, O, D] and `hessian` is X'X [G, D, D], for G conv groups. `scale` is [G, O] or [G, O, D].
    A rounded weight is `scale` times a level, and the levels run from `low` (by default -`high`) to `high`. Columns
    with the most energy go first. Masked weights end at exactly zero. `damping` times the mean energy is added to the
    Hessian's diagonal. `rounding` maps a value to its nearest level, and `polish` adds the passes of `_polish`.

    With X'X = U D U' for a unit upper triangle U, column i becomes Q(w_i + sum over j < i of (w_j - q_j) U_ji). Here w
    is a column of the weight, q is that column once rounded, and Q rounds to the grid. That gives GPTQ's result from
    one factorisation and no inverse (Chee et al., 2023).
    """
    energy = hessian.diagonal(dim1=1, dim2=2)
    order = energy.sum(0).argsort(descending=True, stable=True)
    backwards = order.flip(0)
    # Cholesky's lower triangle for the reversed order, flipped back, is the upper triangle U. It is `feedback` below.
    hessian = hessian[:, backwards][..., backwards]
    hessian.diagonal(dim1=1, dim2=2).add_(damping * energy.mean(1, keepdim=True) + 1e-12)
    lower, failed = torch.linalg.cholesky_ex(hessian)
    if failed.any():  # this can happen with little damping, so try again in float64
        lower = torch.linalg.cholesky(hessian.cpu().double()).float().to(hessian.device)
    # Dividing each column by its diagonal entry makes the triangle a unit one.
    feedback = lower.div_(lower.diagonal(dim1=1, dim2=2)[:, None].clone()).flip(1, 2)
    if scale.dim() != 3:
        scale = scale[..., None]

    def by_column(tensor: Tensor) -> Tensor:
        """Lay a tensor out as [G, D, O], with the columns in `order`. All tensors below have this layout."""
        return tensor.expand_as(mask).mT[:, order].to(weight.dtype).contiguous()

    weight = by_column(weight)
    scale = by_column(scale)
    lowest = by_column((-high if low is None else low) * mask)  # a masked weight's only level is zero
    highest = by_column(high * mask)

    def nearest(values: Tensor, column: int) -> Tensor:
        """Round `values` to the grid of this column."""
        step = scale[:, column]
        return rounding((values / step).clamp_(lowest[:, column], highest[:, column])).mul_(step)

    result = weight.clone()  # its columns are rounded one by one
    errors = torch.empty_like(weight)  # w - q for each column that has been rounded
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        # Add the errors of all earlier blocks at once. Those from within this block are added column by column.
        result[:, block] += feedback[:, :start, block].mT @ errors[:, :start]
        feedback_in_block = feedback[:, block, block].mT.contiguous()
        for offset, i in enumerate(range(len(order))[block]):
            coefficients = feedback_in_block[:, offset, None, :offset]  # U_ji for the block's j < i, as [G, 1, offset]
            # This is column i + coefficients @ errors, as [G, 1, O]. It is the argument of Q in the formula above.
            aim = result[:, i, None].baddbmm(coefficients, errors[:, start:i])
            result[:, i] = nearest(aim[:, 0], i)
            torch.sub(weight[:, i], result[:, i], out=errors[:, i])
    if polish:
        hessian_in_order = hessian.flip(1, 2)
        for _ in range(_POLISHING_PASSES):
            _polish(result, weight, hessian_in_order, nearest)
    return result[:, order.argsort()].mT  # back to [G, O, D], in the original order
