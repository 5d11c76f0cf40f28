"""Calibrating a quantized model: setting its quantizers' ranges, zero points and factors from data.

A range is the magnitude that a quantizer's highest level stands for, so its scale is the range divided by that level.
Some tensors also get "factors", one for each channel, by which they are divided to even out their channels' ranges.
A quantizer's grid is the set of values that it rounds to. Until it is "started" with a range, it passes values through.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from paring.algorithms.ranges import RANGE_METHODS, choose_interval, choose_range, relative_interval, row_intervals
from paring.calibration.equalisation import ChannelStatistics, equalise
from paring.calibration.smoothing import smooth, smoothed_layers
from paring.calibration.sums import keep_lossy_adds_in_float
from paring.errors import ParingError, require_choice
from paring.formats.integers import levels
from paring.formats.numbers import FP8_MAX
from paring.graph.calls import call, evaluating
from paring.graph.inputs import Inputs, first_two_samples
from paring.graph.layouts import over_batch
from paring.graph.loaders import model_inputs, stored_inputs
from paring.graph.patching import Patch
from paring.layers.adoption import make_compressible, uncompiled
from paring.layers.grids import in_float, quantizers_of, traces_faithfully
from paring.layers.quantizers.groups import BlockQuantizer
from paring.layers.quantizers.tensors import ActivationQuantizer, Quantizer
from paring.layers.recipe import format_of, note_skipped
from paring.layers.rewired import RewiredForward
from paring.layers.watching import hooked
from paring.system.progress import counted

Observer = Callable[[Tensor, int, str], Tensor]
"""A user's function that returns the range of each row of values.

Its arguments are the values as [rows, samples], the grid's highest level, and "activation" or "weight".
"""
RangeMethod = str | Observer
"""One of `RANGE_METHODS`, or a function of the user's."""
_MOST_PER_BATCH = 1 << 16  # the most values that are sampled from one tensor in one batch
_MOST_SAMPLES = 1 << 21  # once more values than this are kept for one tensor, half of them are dropped


