"""SparseGPT (Frantar and Alistarh, 2023).

A weight's columns are pruned one after the other. After each, the later columns are changed to make up for the error.
"""

import math

import torch
from torch import Tensor

from paring.algorithms.reconstruction import Projection

_BLOCK = 128  # the errors of this many columns are passed on to all the later columns in one product


def sparsegpt(
    weight: Tensor, hessian: Tensor, project: Projection, m: int | None, damping: float
) -> tuple[Tensor, Tensor]:
    """Return the sparse weight and its mask.

    `weight` is [outputs, inputs], and `hessian` is X'X for the layer's inputs X. `project` turns scores into a mask, in
    which True means kept. It gets `m` columns at a time, for an N:M pattern, or 128 if `m` is None. `damping` times the
    mean of the Hessian's diagonal is added to that diagonal.
    """
    weight = weight.T.contiguous().clone()  # from here on, `weight[i]` is the i-th column
    hessian = hessian.clone()
    hessian.diagonal().add_(damping * hessian.diagonal().mean() + 1e-12)
    # `factor` is the upper Cholesky factor of the inverse Hessian, found without inverting the Hessian itself.
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)  # the Hessian is `upper @ upper.T`
    factor = torch.linalg.solve_triangular(upper, torch.eye(len(hessian), device=hessian.device), upper=True)
    mask = torch.ones_like(weight, dtype=torch.bool)
    group_size = m or _BLOCK
    block_size = math.ceil(_BLOCK / group_size) * group_size  # whole groups, so that none lies in two blocks
    for start in range(0, len(weight), block_size):
        stop = min(start + block_size, len(weight))
        errors = torch.empty_like(weight[start:stop])
        for i in range(start, stop):
            if i % group_size == 0:  # a group's mask is chosen only now, from weights that have had all earlier changes
                group = slice(i, i + group_size)
                # A weight's score is the square root of the error that pruning it adds. The transposes are there
                # because `project` works on [outputs, inputs].
                mask[group] = project((weight[group].abs() / factor.diagonal()[group, None]).T).T
            # Zero this column's pruned weights, and let the rest of the block make up for them.
            errors[i - start] = weight[i] * ~mask[i] / factor[i, i]
            weight[i:stop].addr_(factor[i, i:stop], errors[i - start], alpha=-1)
        weight[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)  # the same for all the later blocks
    return (weight * mask).T, mask.T
