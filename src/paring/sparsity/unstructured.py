"""Masks that remove single weights or blocks by score. True means kept."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import ParingError


def require_sparsity(sparsity: object, name: str = "sparsity") -> None:
    if isinstance(sparsity, bool) or not isinstance(sparsity, int | float) or not 0 <= sparsity < 1:
        raise ParingError(f"{name}={sparsity!r} must be a share of zeros, at least 0 and below 1")


def calculate_density(tensor: Tensor) -> float:
    """The share of entries that are not zero."""
    return int(tensor.count_nonzero()) / tensor.numel()


def global_masks(scores: Sequence[Tensor], sparsity: float) -> list[Tensor]:
    """Remove the round(sparsity x N) lowest of all N scores, but never the best one of a tensor.

    Among equal scores the one that comes first, in row-major order, goes first.
    """
    require_sparsity(sparsity)
    flat = torch.cat([score.detach().flatten().float() for score in scores])
    if flat.isnan().any():
        raise ParingError("cannot rank weights that contain NaN")
    sizes = [score.numel() for score in scores]
    for part in flat.split(sizes):
        part[len(part) - 1 - part.flip(0).argmax()] = torch.inf
    count = min(round(sparsity * len(flat)), len(flat) - len(scores))
    keep = torch.ones_like(flat, dtype=torch.bool)
    if count:
        cut = flat.kthvalue(count).values
        below, tied = flat < cut, flat == cut
        keep = ~(below | (tied & (tied.cumsum(0) <= count - below.sum())))
    return [part.reshape(score.shape) for part, score in zip(keep.split(sizes), scores, strict=True)]


def ratio_mask(score: Tensor, sparsity: float) -> Tensor:
    return global_masks([score], sparsity)[0]


def threshold_mask(score: Tensor, threshold: float) -> Tensor:
    """Remove the scores below `threshold`, but never the best one."""
    keep = (score >= threshold).flatten()
    keep[score.argmax()] = True
    return keep.reshape(score.shape)


def block_scores(score: Tensor, block: Sequence[int]) -> Tensor:
    """Mean score of each block of (output channels, input channels), at each kernel position.

    [O, I, *kernel] -> [ceil(O / rows), ceil(I / columns), *kernel]. Edge blocks may be smaller.
    """
    if tuple(block) == (1, 1):
        return score
    planes = score.reshape(*score.shape[:2], -1).permute(2, 0, 1)
    padding = (0, -score.shape[1] % block[1], 0, -score.shape[0] % block[0])
    total, count = (F.avg_pool2d(F.pad(t, padding), tuple(block)) for t in (planes, torch.ones_like(planes)))
    return (total / count).permute(1, 2, 0).reshape(*total.shape[1:], *score.shape[2:])


def expand_blocks(mask: Tensor, block: Sequence[int], shape: torch.Size) -> Tensor:
    """Turn a mask over blocks into one over weights."""
    return mask.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]
