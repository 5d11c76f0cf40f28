"""Choosing the clipping range of a tensor from some of its values.

A narrow range clips the large values, and a wide one rounds all values coarsely. `minmax` takes the largest magnitude,
which is called the peak. `percentile` clips a fixed share of the values. `mse` tries several ranges, and takes the one
with the least squared error. `relative` does so too, but measures each error against the magnitude of the
batch item, such as the image, that the value is from. A grid is the integer levels to which values are rounded.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.formats.integers import MIN_SCALE

RANGE_METHODS = ("minmax", "percentile", "mse", "relative")
Interval = tuple[float, float]
"""The two ends of a range, below and above zero."""
# Clipping counts as this many times as harmful as rounding, whose errors have both signs and partly cancel.
_CLIPPING_WEIGHT = 4
# A value weighs at most this many times the median one, so that a nearly blank image does not decide the range.
_MOST_WEIGHT = 10
_ENDS = 60  # the number of candidates for each end of a relative range
_DECADES = 2  # those candidates fall from the peak by this many powers of ten
_VALUES_AT_ONCE = 1 << 16  # this many values are handled at a time, so that they stay in the cache for every candidate


def _clipping_shares(device: torch.device) -> Tensor:
    """Return the shares of the peak that `mse` tries as a range, from all of it down to about a twentieth."""
    return torch.logspace(0, -1.3, 40, device=device)


def squared_rounding_errors(values: Tensor, scale: Tensor, low: Any, high: Any) -> Tensor:
    """Return each value's squared error on the grid with this `scale`, whose levels run from `low` to `high`.

    The two bounds are both numbers or both tensors. A `low` of None sets no lower bound.
    """
    rounded = (values / scale).round_().clamp_(low, high).mul_(scale)
    return rounded.sub_(values).square_()


def choose_range(values: Tensor, high: int, method: str, *, percentile: float = 99.99) -> Tensor:
    """Return one range for each row of `values` [rows, values], for a grid whose highest level is `high`.

    A range is the magnitude that this level stands for. Any `method` but `minmax` and `percentile` is taken as `mse`.
    """
    magnitude = values.detach().abs().float()
    peak = magnitude.amax(1)
    if method == "minmax":
        return peak
    if method == "percentile":
        rank = max(1, round(magnitude.shape[1] * percentile / 100))
        at_percentile = magnitude.kthvalue(rank, dim=1).values
        return torch.where(at_percentile > 0, at_percentile, peak)  # a row of mostly zeros keeps its peak
    candidates = peak * _clipping_shares(peak.device)[:, None]  # [candidates, rows]

    def errors(rows: Tensor, ranges: Tensor) -> Tensor:
        """Return the squared error of rounding these `rows` with each of their `ranges`, as [candidates, rows]."""
        scales = (ranges / high).clamp_min(MIN_SCALE)[..., None]
        return torch.stack([squared_rounding_errors(rows, scale, low=None, high=high).sum(1) for scale in scales])

    rows_at_once = max(_VALUES_AT_ONCE // magnitude.shape[1], 2)
    chunk_errors = map(errors, magnitude.split(rows_at_once), candidates.split(rows_at_once, 1))
    # For each row, take the candidate with the least error.
    return candidates.gather(0, torch.cat(list(chunk_errors), 1).argmin(0, keepdim=True))[0]


def _best_interval(ends: Tensor, clipping: Tensor, count: int | Tensor, top: int) -> Interval:
    """Return the pair of ends with the least squared error, from clipping and from rounding `count` values.

    `ends` is [2, candidates]: the candidates' distances from zero, below zero in the first row and above in the second.
    `clipping` has the same shape, and holds the error of clipping at each candidate. The grid runs from 0 to `top`.
    """
    below, above = ends
    # The errors form a table, with a row for each lower end and a column for each upper end. Rounding a value adds
    # scale^2 / 12 on average.
    rounding = count * ((below[:, None] + above) / top).square() / 12
    # `argmin` gives an index into the flattened table.
    row, column = divmod(int((clipping[0, :, None] + clipping[1] + rounding).argmin()), len(above))
    return -float(below[row]), float(above[column])


def choose_interval(values: Tensor, top: int, method: str, percentile: float) -> Interval:
    """Return both ends of the range of one tensor, for a grid from 0 to `top` with a zero point.

    The `method` is `percentile` or `mse`. The squared error is that of clipping at each end, and scale^2 / 12 for each
    other value that is not zero.
    """
    # These are the magnitudes of the negative values and of the positive ones. An added zero keeps each from being
    # empty.
    sides = [F.pad(side[side > 0], (0, 1)) for side in (-values, values)]
    if method == "percentile":
        beyond = round(values.numel() * (1 - percentile / 100) / 2)  # how many values each end may clip

        def end_of(side: Tensor) -> float:
            rank = max(len(side) - beyond, 2)  # rank 1 is the added zero, which is taken only if there is nothing else
            return float(side.kthvalue(min(rank, len(side))).values)

        return -end_of(sides[0]), end_of(sides[1])
    ends = torch.stack([side.max() * _clipping_shares(side.device) for side in sides])
    clipping = [
        torch.stack([(side - end).clamp_(min=0).square_().sum() for end in candidates])
        for side, candidates in zip(sides, ends, strict=True)
    ]
    return _best_interval(ends, torch.stack(clipping), count=sum(map(len, sides)), top=top)


def relative_interval(values: Tensor, energies: Tensor, top: int) -> Interval:
    """Choose a range as `choose_interval` does, but measure each value's error relative to its batch item.

    The squared error is divided by the value's entry in `energies`, which is the mean square of the item that it is
    from. Otherwise a few items with huge values set a scale so coarse that the ordinary ones round to zero.
    """
    is_nonzero = values != 0  # zero lies on every grid, and so has no error
    values = values[is_nonzero]
    energies = energies[is_nonzero]
    weights = (energies.median() / energies.clamp_min(1e-30)).clamp_max(_MOST_WEIGHT)
    peaks = torch.stack([-values.min(), values.max()]).clamp_min(0)
    ends = peaks[:, None] * torch.logspace(0, -_DECADES, _ENDS, device=values.device)
    return _best_interval(ends, _CLIPPING_WEIGHT * _clipping_errors(values, weights, ends), weights.sum(), top)


def _clipping_errors(values: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Return the weighted sum of (|value| - end)^2 over the values beyond each end, from one histogram.

    `ends` is [2, _ENDS], below and above zero. They fall by a constant ratio, so a logarithm gives a value's bin.
    """
    is_positive = values > 0
    sizes = values.abs()
    # `where` picks the peak on each value's own side of zero. A power of ten is `(_ENDS - 1) / _DECADES` steps.
    steps_below_peak = (torch.where(is_positive, ends[1, 0], ends[0, 0]) / sizes).log10_().mul_((_ENDS - 1) / _DECADES)
    # End k lies k steps below the peak. So the first end to clip a value is the next whole step, or `_ENDS` for none.
    first_clipping_end = steps_below_peak.add_(1).clamp_(0, _ENDS).long()
    # That gives each side of zero `_ENDS + 1` bins. Those of the positive side come second.
    bins = torch.where(is_positive, first_clipping_end + (_ENDS + 1), first_clipping_end).cpu()
    sizes = sizes.cpu().double()
    weights = weights.cpu().double()
    cpu_ends = ends.cpu().double()

    def sum_beyond(terms: Tensor) -> Tensor:
        """Sum the `terms` of the values beyond each end. The ends fall, so those are in the bins up to its own."""
        by_bin = bins.bincount(weights=terms, minlength=2 * (_ENDS + 1)).reshape(2, -1)  # a row for each side
        return by_bin[:, :-1].cumsum(1)  # the last bin is left out, since no end clips its values

    total = sum_beyond(weights * sizes)
    squares = sum_beyond(weights * sizes * sizes)
    # This is the sum of weight x (size - end)^2, multiplied out.
    return (squares - 2 * cpu_ends * total + cpu_ends.square() * sum_beyond(weights)).to(ends)


def row_intervals(rows: Tensor, top: int, method: str) -> tuple[Tensor, Tensor]:
    """Return both ends of the range of each row of a weight, for a grid from 0 to `top`.

    Zero always lies between the ends. The method `mse` shrinks both ends by the same factor.
    """
    rows = rows.detach().float()
    low = rows.amin(1).clamp_max(0)
    high = rows.amax(1).clamp_min(0)
    if method != "mse":
        return low, high
    shares = torch.linspace(1, 0.4, 25, device=rows.device)  # the factors that are tried
    full_scale = ((high - low) / top).clamp_min(MIN_SCALE)[:, None]
    zero = (-low[:, None] / full_scale).round()  # the zero point, which stays the same when both ends shrink alike
    errors = [
        squared_rounding_errors(rows, scale, -zero, top - zero).sum(1) for scale in full_scale * shares[:, None, None]
    ]
    best = shares[torch.stack(errors).argmin(0)]
    return low * best, high * best
