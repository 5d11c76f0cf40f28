"""Rounding calibrated weights so that their errors cancel, and correcting the biases for what is left.

A weight's grid is the set of values that its quantizer can give. A layer's Hessian is X'X, where each row of X holds
the inputs from which the layer computes one output position, such as a pixel or a token. `in_parts` splits the inputs
of a wide layer into parts, each with a Hessian of its own. `as_rows` reshapes a weight to [conv groups, outputs,
inputs], and `from_parts` and `from_rows` undo those two.

A layer's `deployed()` gives the weight that it computes with: masked, with any norm folded in, and rounded unless it is
asked `in_float`.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paring.algorithms.rounding import compensated_round, shrink_correlations, shrinkage_factor
from paring.calibration.moments import Moments
from paring.calibration.patches import FINE_BITS, as_rows, from_parts, from_rows, in_parts, patches
from paring.calibration.ranges import RangeMethod, set_ranges
from paring.errors import ParingError
from paring.formats.integers import MIN_SCALE
from paring.formats.numbers import ROUNDINGS
from paring.graph.calls import call, evaluating
from paring.graph.inputs import Inputs
from paring.graph.layouts import over_batch
from paring.graph.loaders import model_inputs, stored_inputs
from paring.graph.trees import finite_or_zero, first_tensor
from paring.graph.walker import Walker
from paring.graph.weights import groups_of
from paring.layers.adoption import make_compressible, uncompiled
from paring.layers.compressed import CompressedLayer, refittable_layers
from paring.layers.grids import in_float, quantizers_of
from paring.layers.norm import norm_scale
from paring.layers.watching import hooked
from paring.system.progress import Progress, counted

# A layer's Hessian is taken from a sample of its output positions. These set the size of that sample.
_POSITIONS_FOR_EACH_INPUT = 4
_FEWEST_POSITIONS = 8192
_DEFAULT_POSITIONS_PER_BATCH = 1 << 14  # used if the number of batches is not known
_FEWEST_DEPTHWISE_POSITIONS = 1024  # each channel has a Hessian of its own, of only 9 to 49 inputs
_MOST_HESSIAN_VALUES = 1 << 26  # the most values that the Hessians of all layers may have together, to be held at once


def _roundable(model: nn.Module, *, needs_ranges: bool = True) -> list[CompressedLayer]:
    """Return the layers whose weights can be rounded with error compensation.

    A weight that is shared, computed or used by its parent is left out, so its quantizer rounds it to nearest. With
    `needs_ranges`, the weight quantizers must be calibrated already.
    """
    layers = make_compressible(model).values()
    for layer in layers:
        quantizer = layer.weight_quantizer
        if quantizer is None:
            continue
        scale_follows_weight = quantizer.rule not in ("fixed", "learned")  # it would move when the weight is rounded
        lacks_range = needs_ranges and not quantizer.calibrated
        if scale_follows_weight or lacks_range:
            raise ParingError("round_weights needs calibrated weight quantizers of type fixed or learned")
    refittable = set(refittable_layers(model).values())
    return [layer for layer in layers if layer.weight_quantizer and layer in refittable]


def _positions_per_batch(layer: CompressedLayer, batch_count: int) -> int:
    """Return how many positions of each batch go into the layer's Hessian."""
    depthwise = layer.raw_weight.shape[1] == 1 and groups_of(layer) > 1
    fewest = _FEWEST_DEPTHWISE_POSITIONS if depthwise else _FEWEST_POSITIONS
    return math.ceil(max(_POSITIONS_FOR_EACH_INPUT * layer.raw_weight[0].numel(), fewest) / max(batch_count, 1))


