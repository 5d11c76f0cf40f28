"""Choosing the clipping range of a tensor from a sample of its values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.formats.integers import MIN_SCALE

RANGE_METHODS = ("minmax", "percentile", "mse", "relative")
Interval = tuple[float, float]
"""The two ends of a range, below and above zero."""
_CLIPPING = 4  # times as harmful as rounding, whose errors have both signs and partly cancel
_MOST_WEIGHT = 10  # times the usual one, so that a nearly blank sample does not decide the range
_ENDS = 60  # candidates for each end of a relative range
_DECADES = 2  # over which those candidates fall from the peak
_CACHED = 1 << 16  # values that stay in the processor's cache while every candidate is tried


def _clipping_shares(device: torch.device) -> Tensor:
    """Return the shares of the peak that `mse` tries as a range, from all of it down to about a twentieth."""
    return torch.logspace(0, -1.3, 40, device=device)


def choose_range(values: Tensor, high: int, method: str, *, percentile: float = 99.99) -> Tensor:
    """Return one range for each row of `values` [rows, samples], for a grid whose highest level is `high`."""
    magnitude = values.detach().abs().float()
    peak = magnitude.amax(1)
    if method == "minmax":
        return peak
    if method == "percentile":
        rank = max(1, round(magnitude.shape[1] * percentile / 100))
        cut = magnitude.kthvalue(rank, dim=1).values
        return torch.where(cut > 0, cut, peak)
    candidates = peak * _clipping_shares(peak.device)[:, None]

    def errors(part: Tensor, ranges: Tensor) -> Tensor:
        scales = (ranges / high).clamp_min(MIN_SCALE)[..., None]
        return torch.stack([(part / s).round_().clamp_(max=high).mul_(s).sub_(part).square_().sum(1) for s in scales])

    rows = max(_CACHED // magnitude.shape[1], 2)
    found = torch.cat([*map(errors, magnitude.split(rows), candidates.split(rows, 1))], 1)
    return candidates.gather(0, found.argmin(0, keepdim=True))[0]


def _best_interval(ends: Tensor, clipping: Tensor, count: int | Tensor, top: int) -> Interval:
    """Return the pair of ends with the least squared error, from clipping and from rounding `count` values.

    `ends` holds the candidates' sizes below and above zero, and `clipping` the error of clipping at each.
    """
    below, above = ends
    rounding = count * ((below[:, None] + above) / top).square() / 12
    low, high = divmod(int((clipping[0][:, None] + clipping[1] + rounding).argmin()), len(above))
    return -float(below[low]), float(above[high])


def choose_interval(values: Tensor, top: int, method: str, percentile: float) -> Interval:
    """Return both ends of the range of one tensor, for a grid from 0 to `top` with a zero point.

    The squared error is that of clipping at each end, and scale^2 / 12 for each other value that is not zero.
    """
    sides = [F.pad(side[side > 0].float(), (0, 1)) for side in (-values, values)]
    if method == "minmax":
        return -float(sides[0].max()), float(sides[1].max())
    if method == "percentile":
        beyond = round(values.numel() * (1 - percentile / 100) / 2)
        below, above = (float(side.kthvalue(min(max(len(side) - beyond, 2), len(side))).values) for side in sides)
        return -below, above
    ends = torch.stack([side.max() * _clipping_shares(side.device) for side in sides])
    clipping = [
        torch.stack([(side - end).clamp_(min=0).square_().sum() for end in candidates])
        for side, candidates in zip(sides, ends, strict=True)
    ]
    return _best_interval(ends, torch.stack(clipping), sum(map(len, sides)), top)


def relative_interval(values: Tensor, energies: Tensor, top: int) -> Interval:
    """Choose as `choose_interval` does, with each value's squared error divided by the mean square of its own sample.

    Otherwise a few samples with huge values set a scale so coarse that the ordinary ones round to zero.
    """
    nonzero = values != 0
    if not nonzero.all():
        values, energies = values[nonzero], energies[nonzero]
    values, energies = values.float(), energies.float()
    weights = (energies.median() / energies.clamp_min(1e-30)).clamp_max(_MOST_WEIGHT)
    peaks = torch.stack([-values.min(), values.max()]).clamp_min(0)
    ends = peaks[:, None] * torch.logspace(0, -_DECADES, _ENDS, device=values.device)
    return _best_interval(ends, _CLIPPING * _clipping_errors(values, weights, ends), weights.sum(), top)


def _clipping_errors(values: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Return the weighted sum of (|value| - end)^2 over the values beyond each end, from one histogram.

    `ends` is [2, _ENDS], below and above zero. They fall by a constant ratio, so a logarithm gives a value's bin.
    """
    positive, sizes = values > 0, values.abs()
    falls = (torch.where(positive, ends[1, 0], ends[0, 0]) / sizes).log10_().mul_((_ENDS - 1) / _DECADES)
    bins = (falls.add_(1).clamp_(0, _ENDS).long() + (_ENDS + 1) * positive).cpu()
    sizes, weights, at = (part.cpu().double() for part in (sizes, weights, ends))
    count, total, squares = (
        bins.bincount(term, 2 * _ENDS + 2).reshape(2, -1)[:, :-1].cumsum(1)
        for term in (weights, weights * sizes, weights * sizes * sizes)
    )
    return (squares - 2 * at * total + at.square() * count).to(ends)


def row_intervals(rows: Tensor, top: int, method: str) -> tuple[Tensor, Tensor]:
    """Return both ends of the range of each row of a weight. Zero lies between them. `mse` shrinks the two alike."""
    rows = rows.detach().float()
    low, high = rows.amin(1).clamp_max(0), rows.amax(1).clamp_min(0)
    if method != "mse":
        return low, high
    shares = torch.linspace(1, 0.4, 25, device=rows.device)
    full_scale = ((high - low) / top).clamp_min(MIN_SCALE)[:, None]
    zero = (-low[:, None] / full_scale).round()
    errors = [
        ((rows / scale).round_().clamp_(-zero, top - zero).mul_(scale) - rows).square_().sum(1)
        for scale in full_scale * shares[:, None, None]
    ]
    best = shares[torch.stack(errors).argmin(0)]
    return low * best, high * best
