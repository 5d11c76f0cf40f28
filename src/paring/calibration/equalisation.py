"""Choosing the factors with which each group of a conv network's tensors is evened out before it is rounded.

A tensor's channels share one grid, so a channel that peaks at 1 gets few levels beside one that peaks at 16. Dividing
the first by the factor 1/4 gives it four times as many. The layers that read the tensor undo that by multiplying their
weights by the factors. A group is the tensors that share one set of factors, and those layers are its readers. A
candidate is one choice of factors. The model's "placement" is its record of its quantizers and its groups.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from paring.calibration.smoothing import weight_noise
from paring.graph.weights import groups_of
from paring.layers.compressed import CompressedLayer, layer_at
from paring.layers.placement import placement_of
from paring.layers.quantizers.gates import FACTOR_LEVELS
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.layers.recipe import FactorGroup

_FLOOR = 1 / 64  # a nearly silent channel is treated as if it had this share of the largest peak
_POWERS = (0.25, 0.5, 0.75, 0.9)  # with a power of 1, every channel would peak right where the grid clips new samples
_NEGATIVE_MULTIPLIERS = (1, 2, 4)  # how many times a channel's negative peak counts
_LEAST_GAIN = 1.2  # factors that divide the noise by less than this would only fit the sample
_GAIN_OF_ONE_BIT = 4.0  # one more bit divides the noise by this


@dataclass
class ChannelStatistics:
    """What calibration saw of each channel of one tensor."""

    peaks: Tensor
    """[2, channels]: the largest magnitudes below and above zero."""
    squares: Tensor
    """The mean squares."""


Statistics = dict[ActivationQuantizer, ChannelStatistics]
"""What calibration saw of the tensor that each quantizer rounds."""


def _candidates(group_statistics: Statistics) -> Tensor:
    """Return a row of factors for each candidate. The first row is all ones, and no factor is larger than one.

    The other rows are powers of each channel's peak. That peak is the largest in any of the group's tensors, or the one
    in the first tensor, or the geometric mean of those in the first and the last.

    A tensor has one zero point. So where channels reach less far below zero than above it, as before a SiLU, counting
    their negative peaks several times leaves more levels above zero.
    """
    # This is [tensors, 2, channels], with each tensor's peaks as shares of its largest.
    peaks = torch.stack([tensor.peaks / tensor.peaks.max().clamp_min(1e-20) for tensor in group_statistics.values()])
    rows = [torch.ones_like(peaks[0, 0])]
    profiles = [peaks.amax(0)]
    if len(peaks) > 1:
        profiles += [peaks[0], (peaks[0] * peaks[-1]).sqrt()]
    for below, above in profiles:
        multipliers = _NEGATIVE_MULTIPLIERS if below.any() else (1,)
        for multiplier in multipliers:
            sizes = torch.maximum(above, multiplier * below)
            sizes = (sizes / sizes.max().clamp_min(1e-20)).clamp_min(_FLOOR)
            rows += [sizes**power for power in _POWERS]
    return (torch.stack(rows) * FACTOR_LEVELS).ceil() / FACTOR_LEVELS  # a factor is a whole number of 255ths


def _rounding_noise(quantizer: ActivationQuantizer, peaks: Tensor, candidates: Tensor) -> Tensor:
    """Return the variance that rounding adds to each channel, [candidates, channels]. It is step^2 / 12."""
    # For each candidate, how far the divided tensor reaches below and above zero.
    below, above = (peaks / candidates[:, None]).amax(2).unbind(1)
    # A grid without a zero point reaches equally far on both sides, unless nothing is negative.
    width = below + above if quantizer.asymmetric or not below.any() else 2 * torch.maximum(below, above)
    steps: Tensor = width[:, None] / (2**quantizer.bits - 1) * candidates
    return steps.square() / 12


def _noise_in_channels(noise: Tensor, squares: Tensor) -> Tensor:
    """Return the mean over the channels of noise / signal, for a reader that does not mix the channels."""
    # A tenth of the median is added to the signal, so that a nearly silent channel cannot dominate the mean.
    return (noise / (squares + 0.1 * squares.median() + 1e-20)).mean(1)


@torch.no_grad()
def _noise_in_output(layer: CompressedLayer, noise: Tensor, squares: Tensor, candidates: Tensor) -> Tensor:
    """Return each candidate's noise in the layer's output, as a share of the signal.

    The noise comes both from the input, as `noise` [candidates, channels] gives it, and from rounding the layer's
    weight. `squares` has the mean square of each input channel.
    """
    weight = layer.deployed().weight.float()  # with any batch norm folded in
    if weight.shape[1] == 1:  # a depthwise conv's scales take the factors, and its integers stay as they are
        return _noise_in_channels(noise, squares)
    conv_groups = groups_of(layer)
    # This is [conv groups, outputs of one, inputs of one, kernel positions].
    by_conv_group = weight.reshape(conv_groups, -1, weight.shape[1], weight[0, 0].numel())
    energy = by_conv_group.square().sum((1, 3)).flatten()  # the sum of the squared weights that read each input channel
    if layer.weight_quantizer is None:  # the weight stays float, so all the noise comes from the input
        return noise @ energy / (squares @ energy + 1e-20)
    highest_level = layer.weight_quantizer.bounds[1]
    parts = zip(by_conv_group, squares.chunk(conv_groups), candidates.chunk(conv_groups, 1), strict=True)
    # `weight_noise` takes one weight for each output and input. So it gets the largest of each kernel, which sets the
    # step, and its result is multiplied by the number of kernel positions.
    from_weights = sum(
        weight_noise(part.abs().amax(2), part_squares, part_factors, highest_level) * part.shape[2]
        for part, part_squares, part_factors in parts
    )
    return (noise @ energy + from_weights) / (squares @ energy + 1e-20)


def _best_factors(model: nn.Module, group: FactorGroup, all_statistics: Statistics) -> tuple[Tensor, float]:
    """Return the candidate that adds the least noise to the group's readers, and its gain.

    The gain is the noise without factors, divided by the noise with them. A group gets factors of one if its tensors
    were not all seen and finite, or if it is "declined", which means that its factors are not worth their time.
    """
    quantizers = _quantizers_in(model, group)
    is_known = all(q in all_statistics and all_statistics[q].peaks.isfinite().all() for q in quantizers)
    if group.get("declined") or not is_known:
        return torch.ones(group["channels"]), 1.0
    group_statistics = {quantizer: all_statistics[quantizer] for quantizer in quantizers}
    candidates = _candidates(group_statistics)
    noises = {
        quantizer: _rounding_noise(quantizer, statistics.peaks, candidates)
        for quantizer, statistics in group_statistics.items()
    }
    readers = [layer_at(model, name) for name in group["readers"]]
    input_quantizers = {layer.input_quantizer for layer in readers}
    # Every reader gets the noise of the quantizers that are no reader's input.
    upstream_noises = [noise for quantizer, noise in noises.items() if quantizer not in input_quantizers]
    upstream = sum(upstream_noises, start=torch.zeros_like(candidates))
    last = list(group_statistics.values())[-1]
    # There is a total for each candidate. If no layer reads the group, the noise in its last tensor counts instead.
    totals = candidates.new_zeros(len(candidates)) if readers else _noise_in_channels(upstream, last.squares)
    for layer in readers:
        source: Any = layer.input_quantizer  # it need not be one of the group's quantizers
        noise = upstream + noises.get(source, 0)
        totals = totals + _noise_in_output(layer, noise, group_statistics.get(source, last).squares, candidates)
    best = int(totals.nan_to_num(nan=torch.inf).argmin())
    return candidates[best], float(totals[0] / totals[best])  # candidate 0 is all ones


def _quantizers_in(model: nn.Module, group: FactorGroup) -> list[ActivationQuantizer]:
    return [cast(ActivationQuantizer, model.get_submodule(path)) for path in group["quantizers"]]


def costs_time(model: nn.Module, group: FactorGroup) -> bool:
    """Return whether the group's factors need a multiplication of their own in the exported file."""
    quantizers = _quantizers_in(model, group)
    # "dividing" and "restoring" list the quantizers that must themselves divide by the factors, or multiply by them
    # again. A quantizer's `function` is an activation, such as a SiLU, that it computes.
    multiplies = group["dividing"] or group["restoring"] or any(quantizer.function for quantizer in quantizers)
    return bool(multiplies) and quantizers[0].has_factors


def equalise(model: nn.Module, statistics: Statistics) -> None:
    """Set the factors of every group, from what calibration saw of the float model. The quantizers must be off.

    If no group would gain a whole bit, all factors stay one. Such a network's channels are even enough, and on rare
    samples factors would cost it more than they gain.
    """
    groups = placement_of(model).get("factor_groups", ())
    best = [_best_factors(model, group, statistics) for group in groups]
    # A declined group's gain is given as 1, but it still shows that the network is uneven: only a group that once had
    # factors can be declined.
    is_uneven = any(group.get("declined") for group in groups) or any(gain >= _GAIN_OF_ONE_BIT for _, gain in best)
    for group, (factors, gain) in zip(groups, best, strict=True):
        if not (is_uneven and gain > _LEAST_GAIN):
            factors = torch.ones_like(factors)
            gain = 1.0
        for quantizer in _quantizers_in(model, group):
            quantizer.set_factors(factors)
            quantizer.factor_gain = gain
        for name in group["readers"]:  # a layer multiplies its weight by its buffer "smoothing"
            model.get_submodule(name).get_buffer("smoothing").copy_(factors)
