"""SparseGPT (Frantar and Alistarh, 2023): columns are fixed in their order, and the later ones make up for them."""

import torch
from torch import Tensor

from paring.algorithms.reconstruction import Projection

_BLOCK = 128


def sparsegpt(
    weight: Tensor, hessian: Tensor, project: Projection, m: int | None, damping: float
) -> tuple[Tensor, Tensor]:
    """Return the sparse weight and its mask. `project` masks the scores of `m` columns at a time, or else of 128."""
    weight = weight.T.contiguous().clone()
    hessian = hessian.clone()
    hessian.diagonal().add_(damping * hessian.diagonal().mean() + 1e-12)
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
    factor = torch.linalg.solve_triangular(upper, torch.eye(len(hessian), device=hessian.device), upper=True)
    mask = torch.ones_like(weight, dtype=torch.bool)
    size = m or _BLOCK
    width = _BLOCK + -_BLOCK % size  # rounded up, so that no group lies in two blocks
    for start in range(0, len(weight), width):
        stop = min(start + width, len(weight))
        errors = torch.empty_like(weight[start:stop])
        for i in range(start, stop):
            if i % size == 0:
                part = slice(i, i + size)
                mask[part] = project((weight[part].abs() / factor.diagonal()[part, None]).T).T
            errors[i - start] = weight[i] * ~mask[i] / factor[i, i]
            weight[i:stop].addr_(factor[i, i:stop], errors[i - start], alpha=-1)
        weight[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)
    return (weight * mask).T, mask.T
