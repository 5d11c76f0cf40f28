"""Unstructured sparsity: measuring it, and making masks that remove single weights or blocks. True means kept."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import ParingError


def require_sparsity(sparsity: object, name: str = "sparsity") -> None:
    if isinstance(sparsity, bool) or not isinstance(sparsity, int | float) or not 0 <= sparsity < 1:
        raise ParingError(f"{name}={sparsity!r} must be a share of zeros, at least 0 and below 1")


def calculate_density(tensor: Tensor) -> float:
    """Return the share of entries that are not zero."""
    return int(tensor.count_nonzero()) / tensor.numel()


def has_pruned_zeros(weight: Tensor) -> bool:
    """Return whether the weight's zeros come from pruning, and not just from rounding to a grid.

    Rounding sends about as many values to 0 as to +1 step, and as many again to -1 step. Pruning adds only zeros. So
    the weight counts as pruned if it has more zeros than values that are one step from zero.

    A weight of only zeros and ones, such as an identity, does not count as pruned. It was initialised that way, and
    must be free to learn.
    """
    if not 0 < calculate_density(weight) < 1:
        return False
    rows = weight.detach().flatten(1).abs()
    is_zero = rows == 0
    if (is_zero | (rows == 1)).all():
        return False
    steps = rows.masked_fill(is_zero, torch.inf).amin(1, keepdim=True)  # each row's smallest magnitude above zero
    # Even a row that was never rounded has one smallest value, so one for each row is not counted.
    count_at_one_step = int((rows == steps).sum()) - len(rows)
    return int(is_zero.sum()) > count_at_one_step


def _split_as(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Cut a vector into views that have the shapes of these tensors."""
    parts = flat.split([tensor.numel() for tensor in tensors])
    return list(map(Tensor.view_as, parts, tensors))


def _flat_scores(scores: Sequence[Tensor]) -> Tensor:
    """Return all scores as one vector. The highest score of each tensor becomes infinite, so that it is always kept."""
    flat = torch.cat([score.detach().flatten().float() for score in scores])
    if flat.isnan().any():
        raise ParingError("cannot rank weights that contain NaN")
    for part in flat.split([score.numel() for score in scores]):
        last_highest = len(part) - 1 - part.flip(0).argmax()  # of several that tie, `argmax` alone gives the first
        part[last_highest] = torch.inf
    return flat


def global_masks(scores: Sequence[Tensor], sparsity: float) -> list[Tensor]:
    """Return a mask for each tensor of scores, which together remove the round(sparsity x N) lowest of all N scores.

    The highest score of each tensor is never removed. Among equal scores, the earlier one in row-major order is removed
    first.
    """
    require_sparsity(sparsity)
    flat = _flat_scores(scores)
    count = min(round(sparsity * len(flat)), len(flat) - len(scores))  # each tensor keeps at least one
    threshold = flat.kthvalue(max(count, 1)).values  # `kthvalue` counts from 1
    is_below = flat < threshold
    is_tied = flat == threshold
    # Of the scores at the threshold, only the first few are removed, as many as bring the total up to `count`.
    is_removed = is_below | (is_tied & (is_tied.cumsum(0) <= count - is_below.sum()))
    return _split_as(~is_removed, scores)


def ratio_mask(score: Tensor, sparsity: float) -> Tensor:
    """Return a mask that removes the share `sparsity` of one tensor's scores, from the lowest up."""
    return global_masks([score], sparsity)[0]


def _block_totals(tensor: Tensor, block: Sequence[int]) -> Tensor:
    """Return the sum of each block of (rows, columns) in a weight with O outputs and I inputs.

    [O, I, *kernel] becomes [ceil(O / rows), ceil(I / columns), *kernel]. Blocks at the edges may be smaller.
    """
    planes = tensor.reshape(*tensor.shape[:2], -1).permute(2, 0, 1)
    # Each kernel position is now a plane of [O, I]. An average pool with a divisor of 1 sums its blocks.
    totals = F.avg_pool2d(planes, tuple(block), ceil_mode=True, divisor_override=1)
    return totals.permute(1, 2, 0).reshape(*totals.shape[1:], *tensor.shape[2:])


def _expand(mask: Tensor, block: Sequence[int], like: Tensor) -> Tensor:
    """Spread a mask of blocks over the weights of `like`."""
    return mask.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: like.shape[0], : like.shape[1]]


def threshold_mask(score: Tensor, threshold: float, block: Sequence[int] = (1, 1)) -> Tensor:
    """Return a mask that removes the blocks whose mean score is below `threshold`, but never the best one."""
    means = _block_totals(score, block) / _block_totals(torch.ones_like(score), block)
    keep = (means >= threshold).flatten()
    keep[means.argmax()] = True
    return _expand(keep.view_as(means), block, score)


def block_masks(scores: Sequence[Tensor], sparsity: float, block: Sequence[int]) -> list[Tensor]:
    """Mask as `global_masks` does, but remove whole blocks of (output channels, input channels) at one kernel position.

    Blocks are removed from the lowest mean score up, until the share of removed weights is nearest to `sparsity`.
    """
    if tuple(block) == (1, 1):
        return global_masks(scores, sparsity)
    sizes = [_block_totals(torch.ones_like(score), block) for score in scores]
    means = [_block_totals(score, block) / size for score, size in zip(scores, sizes, strict=True)]
    flat = _flat_scores(means)
    counts = torch.cat([size.flatten() for size in sizes]).long()  # the number of weights in each block
    order = flat.argsort(stable=True)[: -len(scores)]  # without the best block of each tensor, which always stays
    keep = torch.ones_like(flat, dtype=torch.bool)
    wanted = round(sparsity * int(counts.sum()))
    # A block stays if the weights of the blocks before it, plus half of its own, are more than the `wanted` number to
    # remove. Both sides of the comparison are doubled, so that they stay whole numbers.
    own_weights = counts[order]
    weights_before = own_weights.cumsum(0) - own_weights
    keep[order] = 2 * weights_before + own_weights > 2 * wanted
    return [_expand(mask, block, score) for mask, score in zip(_split_as(keep, means), scores, strict=True)]
