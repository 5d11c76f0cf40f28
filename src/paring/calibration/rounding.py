"""Rounding calibrated weights so that their errors cancel, and correcting the biases for what is left."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paring.algorithms.rounding import compensated_round, shrink_correlations, trusted
from paring.calibration.moments import Moments
from paring.calibration.patches import as_rows, from_parts, from_rows, in_parts, patches
from paring.calibration.ranges import Observer, set_ranges
from paring.errors import ParingError
from paring.formats.integers import MIN_SCALE
from paring.formats.numbers import ROUNDINGS
from paring.graph.calls import call, evaluating
from paring.graph.inputs import Inputs
from paring.graph.layouts import over_batch
from paring.graph.loaders import model_inputs, stored_inputs
from paring.graph.walker import Walker
from paring.graph.weights import groups_of
from paring.layers.adoption import adopt, uncompiled
from paring.layers.compressed import CompressedLayer
from paring.layers.grids import in_float, quantizers_of
from paring.layers.norm import norm_scale
from paring.system.progress import Progress, counted

_POSITIONS_FOR_EACH_INPUT, _FEWEST_POSITIONS = 4, 8192
_FEWEST_DEPTHWISE_POSITIONS = 1024  # each channel has a square matrix of its own, of 9 to 49 inputs
_FINE_BITS = 7
_WIDEST_IF_FINE = 4096  # on so fine a grid, the whole square matrix of more inputs is not worth its time
_HELD_VALUES = 1 << 26  # in the square matrices of all the layers


def _roundable(model: nn.Module, *, calibrated: bool = True) -> list[CompressedLayer]:
    """A weight that is shared or computed, or that its parent uses directly, is left to round to nearest."""
    layers = list(adopt(model).values())
    for quantizer in (layer.weight_quantizer for layer in layers if layer.weight_quantizer is not None):
        if quantizer.rule not in ("fixed", "learned") or (calibrated and not quantizer.calibrated):
            raise ParingError("round_weights needs calibrated weight quantizers of type fixed or learned")
    shared = {layer.twin for layer in layers}
    return [m for m in layers if m.weight_quantizer is not None and m.fittable and m not in shared]


def _widest(layer: CompressedLayer) -> int | None:
    return _WIDEST_IF_FINE if layer.weight_quantizer and layer.weight_quantizer.bits >= _FINE_BITS else None


def _positions(layer: CompressedLayer, batches: int) -> int:
    """Return how many of a batch's positions go into the layer's square matrix."""
    fewest = _FEWEST_DEPTHWISE_POSITIONS if layer.raw_weight.shape[1] == 1 < groups_of(layer) else _FEWEST_POSITIONS
    return -(-max(_POSITIONS_FOR_EACH_INPUT * layer.raw_weight[0].numel(), fewest) // batches)


def _divide_inputs(layer: CompressedLayer, hessian: Tensor) -> None:
    """Turn the square matrix of the layer's inputs into that of the inputs over their factors, in place."""
    if layer.smoothing is not None:
        inverse = as_rows(layer, layer.unsmoothed(torch.ones_like(layer.raw_weight, dtype=torch.float32)))[:, :1]
        inverse = in_parts(layer, inverse, _widest(layer))
        hessian.mul_(inverse).mul_(inverse.mT)


def _round(layer: CompressedLayer, hessian: Tensor, damping: float, *, polish: bool) -> None:
    assert layer.weight_quantizer is not None
    weight = layer.smoothed(layer.masked_weight().float())
    parts = weight, torch.ones_like(weight) if layer.mask is None else layer.mask, *layer.weight_quantizer.grid(weight)
    rows, mask, scale, low, high = (
        in_parts(layer, as_rows(layer, part.expand_as(weight)), _widest(layer)) for part in parts
    )
    rounding = ROUNDINGS[layer.weight_quantizer.format]
    rounded = compensated_round(
        rows,
        hessian,
        scale.clamp_min(MIN_SCALE),
        high,
        mask,
        damping=damping,
        low=low,
        polish=polish,
        rounding=rounding,
    )
    layer.write(layer.unsmoothed(from_rows(layer, from_parts(layer, rounded, _widest(layer)))))


