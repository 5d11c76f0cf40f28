"""Error-compensating weight rounding (GPTQ; Frantar et al., 2023) that respects a pruning mask."""

import torch
from torch import Tensor

_BLOCK = 128


def _polish(work: Tensor, weight: Tensor, gram: Tensor, step: Tensor, high: int, mask: Tensor) -> None:
    """Coordinate descent on the output error. It wins back what the first pass moved onto masked weights."""
    for start in [*range(0, work.shape[-1], _BLOCK)] * 2:
        block = slice(start, start + _BLOCK)
        slope = (work - weight) @ gram[..., block]
        for offset, i in enumerate(range(work.shape[-1])[block]):
            best = work[..., i] - slope[..., offset] / gram[:, i, i, None]
            rounded = (best / step).round().clamp(-high, high) * step * mask[..., i]
            slope += (rounded - work[..., i])[..., None] * gram[:, None, i, block]
            work[..., i] = rounded


def compensated_round(
    weight: Tensor, gram: Tensor, step: Tensor, high: int, mask: Tensor, *, damping: float = 0.01
) -> Tensor:
    """Round one input column at a time, and move its error onto the columns still to come.

    `weight` and `mask` are [G, O, D], `step` is [G, O] and `gram` is X'X [G, D, D], for G conv groups.
    Columns with the most energy go first. Masked weights end at exactly zero.
    """
    energy = gram.diagonal(dim1=1, dim2=2)
    order = energy.sum(0).argsort(descending=True, stable=True)
    wide = "cpu" if weight.is_mps else weight.device  # MPS has no float64
    work, mask = weight[..., order], mask[..., order]
    gram, energy = gram[:, order][:, :, order].to(wide).double(), energy.to(wide)
    gram.diagonal(dim1=1, dim2=2).add_(damping * energy.mean(1, keepdim=True) + 1e-12)
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(gram)), upper=True).float().to(work)

    for start in range(0, len(order), _BLOCK):
        stop = min(start + _BLOCK, len(order))
        errors = []
        for i in range(start, stop):
            rounded = (work[..., i] / step).round().clamp(-high, high) * step * mask[..., i]
            errors.append((work[..., i] - rounded) / factor[:, i, i, None])
            work[..., i] = rounded
            work[..., i + 1 : stop] -= errors[-1][..., None] * factor[:, None, i, i + 1 : stop]
        work[..., stop:] -= torch.stack(errors, -1) @ factor[:, start:stop, stop:]
    _polish(work, weight[..., order], gram.float().to(work), step, high, mask)
    return work[..., order.argsort()]
