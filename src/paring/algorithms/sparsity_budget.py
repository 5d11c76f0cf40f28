"""Sharing one overall sparsity among layers so that the sum of their errors is least."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

_SLICES = 400  # each layer's range of sparsities is cut into this many slices


def share_sparsity(levels: Sequence[float], errors: Tensor, sizes: Sequence[int], sparsity: float) -> list[float]:
    """Return a sparsity for each layer, so that together they have the overall `sparsity`.

    `errors` [layers, levels] was measured with one layer at a time pruned to each sparsity in `levels`. `sizes` has
    each layer's number of weights. The log of the error is nearly linear in the log-odds of the sparsity, so it is
    interpolated there, and extrapolated past the measured levels. Then each layer's weights are divided into slices,
    and the slices that cost least are pruned first.
    """
    log_odds = np.log([level / (1 - level) for level in levels])
    lowest = log_odds[0]
    highest = log_odds[-1]
    # These are the log-odds at which the slices end. They reach far below the measured levels, and a little above.
    grid = np.linspace(lowest - 4, highest + 1, _SLICES)
    grid_sparsities = np.concatenate([[0.0], 1 / (1 + np.exp(-grid))])
    log_errors = errors.double().clamp_min(1e-30).log().cummax(1).values.numpy()  # made never to fall
    costs = []
    for row, size in zip(log_errors, sizes, strict=True):
        # The slope has a floor, so that a layer whose measured errors are flat does not look free to prune further.
        slope = max((row[-1] - row[0]) / (highest - lowest), 0.5)
        # `interp` is flat outside the measured levels. The second term is zero inside them, and continues the slope.
        curve = np.interp(grid, log_odds, row) + slope * (grid - grid.clip(lowest, highest))
        added_errors = np.diff(np.exp(curve), prepend=0)  # one for each slice
        # A slice's cost is the error that it adds for each weight. The running maximum keeps that from falling, so that
        # a layer's slices are taken in order.
        costs.append(np.maximum.accumulate(added_errors / np.diff(grid_sparsities)) / size)
    # Line up all layers' slices from the cheapest, and take weights from them until there are enough zeros.
    order = np.concatenate(costs).argsort(kind="stable")
    slice_sizes = np.diff(np.outer(sizes, grid_sparsities).round()).flatten()[order]  # in weights
    pruned_before = slice_sizes.cumsum() - slice_sizes
    taken = (round(sparsity * sum(sizes)) - pruned_before).clip(0, slice_sizes)
    zeros = np.bincount(order // _SLICES, weights=taken).tolist()  # `order // _SLICES` is each slice's layer
    return [min(count, size - 1) / size for count, size in zip(zeros, sizes, strict=True)]  # one weight stays
