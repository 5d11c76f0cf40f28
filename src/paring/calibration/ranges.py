"""Setting quantizers' ranges from data."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from paring.algorithms.ranges import RANGE_METHODS, choose_interval, choose_range, relative_interval, row_intervals
from paring.calibration.smoothing import smooth
from paring.calibration.sums import leave_lossy_adds
from paring.errors import ParingError, require_choice
from paring.formats.integers import levels
from paring.formats.numbers import FP8_MAX
from paring.graph.calls import call, evaluating
from paring.graph.inputs import Inputs
from paring.graph.loaders import model_inputs, stored_inputs
from paring.layers.adoption import adopt, uncompiled
from paring.layers.grids import in_float, quantizers_of, traces_faithfully
from paring.layers.quantizers.groups import BlockQuantizer
from paring.layers.quantizers.tensors import ActivationQuantizer, Quantizer
from paring.layers.recipe import format_of, note_skipped
from paring.layers.rewired import RewiredForward
from paring.progress import counted

Observer = Callable[[Tensor, int, str], Tensor]
"""(values [rows, samples], the highest level, "activation" or "weight") -> the range of each row"""
_SAMPLE = 1 << 16  # values kept of each tensor in each batch
_MOST_SAMPLES = 1 << 21


class _Record:
    """A forward hook that keeps the extremes of a tensor, and a bounded sample of its values.

    With `relative`, each value is paired with the mean square of the sample that it is from.
    """

    def __init__(self, *, sample: bool, relative: bool = False) -> None:
        self.relative = relative
        self.extremes: list[Tensor] = []
        self.samples: list[Tensor] | None = [] if sample else None
        self.generator = torch.Generator().manual_seed(0)
        self.held, self.stride = 0, 1

    def __call__(self, module: nn.Module, args: object, x: object) -> None:
        if not isinstance(x, Tensor) or not x.numel():  # a plain number may be added to a tensor
            return
        x = x if not isinstance(module, ActivationQuantizer) else module.within(x)
        self.extremes.append(torch.stack([x.amin(), x.amax()]).float())
        if self.samples is None:
            return
        picks = torch.randint(x.numel(), (_SAMPLE,), generator=self.generator).to(x.device)
        values = x[torch.unravel_index(picks, x.shape)] if x.numel() > _SAMPLE else x.flatten()
        if self.relative:
            rows = x.float() if x.dim() > 1 else x.float().reshape(1, -1)
            size, places = rows[0].numel(), picks if x.numel() > _SAMPLE else torch.arange(x.numel(), device=x.device)
            energies = torch.linalg.vector_norm(rows, dim=tuple(range(1, rows.dim()))).square() / size
            values = torch.stack([values.float(), energies[places // size]], 1)
        self.samples.append(self._thinned(values, self.stride))
        self.held += len(self.samples[-1])
        if self.held > _MOST_SAMPLES:
            self.samples[:] = [self._thinned(torch.cat(self.samples), 2)]
            self.held, self.stride = len(self.samples[0]), 2 * self.stride

    def _thinned(self, values: Tensor, stride: int) -> Tensor:
        if stride == 1:
            return values.clone()
        return values[torch.randperm(len(values), generator=self.generator)[::stride].to(values.device)]

    @property
    def peak(self) -> float:
        return float(torch.stack(self.extremes).abs().amax()) if self.extremes else math.nan

    def start(self, quantizer: ActivationQuantizer, method: str | Observer, percentile: float, averaged: bool) -> None:
        extremes = torch.stack(self.extremes)
        never_negative = bool(extremes.min() >= 0 and extremes.max() > 0)
        signed = quantizer.sign == "signed" or (quantizer.sign is None and not never_negative)
        ranges = extremes.abs().amax(1)
        zero_point = quantizer.asymmetric and extremes.min() < 0
        if self.relative and self.samples is not None:
            values, energies = torch.cat(self.samples).unbind(1)
            if zero_point and values.any():
                ends = relative_interval(values, energies, 2**quantizer.bits - 1)
                quantizer.signed = True
                quantizer.place_zero(*ends)
                ranges = quantizer.peak(values.new_tensor(ends))[None]
            elif values.any():
                high = levels(quantizer.bits, signed=signed)[1]
                ranges = values.new_tensor(relative_interval(values.abs(), energies, high)[1:])
        elif zero_point and not callable(method):
            values = torch.cat([*(self.samples or []), extremes.amin()[None], extremes.amax()[None]])
            ends = choose_interval(values, 2**quantizer.bits - 1, method, percentile=percentile)
            quantizer.signed = True
            quantizer.place_zero(*ends)
            ranges = torch.stack(
                [*map(quantizer.peak, extremes if self.samples is None else values.new_tensor([ends]))]
            )
        elif self.samples is not None:
            values = torch.cat([*self.samples, ranges.amax(0, keepdim=True)])[None]
            high = FP8_MAX if quantizer.format == "fp8" else levels(quantizer.bits, signed=signed)[1]
            if callable(method):
                ranges = method(values, high, "activation")
            else:
                ranges = choose_range(values, high, method, percentile=percentile)
        quantizer.start(ranges if averaged else ranges.amax(0).expand_as(ranges), signed=signed)


def _start_weights(quantizer: Quantizer, rows: Tensor, method: str | Observer) -> None:
    high, builtin = quantizer.bounds[1], "mse" if method in ("mse", "relative") else "minmax"
    ranges = method(rows.detach().float().clone(), high, "weight") if callable(method) else None
    if isinstance(quantizer, BlockQuantizer) and not quantizer.symmetric:
        least, most = row_intervals(rows, high, builtin)
        quantizer.start_between(
            *((least, most) if ranges is None else (least.clamp(min=-ranges), most.clamp(max=ranges)))
        )
    else:
        if ranges is None:
            ranges = choose_range(rows, high, builtin)
        if quantizer.format == "fp8" and not callable(method):
            # FP8 is as precise far below its range as near it, and its dense kernel is fastest with one scale.
            ranges = ranges.amax().expand_as(ranges)
        quantizer.start(ranges[None] if quantizer.channels else ranges)


def _require_own_forward(model: nn.Module, example: Inputs) -> None:
    """Without an example, `quantize` could not check that its traced graph computes what the forward does."""
    with in_float(model):
        few = example[:2] if isinstance(example, Tensor) else example
        if isinstance(vars(model).get("forward"), RewiredForward) and not traces_faithfully(model, few):
            raise ParingError(
                "the model's traced graph gives another output than its forward, as with `+=` on a tensor that has a "
                "second name; call quantize with example_input=, or with placement='inputs'"
            )


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    method: str | Observer = "minmax",
    percentile: float = 99.99,
    averaged: bool = False,
) -> None:
    """Set every quantizer's range from the float model's run over `batches`, and switch it on.

    The order of the batches does not matter. With `averaged`, a moving average takes each in turn, as it will go on to
    do in training.
    """
    set_ranges(model, batches, method, percentile, averaged=averaged, watch=nullcontext())


def set_ranges(
    model: nn.Module,
    batches: Iterable[Any],
    method: str | Observer,
    percentile: float,
    *,
    averaged: bool,
    watch: AbstractContextManager[Any],
) -> None:
    """Calibrate, with `watch` open during the one pass that sees every batch in float."""
    if not callable(method):
        require_choice("calibration", method, RANGE_METHODS)
    model = uncompiled(model)
    if not quantizers_of(model):
        raise ParingError("there is nothing to calibrate; call quantize first")
    with in_float(model):
        batches = model_inputs(model, batches)
    if any(layer.smoothing is not None for layer in adopt(model).values()):
        with evaluating(model), in_float(model):
            smooth(model, batches := stored_inputs(model, batches))
    if not callable(method) and format_of(model) == "fp8":  # whose levels get no finer if the range is clipped
        method = "minmax"
    activations = [q for q in quantizers_of(model) if isinstance(q, ActivationQuantizer)]
    records = {
        quantizer: _Record(sample=method != "minmax", relative=method == "relative") for quantizer in activations
    }
    hooks = [quantizer.register_forward_hook(record) for quantizer, record in records.items()]
    try:
        with evaluating(model), in_float(model), watch:
            first = None
            for inputs in counted(batches, "Calibrating") if isinstance(batches, Sequence) else batches:
                first = inputs if first is None else first
                call(model, inputs)
    finally:
        for hook in hooks:
            hook.remove()
    if first is None:
        raise ParingError("calibration needs at least one batch")
    _require_own_forward(model, first)
    for quantizer, record in records.items():
        if math.isfinite(record.peak):
            record.start(quantizer, method, percentile, averaged)
    with in_float(model):
        leave_lossy_adds(model, {quantizer: record.peak for quantizer, record in records.items()}, first)
    if any(r.extremes and not math.isfinite(r.peak) and not q.floating for q, r in records.items()):
        raise ParingError("the model gives NaN or infinite activations on the calibration data")

    for name, layer in adopt(model).items():
        if (weights := layer.weight_quantizer) is None:
            continue
        if layer.input_quantizer is not None and not layer.input_quantizer.calibrated:
            if not layer.exposed:
                raise ParingError(f"{name} did not run on the calibration data; exclude it from quantization")
            note_skipped(model, name, "quant", "its input stays float: the parent uses the weight directly")
            layer.input_quantizer.start(torch.ones(1, device=layer.raw_weight.device))
        with torch.no_grad(), in_float(layer):
            rows = weights.rows(layer.smoothed(layer.masked_weight() if weights.channels else layer.deployed().weight))
        _start_weights(weights, rows, method)