def _round(layer: CompressedLayer, moments: Moments, damping: float, *, polish: bool) -> None:
    """Put the layer's weight on its grid by error-compensating rounding, for inputs with these `moments`.

    With `polish`, the rounded weights are gone over once more, to lower the error further. That matters most for a
    layer with a mask, since rounding moves some error onto the masked weights, which cannot take it up.
    """
    quantizer = layer.weight_quantizer
    assert quantizer is not None
    weight = layer.smoothed(layer.masked_weight().float())  # times any smoothing factors, as the quantizer gets it
    mask = torch.ones_like(weight) if layer.mask is None else layer.mask
    scale, low, high = quantizer.grid(weight)  # `low` and `high` are the lowest and the highest level

    def for_solver(tensor: Tensor) -> Tensor:
        """Broadcast a tensor over the weight, and lay it out as [conv groups x parts, outputs, inputs]."""
        return in_parts(layer, as_rows(layer, tensor.expand_as(weight)))

    hessian = moments.squares.clone()
    shrink_correlations(hessian, moments.count)  # takes out the part of the correlations that is due to chance
    if layer.smoothing is not None:  # the layer's inputs are divided by smoothing factors, so their Hessian must be too
        # Dividing ones by the factors gives their inverses. All the rows of a conv group are alike, so one is taken.
        inverse_factors = in_parts(layer, as_rows(layer, layer.unsmoothed(torch.ones_like(weight)))[:, :1])
        hessian.mul_(inverse_factors).mul_(inverse_factors.mT)
    rounded = compensated_round(
        for_solver(weight),
        hessian,
        for_solver(scale).clamp_min(MIN_SCALE),
        for_solver(high),
        for_solver(mask),
        damping=damping,
        low=for_solver(low),
        polish=polish,
        rounding=ROUNDINGS[quantizer.format],
    )
    layer.write(layer.unsmoothed(from_rows(layer, from_parts(layer, rounded))))