class _ActivationRecorder:
    """A forward hook that keeps the extremes of a tensor in each batch, and a bounded sample of its values.

    The sample has three columns: the value, its energy, and its channel. For the method `relative`, the energy is the
    mean square of the tensor over the batch item that the value is from. For other methods it is 1.

    With `by_channel`, each channel has its own extremes, until `divide` is called. Before any value is kept, the
    quantizer's `clamped` limits it to the interval that matters to the activation function that reads it.
    """

    rows_held = 0  # the number of rows in `samples`
    stride = 1
    """Keep 1 in `stride` values of each new sample, as was done for the earlier ones."""

    def __init__(self, method: RangeMethod, *, by_channel: bool = False) -> None:
        self.method = method
        self.by_channel = by_channel
        self.extremes: list[Tensor] = []
        self.samples: list[Tensor] = []
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, quantizer: ActivationQuantizer, args: object, x: object) -> None:
        if not isinstance(x, Tensor) or not x.numel():  # a plain number may be added to a tensor
            return
        self.extremes.append(quantizer.clamped(self._extremes_of(x).float()))
        if self.method != "minmax" or self.by_channel:  # plain `minmax` needs only the extremes
            self._add_sample(quantizer, torch.atleast_2d(x))

    def _add_sample(self, quantizer: ActivationQuantizer, x: Tensor) -> None:
        """Keep some of the values of `x`. If too many values are kept by then, drop half of them."""
        count = x.numel()
        picks = (
            torch.arange(count)
            if count <= _MOST_PER_BATCH
            else torch.randint(count, (_MOST_PER_BATCH,), generator=self.generator)
        )
        index = torch.unravel_index(picks.to(x.device), x.shape)
        batch_items, channels = index[:2]
        values = quantizer.clamped(x[index]).float()
        energies = torch.ones_like(values)
        if self.method == "relative":
            norms = torch.linalg.vector_norm(x, dim=tuple(range(1, x.dim())), dtype=torch.float32)
            energies = (norms.square() / x[0].numel())[batch_items]
        self.samples.append(self._thinned(torch.stack([values, energies, channels.float()], 1), self.stride))
        self.rows_held += len(self.samples[-1])
        if self.rows_held > _MOST_SAMPLES:
            self.samples = [self._thinned(torch.cat(self.samples), stride=2)]
            self.rows_held = len(self.samples[0])
            self.stride *= 2

    def _extremes_of(self, x: Tensor) -> Tensor:
        """Return the least and the greatest value: [2], or [2, channels] with `by_channel`."""
        if not self.by_channel:
            return torch.stack([x.amin(), x.amax()])
        # Reduce over the batch first, and then over each channel's positions.
        least = over_batch(torch.amin, x).reshape(x.shape[1], -1).amin(1)
        most = over_batch(torch.amax, x).reshape(x.shape[1], -1).amax(1)
        return torch.stack([least, most])

    def _thinned(self, values: Tensor, stride: int) -> Tensor:
        """Return one row in `stride`, at random."""
        if stride == 1:
            return values
        return values[torch.randperm(len(values), generator=self.generator)[::stride].to(values.device)]

    @property
    def peak(self) -> float:
        """The largest magnitude that was seen, or NaN if nothing was."""
        return float(torch.stack(self.extremes).abs().amax()) if self.extremes else math.nan

    def channel_statistics(self) -> ChannelStatistics:
        """Return each channel's largest magnitudes below and above zero, and its mean square."""
        extremes = torch.stack(self.extremes)  # [batches, 2, channels]
        peaks = torch.stack([-extremes[:, 0].amin(0), extremes[:, 1].amax(0)]).clamp_min(0)
        values, _, channels = torch.cat(self.samples).cpu().unbind(1)
        counts = channels.long().bincount(minlength=peaks.shape[1])
        squares = channels.long().bincount(weights=values.square(), minlength=peaks.shape[1])  # a sum for each channel
        return ChannelStatistics(peaks, (squares / counts.clamp_min(1)).to(peaks))

    def divide(self, factors: Tensor) -> None:
        """Change the record as if each channel had been divided by its factor, and merge the channels' extremes."""
        self.extremes = [torch.stack((extremes / factors).aminmax()) for extremes in self.extremes]
        for rows in self.samples:
            rows[:, 0] /= factors[rows[:, 2].long()]  # column 0 has the values, and column 2 their channels

    def _ranges_with_zero_point(self, quantizer: ActivationQuantizer, method: str, percentile: float) -> Tensor:
        """Choose both ends of the grid, set the quantizer's zero point from them, and return the ranges.

        `minmax` looks only at the extremes, and gives a range for each batch. The other methods give one range for all.
        """
        intervals = torch.stack(self.extremes)
        if method != "minmax":
            values, energies, _ = torch.cat(self.samples).unbind(1)
            top = 2**quantizer.bits - 1
            if method == "relative":
                ends = relative_interval(values, energies, top)
            else:  # the least and the greatest value are added, since the sample may have missed them
                ends = choose_interval(torch.cat([values, torch.stack(intervals.aminmax())]), top, method, percentile)
            intervals = values.new_tensor([ends])
        quantizer.signed = True  # `range_for` uses the zero point only for a signed tensor
        quantizer.place_zero(float(intervals.min()), max(float(intervals.max()), 0))
        return torch.stack([quantizer.range_for(interval) for interval in intervals])

    def _range_from_sample(self, quantizer: ActivationQuantizer, signed: bool, percentile: float) -> Tensor:
        """Return the one range that the method chooses for all batches, for a grid without a zero point."""
        values, energies, _ = torch.cat(self.samples).unbind(1)
        # This is the grid's highest level.
        high = FP8_MAX if quantizer.format == "fp8" else levels(quantizer.bits, signed=signed)[1]
        if self.method == "relative":
            _, upper_end = relative_interval(values.abs(), energies, high)
            return values.new_tensor([upper_end])
        row = torch.cat([values, values.new_tensor([self.peak])])[None]  # the sample may have missed the peak
        if callable(self.method):
            return self.method(row, high, "activation")
        return choose_range(row, high, self.method, percentile=percentile)

    def start(self, quantizer: ActivationQuantizer, percentile: float, averaged: bool) -> None:
        """Choose the quantizer's sign, its zero point and its range, and switch it on.

        Where each batch gives a range, the quantizer gets the largest, or with `averaged` each of them in turn.
        """
        extremes = torch.stack(self.extremes)
        least, most = extremes.aminmax()
        never_negative = least >= 0 and most > 0
        # A `sign` of None leaves it to the data whether the grid has negative levels.
        signed = quantizer.sign == "signed" or (quantizer.sign is None and not never_negative)
        # `relative` works from the sampled values alone. If those are all zero, each batch's peak is used instead.
        has_only_zeros = self.method == "relative" and not torch.cat(self.samples)[:, 0].any()
        if quantizer.asymmetric and least < 0 and not callable(self.method) and not has_only_zeros:
            ranges = self._ranges_with_zero_point(quantizer, self.method, percentile)
        elif self.method == "minmax" or has_only_zeros:
            ranges = extremes.abs().amax(1)
        else:
            ranges = self._range_from_sample(quantizer, signed, percentile)
        # A quantizer that also does the work of a ReLU6 has a ceiling of 6, which its range must not exceed.
        if quantizer.has_factors and quantizer.ceiling is not None:
            ranges = ranges.clamp_max(quantizer.ceiling)
        quantizer.start(ranges if averaged else ranges.amax(0).expand_as(ranges), signed=signed)


