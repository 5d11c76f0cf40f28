"""Choosing the factors with which each group of a conv network's tensors is evened out before it is rounded."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from paring.calibration.smoothing import weight_noise
from paring.graph.weights import groups_of
from paring.layers.compressed import CompressedLayer, layer_at
from paring.layers.placement import placement_of
from paring.layers.quantizers.gates import FACTOR_LEVELS
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.layers.recipe import FactorGroup

_FLOOR = 1 / 64  # of the largest peak, for a channel that calibration found all but silent
_POWERS = (0.25, 0.5, 0.75, 0.9)  # at 1, every channel's peak would lie where new samples are clipped
_NEGATIVE_WEIGHTS = (1, 2, 4)  # how many times a channel's negative peak counts
_LEAST_GAIN = 1.2  # in noise, below which factors would only fit the sample
_ONE_BIT = 4.0  # in noise


@dataclass
class ChannelStatistics:
    """What calibration saw of each channel of one tensor."""

    peaks: Tensor
    """[2, channels]: the largest magnitudes below and above zero."""
    squares: Tensor
    """The mean squares."""


Statistics = dict[ActivationQuantizer, ChannelStatistics]
"""What calibration saw of the tensor that each quantizer rounds."""


def _candidates(seen: Statistics) -> Tensor:
    """Return a row of factors for each candidate. The first is all ones, and no factor is larger than one.

    The others are powers of each channel's peak: in all the tensors, in the first, or between the first and the last.
    A tensor has one zero point, so where channels reach less far below zero than above it, as before a SiLU, counting
    their negative peaks several times leaves more levels above zero.
    """
    peaks = torch.stack([own.peaks / own.peaks.max().clamp_min(1e-20) for own in seen.values()])
    rows = [torch.ones_like(peaks[0, 0])]
    profiles = [peaks.amax(0)]
    if len(peaks) > 1:
        profiles += [peaks[0], (peaks[0] * peaks[-1]).sqrt()]
    for below, above in profiles:
        negative_weights = _NEGATIVE_WEIGHTS if below.any() else (1,)
        for weight in negative_weights:
            sizes = torch.maximum(above, weight * below)
            sizes = (sizes / sizes.max().clamp_min(1e-20)).clamp_min(_FLOOR)
            rows += [sizes**power for power in _POWERS]
    return (torch.stack(rows) * FACTOR_LEVELS).ceil() / FACTOR_LEVELS


def _rounding_noise(quantizer: ActivationQuantizer, peaks: Tensor, candidates: Tensor) -> Tensor:
    """Return the variance that rounding adds to each channel, [candidates, channels]. It is step^2 / 12."""
    below, above = (peaks / candidates[:, None]).amax(2).unbind(1)
    width = below + above if quantizer.asymmetric or not below.any() else 2 * torch.maximum(below, above)
    steps: Tensor = width[:, None] / (2**quantizer.bits - 1) * candidates
    return steps.square() / 12


def _noise_in_channels(noise: Tensor, squares: Tensor) -> Tensor:
    """Return the mean of each channel's noise over its own signal, for a reader that keeps the channels apart."""
    return (noise / (squares + 0.1 * squares.median() + 1e-20)).mean(1)


@torch.no_grad()
def _noise_in_output(layer: CompressedLayer, noise: Tensor, squares: Tensor, candidates: Tensor) -> Tensor:
    """Return each candidate's noise in the layer's output, as a share of the signal. Its own weights' noise counts."""
    assert layer.weight_quantizer is not None
    weight = layer.deployed().weight.float()
    if weight.shape[1] == 1:  # a depthwise conv's scales take the factors, and its integers stay as they are
        return _noise_in_channels(noise, squares)
    groups = groups_of(layer)
    by_group = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].numel())
    energy = by_group.square().sum((1, 3)).flatten()
    levels = layer.weight_quantizer.bounds[1]
    parts = zip(by_group, squares.chunk(groups), candidates.chunk(groups, 1), strict=True)
    of_weights = sum(
        weight_noise(part.abs().amax(2), own_squares, own_factors, levels) * part.shape[2]
        for part, own_squares, own_factors in parts
    )
    return (noise @ energy + of_weights) / (squares @ energy + 1e-20)


def _best_factors(model: nn.Module, group: FactorGroup, seen: Statistics) -> tuple[Tensor, float]:
    """Return the candidate that adds the least noise to the group's readers, and how many times less than none."""
    candidates = _candidates(seen)
    noises = {quantizer: _rounding_noise(quantizer, own.peaks, candidates) for quantizer, own in seen.items()}
    readers = [layer_at(model, name) for name in group["readers"]]
    inputs = {layer.input_quantizer for layer in readers}
    upstream = sum((noise for quantizer, noise in noises.items() if quantizer not in inputs), 0 * candidates)
    last = list(seen.values())[-1]
    added = 0 * candidates[:, 0] if readers else _noise_in_channels(upstream, last.squares)
    for layer in readers:
        source = layer.input_quantizer
        if source in seen:
            added = added + _noise_in_output(layer, upstream + noises[source], seen[source].squares, candidates)
        else:
            added = added + _noise_in_output(layer, upstream, last.squares, candidates)
    best = int(added.nan_to_num(torch.inf).argmin())
    gain = float(added[0] / added[best])
    return (candidates[best], gain) if gain > _LEAST_GAIN else (candidates[0], 1.0)


def _quantizers_in(model: nn.Module, group: FactorGroup) -> list[ActivationQuantizer]:
    return [cast(ActivationQuantizer, model.get_submodule(path)) for path in group["quantizers"]]


def costs_time(model: nn.Module, group: FactorGroup) -> bool:
    """Return whether the group has factors that the file must multiply by."""
    quantizers = _quantizers_in(model, group)
    multiplies = group["dividing"] or group["restoring"] or any(quantizer.function for quantizer in quantizers)
    return bool(multiplies) and quantizers[0].has_factors


def equalise(model: nn.Module, statistics: Statistics) -> None:
    """Set the factors of every group, from what calibration saw of the float model. Every quantizer is bypassed.

    A network in which no group would gain a whole bit gets none. Its channels are even enough, and on rare samples
    factors cost it more than they gain.
    """
    groups = placement_of(model).get("factor_groups", ())
    found = {}
    for index, group in enumerate(groups):
        quantizers = _quantizers_in(model, group)
        seen = {q: statistics[q] for q in quantizers if q in statistics and statistics[q].peaks.isfinite().all()}
        if len(seen) == len(quantizers) and not group.get("declined"):
            found[index] = _best_factors(model, group, seen)
    is_uneven = any(group.get("declined") for group in groups) or any(gain >= _ONE_BIT for _, gain in found.values())
    for index, group in enumerate(groups):
        if is_uneven and index in found:
            factors, gain = found[index]
        else:
            factors, gain = torch.ones(group["channels"]), 1.0
        for quantizer in _quantizers_in(model, group):
            quantizer.set_factors(factors)
            quantizer.factor_gain = gain
        for name in group["readers"]:
            model.get_submodule(name).get_buffer("smoothing").copy_(factors)