class _Seen:
    """What one layer's inputs say about how to round it: their square matrix, and their sum for each shape."""

    def __init__(self, layer: CompressedLayer, *, rounding: bool, bias_correction: bool) -> None:
        self.layer, self.rounding, self.bias_correction = layer, rounding, bias_correction
        self.moments = Moments()
        self.sums: dict[torch.Size, tuple[Tensor, int]] = {}

    def add(self, x: Tensor, positions: int) -> None:
        if self.rounding:
            rows = patches(self.layer, x, limit=positions)
            self.moments.add(in_parts(self.layer, rows, _widest(self.layer)))
        if self.bias_correction:
            x = x.reshape(-1, *x.shape[1 - self.layer.raw_weight.dim() :])
            total, count = self.sums.get(x.shape[1:], (torch.zeros(()), 0))
            self.sums[x.shape[1:]] = total + over_batch(torch.sum, x.float())[None], count + len(x)

    def settle(self, damping: float, *, polish: bool) -> None:
        layer = self.layer
        with in_float(layer):
            unrounded = layer.deployed().weight.float().clone()
        trust = 1.0
        if self.moments.count:
            trust, hessian = self._trust_in_mean(self.moments.squares), self.moments.squares.clone()
            shrink_correlations(hessian, self.moments.count)
            _divide_inputs(layer, hessian)
            _round(layer, hessian, damping, polish=polish)
        if self.sums:  # the layer is linear, so the sum of its inputs gives the sum of its errors
            lost, axis = unrounded - layer.deployed().weight.float(), -1 if isinstance(layer, nn.Linear) else 1
            errors = [
                (layer.operate(total, lost, None).movedim(axis, -1).flatten(0, -2), count)
                for total, count in self.sums.values()
            ]
            positions = sum(len(rows) * count for rows, count in errors)
            _shift(layer, torch.cat([rows for rows, _ in errors]).sum(0) * trust / positions)

    def _trust_in_mean(self, hessian: Tensor) -> float:
        """Return the share of a linear layer's mean input that is not the sample's noise, as James and Stein do."""
        if not isinstance(self.layer, nn.Linear) or [count for _, count in self.sums.values()] != [self.moments.count]:
            return 1.0
        ((total, _),) = self.sums.values()
        squares, together = hessian.diagonal(dim1=1, dim2=2).sum(), total.square().sum()
        return float(trusted(1 - squares / together))


def _shift(layer: CompressedLayer, amount: Tensor) -> None:
    """Add to the layer's output: through its norm's mean, which a re-estimation then replaces, or else its bias."""
    amount = amount.nan_to_num(0, 0, 0)
    if layer.norm is not None and layer.norm.running_mean is not None:
        gain = norm_scale(layer.norm)
        layer.norm.running_mean.sub_(torch.where(gain.abs() > 1e-6, amount / gain, 0))
    elif layer.raw_bias is not None:
        layer.raw_bias.add_(amount)


@contextmanager
def _watching(seen: Sequence[_Seen], positions: Callable[[CompressedLayer], int]) -> Iterator[None]:
    def add(found: _Seen, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        found.add(args[0] if args else kwargs["input"], positions(found.layer))

    with ExitStack() as hooks:
        for found in seen:
            hooks.enter_context(found.layer.register_forward_pre_hook(partial(add, found), with_kwargs=True))
        yield


def rounds_in_one_pass(model: nn.Module) -> bool:
    """Whether every grid is so fine that the float model's inputs serve, and all the square matrices are small."""
    shapes = (
        in_parts(m, as_rows(m, m.raw_weight)[:, :1], _widest(m)).shape for m in _roundable(model, calibrated=False)
    )
    small = sum(parts * width**2 for parts, _, width in shapes) <= _HELD_VALUES
    return small and all(quantizer.bits >= _FINE_BITS for quantizer in quantizers_of(model))


class OnePassRounding:
    """Rounds each layer for the inputs that it gets while the float model is calibrated.

    Those do not depend on the quantizers, so a second call, after the model has got others, does not gather them again.
    """

    def __init__(self, method: str | Observer, percentile: float, *, bias_correction: bool) -> None:
        self.method, self.percentile, self.bias_correction = method, percentile, bias_correction
        self.seen: dict[CompressedLayer, _Seen] = {}

    def __call__(self, model: nn.Module, batches: Sequence[Inputs]) -> None:
        layers = _roundable(model, calibrated=False)
        new = [_Seen(m, rounding=True, bias_correction=self.bias_correction) for m in layers if m not in self.seen]
        self.seen |= {found.layer: found for found in new}
        watch = _watching(new, partial(_positions, batches=len(batches)))
        set_ranges(model, batches, self.method, self.percentile, averaged=False, watch=watch)
        with evaluating(model):
            for layer in counted(layers, "Rounding weights"):
                self.seen[layer].settle(0.01, polish=layer.mask is not None)


def round_weights(
    model: nn.Module, batches: Iterable[Any], *, damping: float = 0.01, bias_correction: bool = False
) -> None:
    """Put calibrated weights on their grids by error-compensating rounding, in place. Masks hold.

    A weight that is shared, or that its parent uses directly, is rounded to nearest as before.
    `bias_correction` moves the mean of each channel's rounding error into its bias or folded norm (Nagel et al., 2019).
    """
    model = uncompiled(model)
    batches = model_inputs(model, batches)
    seen = [_Seen(layer, rounding=True, bias_correction=bias_correction) for layer in _roundable(model)]
    with evaluating(model):
        with _watching(seen, lambda _: 1 << 14):
            for inputs in batches:
                call(model, inputs)
        for found in counted(seen, "Rounding weights"):
            found.settle(damping, polish=True)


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
    """As `round_weights`, but each layer is fitted to the inputs that the finished layers before it give.

    One layer's square matrix is held at a time, and activations beyond 256 MB wait in `scratch`.
    """
    model = uncompiled(model)
    layers, batches = _roundable(model), stored_inputs(model, batches)
    with evaluating(model):
        walker = Walker(model, batches, layers, scratch)
        for layer in counted(layers, "Rounding weights", progress):
            seen = _Seen(layer, rounding=rounding, bias_correction=bias_correction)
            for given in walker.calls(layer):
                x = given.args[0] if given.args else given.kwargs["input"]
                x = x if given.kwargs.get("quantized") else layer.quantized_input(x)
                seen.add(x, _positions(layer, len(batches)))
            seen.settle(damping, polish=layer.mask is not None)
