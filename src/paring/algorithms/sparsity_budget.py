"""Sharing one overall sparsity among layers so that the sum of their errors is least."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_SLICES = 400  # into which each layer's range of sparsities is cut


def share_sparsity(levels: Sequence[float], errors: Tensor, sizes: Sequence[int], sparsity: float) -> list[float]:
    """Return a sparsity for each layer, given `errors` [layers, levels] measured with one layer pruned at a time.

    Log error is interpolated over the log-odds of sparsity, in which it is nearly linear, and continued
    past the measured levels. Then zeros go, slice by slice, to wherever they cost least.
    """
    known = np.log(np.array(levels) / (1 - np.array(levels)))
    grid = np.linspace(known[0] - 4, known[-1] + 1, _SLICES)
    shares = np.concatenate([[0.0], 1 / (1 + np.exp(-grid))])
    log_errors = errors.double().clamp_min(1e-30).log().cummax(1).values.numpy()
    costs = []
    for row, size in zip(log_errors, sizes, strict=True):
        slope = max((row[-1] - row[0]) / (known[-1] - known[0]), 0.5)
        curve = np.interp(grid, known, row) + slope * (grid - grid.clip(known[0], known[-1]))
        costs.append(np.maximum.accumulate(np.diff(np.exp(curve), prepend=0) / np.diff(shares)) / size)
    slices = torch.tensor(np.diff(np.round(np.outer(sizes, shares)))).flatten()
    order = torch.tensor(np.array(costs)).flatten().argsort(stable=True)
    before = slices[order].cumsum(0) - slices[order]
    taken = torch.zeros_like(slices)
    taken[order] = torch.minimum((round(sparsity * sum(sizes)) - before).clamp_min(0), slices[order])
    zeros = taken.reshape(len(sizes), -1).sum(1).tolist()
    return [min(count, size - 1) / size for count, size in zip(zeros, sizes, strict=True)]