def _start_weights(quantizer: Quantizer, rows: Tensor, method: RangeMethod) -> None:
    """Choose the range of each row of weights, and switch the quantizer on."""
    high = quantizer.bounds[1]  # the grid's highest level
    builtin = "mse" if method in ("mse", "relative") else "minmax"  # weights have only these two built-in methods
    ranges = method(rows.detach().float().clone(), high, "weight") if callable(method) else None
    if isinstance(quantizer, BlockQuantizer) and not quantizer.symmetric:  # it has zero points, and needs both ends
        least, most = row_intervals(rows, high, builtin)
        if ranges is not None:  # the user's ranges limit both ends
            least = least.clamp(min=-ranges)
            most = most.clamp(max=ranges)
        quantizer.start_between(least, most)
        return
    if ranges is None:
        ranges = choose_range(rows, high, builtin)
        if quantizer.format == "fp8":
            # Every row gets the largest range. FP8 is as precise far below its range as near it,
            # and its dense kernel is fastest with one scale.
            ranges = ranges.amax().expand_as(ranges)
    quantizer.start(ranges[None] if quantizer.channels else ranges)  # the first axis must count calibration batches


def _start_layers(model: nn.Module, method: RangeMethod) -> None:
    """Set the ranges of every layer's weight.

    A layer whose input quantizer saw no data is refused, unless the layer is exposed, so that its parent uses its
    weight without calling it.
    """
    for name, layer in make_compressible(model).items():
        quantizer = layer.weight_quantizer
        if quantizer is None:
            continue
        if layer.input_quantizer is not None and not layer.input_quantizer.calibrated:
            if not layer.exposed:
                raise ParingError(f"{name} did not run on the calibration data; exclude it from quantization")
            note_skipped(model, name, "quant", "its input stays float: the parent uses the weight directly")
            # The layer was not called, so its input quantizer gets a stand-in range of 1.
            layer.input_quantizer.start(torch.ones(1, device=layer.raw_weight.device))
        with torch.no_grad():
            # Scales for each channel refer to the weight before a norm is folded in. A single scale refers to it after.
            weight = layer.masked_weight() if quantizer.channels else layer.deployed().weight
            rows = quantizer.rows(layer.smoothed(weight))  # times any factors, with a row for each scale
        _start_weights(quantizer, rows, method)