@dataclass
class _LayerInputs:
    """Collects what is needed from one layer's inputs to round it: their Hessian, and their sum for each shape."""

    layer: CompressedLayer
    positions: int  # the most positions of each batch that go into the Hessian
    bias_correction: bool
    rounding: bool = True  # without it, no Hessian is collected
    moments: Moments = field(default_factory=Moments)
    # For each shape of one input, the sum of the inputs and their count. Only the bias correction needs these.
    sums: dict[torch.Size, tuple[Tensor, int]] = field(default_factory=dict)

    def __call__(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        """Add the input of one call, as the layer's forward pre-hook."""
        self.add(first_tensor([args, kwargs]))

    def add(self, x: Tensor) -> None:
        """Add the input `x` to the Hessian and to the sums, as far as each is needed."""
        if self.rounding:
            rows = patches(self.layer, x, limit=self.positions)
            self.moments.add(in_parts(self.layer, rows))
        if self.bias_correction:
            # Merge all leading axes into one, so that each token of a linear layer's input counts as a sample.
            sample_dims = self.layer.raw_weight.dim() - 1  # 1 for a linear layer, and 3 for a 2D conv
            x = x.reshape(-1, *x.shape[-sample_dims:])
            total, count = self.sums.get(x.shape[1:], (torch.zeros(()), 0))
            self.sums[x.shape[1:]] = total + over_batch(torch.sum, x.float())[None], count + len(x)

    def round_and_correct(self, damping: float, *, polish: bool) -> None:
        """Round the layer's weight if `rounding` is set, and correct its bias if `bias_correction` is."""
        layer = self.layer
        with in_float(layer):
            unrounded = layer.deployed().weight.float().clone()
        if self.moments.count:  # `rounding` is set, and the layer has run
            _round(layer, self.moments, damping, polish=polish)
        if self.sums:  # the same for `bias_correction`
            self._correct_bias(unrounded - layer.deployed().weight.float())

    def _correct_bias(self, weight_error: Tensor) -> None:
        """Add the mean output error back. The layer is linear, so the sum of its inputs gives the sum of its errors.

        If the layer has a folded norm, this moves the norm's running mean, so re-estimating the norm discards it.
        Otherwise it moves the bias, if there is one.
        """
        layer = self.layer
        errors = []
        positions = 0
        for total, count in self.sums.values():
            # The output error for the summed inputs, as [output positions, channels]. None stands for no bias.
            rows = layer.operate(total, weight_error, None).movedim(1, -1).flatten(0, -2)
            errors.append(rows)
            positions += len(rows) * count
        shift = finite_or_zero(torch.cat(errors).sum(0) * self._trust_in_mean() / positions)
        if layer.norm is not None:
            gain = norm_scale(layer.norm)  # the error includes this factor of the norm, but the mean comes before it
            # A channel whose gain is next to zero cannot be moved by its mean, and is left as it is.
            layer.norm.running_mean.sub_(torch.where(gain.abs() > 1e-6, shift / gain, 0))
        elif layer.raw_bias is not None:
            layer.raw_bias.add_(shift)

    def _trust_in_mean(self) -> float:
        """Return the share of the bias correction to apply, by James-Stein shrinkage.

        It is the share of a linear layer's mean input that is not sampling noise. It is 1 for other layers, and where
        the Hessian was not taken from all of the inputs.
        """
        if not isinstance(self.layer, nn.Linear) or not self.moments.count:
            return 1.0
        ((total, count),) = self.sums.values()  # a linear layer's samples all have one shape
        if count != self.moments.count:
            return 1.0
        sum_of_squares = self.moments.squares.diagonal(dim1=1, dim2=2).sum()
        # If the inputs were pure noise, the square of their sum would be about the sum of their squares, giving 0.
        signal_share = 1 - sum_of_squares / total.square().sum()
        return float(shrinkage_factor(signal_share))


def rounds_in_one_pass(model: nn.Module) -> bool:
    """Return whether `OnePassRounding` suits the model.

    Every grid must be so fine that the float model's inputs can stand in for the quantized model's, and all the
    Hessians must be small enough to hold at once.
    """
    hessian_values = 0
    for layer in _roundable(model, needs_ranges=False):
        # Splitting a single row of the weight shows how many Hessians the layer has, and how wide they are.
        parts, _, width = in_parts(layer, as_rows(layer, layer.raw_weight)[:, :1]).shape
        hessian_values += parts * width**2
    hessians_fit = hessian_values <= _MOST_HESSIAN_VALUES
    return hessians_fit and all(quantizer.bits >= FINE_BITS for quantizer in quantizers_of(model))


@dataclass(eq=False)
class OnePassRounding:
    """Calibrates a model, and rounds each layer for the inputs that it got during that pass in float.

    Those inputs do not depend on the quantizers. So they are kept, and a second call with other quantizers does not
    collect them again.
    """

    method: RangeMethod  # how calibration chooses the ranges
    percentile: float
    bias_correction: bool
    collectors: dict[CompressedLayer, _LayerInputs] = field(default_factory=dict)

    def __call__(self, model: nn.Module, batches: Sequence[Inputs]) -> None:
        layers = _roundable(model, needs_ranges=False)
        new_collectors = {
            layer: _LayerInputs(layer, _positions_per_batch(layer, len(batches)), self.bias_correction)
            for layer in layers
            if layer not in self.collectors
        }
        self.collectors |= new_collectors
        watch = hooked(new_collectors, before=True, with_kwargs=True)
        # This calibrates the model, and enters `watch` for its pass over the batches.
        set_ranges(model, batches, self.method, self.percentile, averaged=False, watch=watch)
        with evaluating(model):
            for layer in counted(layers, "Rounding weights"):
                self.collectors[layer].round_and_correct(damping=0.01, polish=layer.mask is not None)


def round_weights(
    model: nn.Module, batches: Iterable[Any], *, damping: float = 0.01, bias_correction: bool = False
) -> None:
    """Put calibrated weights on their grids by error-compensating rounding, in place. Masked weights stay zero.

    A weight that is shared, or that its parent uses directly, is still rounded to nearest.
    `bias_correction` moves the mean of each channel's rounding error into its bias or folded norm (Nagel et al., 2019).
    """
    model = uncompiled(model)
    batches = model_inputs(model, batches)
    layers = _roundable(model)
    collectors = {layer: _LayerInputs(layer, _DEFAULT_POSITIONS_PER_BATCH, bias_correction) for layer in layers}
    with evaluating(model):
        with hooked(collectors, before=True, with_kwargs=True):
            for inputs in batches:
                call(model, inputs)
        for collector in counted(collectors.values(), "Rounding weights"):
            collector.round_and_correct(damping, polish=True)


def round_in_turn(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    rounding: bool = True,
    bias_correction: bool = True,
    damping: float = 0.01,
    scratch: Path | None = None,
    progress: Progress | None = None,
) -> None:
    """Round as `round_weights` does, but fit each layer to the inputs that the rounded layers before it give.

    Only one layer's Hessian is held at a time. Activations beyond 256 MB are stored in the folder `scratch`.
    """
    model = uncompiled(model)
    layers = _roundable(model)
    batches = stored_inputs(model, batches)
    with evaluating(model):
        walker = Walker(model, batches, layers, scratch)  # gives each layer's calls, without rerunning all before it
        for layer in counted(layers, "Rounding weights", progress):
            collector = _LayerInputs(layer, _positions_per_batch(layer, len(batches)), bias_correction, rounding)
            for layer_call in walker.calls(layer):
                x = first_tensor(layer_call)
                if not layer_call.kwargs.get("quantized"):  # the keyword says that the caller has rounded the input
                    x = layer.quantized_input(x)
                collector.add(x)
            collector.round_and_correct(damping, polish=layer.mask is not None)