def _run_batches(model: nn.Module, batches: Iterable[Inputs]) -> Inputs:
    """Run the model over the batches, and return the first of them."""
    if isinstance(batches, Sequence):  # progress can be shown only if their number is known
        batches = counted(batches, "Calibrating")
    first = None
    for inputs in batches:
        if first is None:
            first = inputs
        call(model, inputs)
    if first is None:
        raise ParingError("calibration needs at least one batch")
    return first


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    method: RangeMethod = "minmax",
    percentile: float = 99.99,
    averaged: bool = False,
) -> None:
    """Set every quantizer's range from the float model's run over `batches`, and switch it on.

    By default the order of the batches does not matter. With `averaged`, a quantizer that keeps a moving average is
    updated with each batch in turn, as it will be in training.
    """
    set_ranges(model, batches, method, percentile, averaged=averaged, watch=nullcontext())


def set_ranges(
    model: nn.Module,
    batches: Iterable[Any],
    method: RangeMethod,
    percentile: float,
    *,
    averaged: bool,
    watch: Patch,
) -> None:
    """Do the work of `calibrate`. The context `watch` is entered for the one pass that runs every batch in float."""
    if not callable(method):
        require_choice("calibration", method, RANGE_METHODS)
    model = uncompiled(model)  # without the wrapper of `torch.compile`
    if not quantizers_of(model):
        raise ParingError("there is nothing to calibrate; call quantize first")
    if not callable(method) and format_of(model) == "fp8":  # FP8 gets no finer if the range is clipped
        method = "minmax"
    records = {
        quantizer: _ActivationRecorder(method, by_channel=hasattr(quantizer, "factors"))
        for quantizer in model.modules()
        if isinstance(quantizer, ActivationQuantizer)
    }
    with in_float(model):  # every quantizer is bypassed
        batches = model_inputs(model, batches)  # without their labels
        if smoothed_layers(model):  # SmoothQuant needs passes of its own, so the batches are stored
            with evaluating(model):
                batches = stored_inputs(model, batches)
                smooth(model, batches)
        with evaluating(model), watch, hooked(records):
            example = _run_batches(model, batches)
        # A `RewiredForward` runs the model's traced graph, with the quantizers in it, in place of its own forward.
        # `quantize` makes the same check of that graph, but only if it is given an example.
        if isinstance(vars(model).get("forward"), RewiredForward) and not traces_faithfully(
            model, first_two_samples(example)
        ):
            raise ParingError(
                "the model's traced graph gives another output than its forward, as with `+=` on a tensor that has a "
                "second name; call quantize with example_input=, or with placement='inputs'"
            )

        peaks = {quantizer: record.peak for quantizer, record in records.items()}  # before any factors divide them
        statistics = {
            quantizer: record.channel_statistics()
            for quantizer, record in records.items()
            if record.by_channel and record.extremes  # a quantizer that did not run has no extremes
        }
        equalise(model, statistics)  # sets these quantizers' `factors`
        for quantizer in statistics:
            records[quantizer].divide(quantizer.factors)
        for quantizer, record in records.items():
            if math.isfinite(record.peak):
                record.start(quantizer, percentile, averaged)
        keep_lossy_adds_in_float(model, peaks, example)  # makes their quantizers `floating`, so that they do not round
        # Values that are not finite do no harm in a tensor that the call above has left in float, so this comes after.
        for quantizer, record in records.items():
            if record.extremes and not math.isfinite(record.peak) and not quantizer.floating:
                raise ParingError("the model gives NaN or infinite activations on the calibration data")
        _start_layers(model, method)
