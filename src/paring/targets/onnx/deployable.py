"""A copy of a compressed model that holds integers, and whose forward pass is the exported graph."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.errors import require_choice
from paring.graph.calls import copy_of
from paring.graph.inputs import Inputs
from paring.graph.weights import TABLES
from paring.layers.compressed import CompressedLayer, Deployed, compressed_layers, per_row
from paring.layers.norm import norm_scale
from paring.layers.placement import placement_of
from paring.layers.plain import folded_copy
from paring.layers.quantizers.gates import FACTOR_LEVELS, GATE_LEVELS, GATE_STEPS, GATE_ZERO, along_channels, gated
from paring.layers.quantizers.groups import BlockQuantizer, spread
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.layers.recipe import recipe_of, runtime_of
from paring.plugins.registry import TARGETS
from paring.targets.onnx.operators import clip, dequantize_linear, quantize_linear
from paring.targets.weight_types import stored_weight_type

WEIGHT_STORAGE = ("portable", "int8")


class StoredActivation(nn.Module):
    """QuantizeLinear and DequantizeLinear, with a Clip between them for a grid narrower than its type."""

    zero_point: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    one: Tensor
    three: Tensor
    gate_step: Tensor
    sum_step: Tensor
    factor_levels: Tensor
    factor_step: Tensor
    true_step: Tensor
    gate_zero: Tensor

    def __init__(self, quantizer: ActivationQuantizer, *, requantizes: bool, zero_points: bool = True) -> None:
        super().__init__()
        low, high = quantizer.bounds
        self.wide, self.dynamic = quantizer.bits > 8, quantizer.rule == "abs_max"
        dtype = torch.uint16 if self.wide else torch.uint8 if zero_points else torch.int8
        zero, self.largest, self.function = -low * zero_points, high - low, quantizer.function
        self.bounds, self.rule = (low, high), [quantizer.scale]
        # ONNX Runtime would merge two quantizers in a row into one with another scale; a Clip stops that.
        self.clips = zero_points and (self.largest < torch.iinfo(dtype).max or requantizes)
        for name, level in (("zero_point", zero), ("low", 0), ("high", zero + high)):
            self.register_buffer(name, torch.tensor(level, dtype=dtype))
        if not self.dynamic:
            self.register_buffer("scale", quantizer.scale().clone())
        self.has_factors = quantizer.has_factors
        if self.function is not None and not self.dynamic:
            scale = self.scale.clone() if self.function == "hardsigmoid" else torch.tensor(1 / GATE_LEVELS)
            constants = {"one": torch.ones((), dtype=dtype), "three": torch.tensor(3.0), "gate_step": scale}
            for name, constant in {**constants, "sum_step": 6 * scale}.items():
                self.register_buffer(name, constant)
        if self.function is not None and self.has_factors:
            self.register_buffer("factor_levels", (quantizer.factors * FACTOR_LEVELS).round().to(dtype))
            self.register_buffer("factor_step", torch.tensor(1 / FACTOR_LEVELS))
            self.register_buffer("true_step", torch.tensor(GATE_STEPS[self.function]))
            self.register_buffer("gate_zero", torch.tensor(GATE_ZERO, dtype=dtype))

    def _true_levels(self, x: Tensor) -> Tensor:
        """Undo the factors by an integer multiplication, onto a grid that spans the gate's slope."""
        factors = dequantize_linear(along_channels(self.factor_levels, x), self.factor_step, self.low)
        return quantize_linear(x * factors, self.true_step, self.gate_zero)

    def _gate(self, x: Tensor) -> Tensor:
        """Its levels. There is no integer hard sigmoid, but x + 3 saturates at 0 and 6 on a grid that ends there."""
        if self.has_factors and self.function == "hardswish":
            return self._true_levels(x)
        if self.has_factors:
            x = dequantize_linear(self._true_levels(x), self.true_step, self.gate_zero)
        if self.function == "silu":
            return quantize_linear(torch.sigmoid(x), self.gate_step, self.low)
        return quantize_linear(x + dequantize_linear(self.one, self.three, self.low), self.sum_step, self.low)

    def forward(self, x: Tensor) -> Tensor:
        if self.function is not None and self.dynamic:
            x = gated(self.function, x)
        elif self.function in ("silu", "hardswish"):
            x = x * dequantize_linear(self._gate(x), self.gate_step, self.low)
        scale = self.rule[0](x) if self.dynamic else self.scale
        if self.clips and self.wide:  # there is no Clip for 16-bit integers
            x = torch.minimum(x, scale * self.bounds[1])
        is_gate = self.function == "hardsigmoid" and not self.dynamic
        levels = self._gate(x) if is_gate else quantize_linear(x, scale, self.zero_point)
        if self.clips and not self.wide:
            levels = clip(levels, self.low, self.high)
        return dequantize_linear(levels, scale, self.zero_point)

    def restate(self, x: Tensor) -> Tensor:
        if self.dynamic:
            return x
        return dequantize_linear(quantize_linear(x, self.scale, self.zero_point), self.scale, self.zero_point)


class Rescaled(nn.Module):
    """A quantizer with a float multiplication for each channel before it, after it, or both."""

    before: Tensor | None
    after: Tensor | None

    def __init__(self, quantizer: nn.Module, before: Tensor | None, after: Tensor | None) -> None:
        super().__init__()
        self.quantizer = quantizer
        self.register_buffer("before", before)
        self.register_buffer("after", after)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.quantizer(x if self.before is None else x * along_channels(self.before, x))
        return result if self.after is None else result * along_channels(self.after, x)

    def restate(self, x: Tensor) -> Tensor:
        result: Tensor = x if self.after is not None else self.quantizer.restate(x)  # type: ignore[operator]
        return result


def _rescaled(quantizer: ActivationQuantizer, stored: nn.Module | None, *, divides: bool, restores: bool) -> nn.Module:
    """Return what takes the quantizer's place in a graph that carries each channel divided by its factor.

    A stored one works on the divided values. One that calibration has left in float works on the true ones.
    """
    factors = quantizer.factors.clone()
    if stored is not None:
        return Rescaled(stored, factors.reciprocal() if divides else None, factors if restores else None)
    return Rescaled(quantizer, None if divides else factors, None if restores else factors.reciprocal())


def _divided(deployed: Deployed, factors: Tensor) -> Deployed:
    """Divide the layer's output channels by `factors`. Its scales take them, so its integers stay as they are."""
    return Deployed(*(None if part is None else part / per_row(factors, part) for part in deployed))  # type: ignore[arg-type]


def _zero_points(layer: CompressedLayer, quantizer: BlockQuantizer) -> tuple[Tensor, torch.dtype]:
    """With the weights' type. Pruned weights count from their zero points, so that packing finds their zeros."""
    zero, mask = quantizer.blocks(layer.masked_weight())[1], layer.live_mask
    if quantizer.symmetric or (mask is not None and quantizer.bits < 16 and mask.float().mean() < 0.7):
        return torch.zeros_like(zero), torch.int8 if quantizer.bounds[1] <= 127 else torch.int16
    if layer.norm is not None:  # a negative factor mirrors the grid
        zero = torch.where(per_row(norm_scale(layer.norm), zero) < 0, quantizer.bounds[1] - zero, zero)
    return zero, torch.uint8 if quantizer.bits <= 8 else torch.uint16


class StoredWeights(nn.Module):
    """Takes the place of a layer's `deployed` method."""

    weight: Tensor
    weight_scale: Tensor | None
    weight_zero_point: Tensor
    bias: Tensor | None
    bias_scale: Tensor | None
    bias_zero_point: Tensor

    def __init__(self, deployed: Deployed, dtype: torch.dtype, layer: CompressedLayer | None = None) -> None:
        super().__init__()
        weight, bias, scale, bias_scale = deployed
        weight = weight if layer is None or scale is None else layer.smoothed(weight)
        weight, self.block = weight + 0.0, 0  # no negative zeros, which would zip worse
        if scale is not None and layer is not None and isinstance(quantizer := layer.weight_quantizer, BlockQuantizer):
            self.block, inputs = quantizer.size or 0, weight.shape[1]
            zero_point, dtype = _zero_points(layer, quantizer)
            weight = (weight / spread(scale, quantizer.size, inputs)).round() + spread(
                zero_point, quantizer.size, inputs
            )
            scale, zero_point = (part if self.block else part.flatten() for part in (scale, zero_point))
            weight = weight.to(dtype)
            self.register_buffer("weight_zero_point", zero_point.to(dtype))
        elif scale is not None:
            zero = 128 if dtype == torch.uint8 else 0
            weight = ((weight / per_row(scale, weight)).round() + zero).to(dtype)
            self.register_buffer("weight_zero_point", torch.full(scale.shape, zero, dtype=dtype))
        if bias is not None and bias_scale is not None:
            bias = (bias / bias_scale).round().to(torch.int32)
            self.register_buffer("bias_zero_point", torch.zeros(bias_scale.shape, dtype=torch.int32))
        for name, tensor in (
            ("weight", weight),
            ("weight_scale", scale),
            ("bias", bias),
            ("bias_scale", bias_scale),
        ):
            self.register_buffer(name, None if tensor is None else tensor.detach().clone().contiguous())

    def third(self, index: int) -> "StoredWeights":
        """The query's, the key's or the value's rows of a packed projection."""
        part = copy_of(self)
        for name, tensor in self.named_buffers():
            part.register_buffer(name, tensor.chunk(3)[index].clone() if tensor.dim() else tensor)
        return part

    def forward(self, *, observe: bool = False) -> Deployed:
        weight, bias = self.weight, self.bias
        if self.weight_scale is not None:
            weight = dequantize_linear(weight, self.weight_scale, self.weight_zero_point, self.block)
        if bias is not None and self.bias_scale is not None:
            bias = dequantize_linear(bias, self.bias_scale, self.bias_zero_point)
        return Deployed(weight, bias)


def _smoothed_input(layer: CompressedLayer, x: Tensor) -> Tensor:
    """The stored weight holds the factors."""
    assert layer.input_quantizer is not None
    result: Tensor = layer.input_quantizer(x * layer.get_buffer("unsmoothing"))
    return result


def _project(layer: CompressedLayer, x: Tensor, rows: slice) -> Tensor:
    """Each third has integers of its own, since no runtime fuses a product whose weight is sliced in the graph."""
    stored = layer.get_submodule(
        "stored" if rows.start is None else f"thirds.{rows.start // (rows.stop - rows.start)}"
    )()
    return layer.operate(layer.quantized_input(x), stored.weight, stored.bias)


def _operate(layer: CompressedLayer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer's operation in the form that ONNX Runtime runs fast and right."""
    plain, source = type(layer).operate, layer.input_quantizer
    on_grid = isinstance(source, StoredActivation) and not layer.float_bias
    linear = isinstance(layer, nn.Linear | nn.MultiheadAttention)
    if bias is not None and on_grid and layer.get_submodule("stored").bias_scale is None:
        # It would round a float bias to int32 by itself, which overflows with wide grids.
        shape = (-1,) if linear else (-1, *[1] * (x.dim() - 2))
        return _operate(layer, x, weight, None) + bias.reshape(shape)
    if not linear or x.dim() == 2:
        return plain(layer, x, weight, bias)
    rows = x.reshape(-1, weight.shape[1])  # a Gemm runs on integers whatever the input's rank was
    rows = rows if source is None else source.restate(rows)
    return plain(layer, rows, weight, bias).reshape(*x.shape[:-1], weight.shape[0])


def _look_up(layer: CompressedLayer, x: Tensor) -> Tensor:
    """Only the rows that are asked for are dequantized."""
    stored: Any = layer.stored
    if stored.weight_scale is None or stored.block:
        return F.embedding(x, stored().weight)
    scale, zero = (
        part[x][..., None] if part.dim() else part for part in (stored.weight_scale, stored.weight_zero_point)
    )
    rows = F.embedding(x, stored.weight).float()
    result: Tensor = (rows if stored.weight.is_signed() else rows - zero.float()) * scale
    return result


def _operate_in_float(layer: CompressedLayer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """ONNX Runtime quantizes a float layer that it finds between two quantizers. A Max before it stops that."""
    return _operate(layer, torch.maximum(x, torch.full((), torch.finfo(x.dtype).min)), weight, bias)


@torch.no_grad()
def deployable(model: nn.Module, example: Inputs, weight_storage: str = "portable") -> nn.Module:
    require_choice("weight_storage", weight_storage, WEIGHT_STORAGE)
    twin = folded_copy(model, example).cpu().float().to(memory_format=torch.contiguous_format)
    layers = compressed_layers(twin)
    weights = {layer: layer.deployed() for layer in layers.values()}
    plan, zero_points = placement_of(twin), TARGETS[runtime_of(twin)].zero_points
    smoothed = [layers[name] for name in recipe_of(twin).get("quant", {}).get("smoothed", ())]
    stored: dict[nn.Module | None, nn.Module | None] = {}
    originals: dict[str, Any] = {path: twin.get_submodule(path) for path in plan["quantizers"]}
    for path, quantizer in originals.items():
        if quantizer.active:
            requantizes = bool(plan["tensors"]) and path not in plan["tensors"].values()
            stored[quantizer] = replacement = StoredActivation(
                quantizer, requantizes=requantizes, zero_points=zero_points
            )
            twin.set_submodule(path, replacement)
    for group in plan.get("factor_groups", ()):
        for path in group["quantizers"] if originals[group["quantizers"][0]].has_factors else ():
            ends = {"divides": path in group["dividing"], "restores": path in group["restoring"]}
            twin.set_submodule(path, _rescaled(originals[path], stored.get(originals[path]), **ends))
        for name in group["writers"]:
            weights[layers[name]] = _divided(weights[layers[name]], originals[group["quantizers"][0]].factors)
    for layer, deployed in sorted(weights.items(), key=lambda entry: entry[0].twin is not None):
        if isinstance(layer, TABLES):
            vars(layer)["_run"] = partial(_look_up, layer)
            if layer.twin is not None:
                layer.link("stored", layer.twin.get_submodule("stored"))
                layer.link("deployed", layer.twin.get_submodule("stored"))
                continue
        source = stored.get(layer.input_quantizer)
        layer.link("input_quantizer", source)
        layer.stored = StoredWeights(
            deployed, stored_weight_type(layer, source, weight_storage, runtime_of(twin)), layer
        )
        layer.link("deployed", layer.stored)
        if layer in smoothed and deployed.weight_scale is not None:
            layer.register_buffer("unsmoothing", layer.input_smoothing().reciprocal())
            vars(layer)["quantized_input"] = partial(_smoothed_input, layer)
        if isinstance(layer, nn.MultiheadAttention) and source is not None:
            layer.thirds = nn.ModuleList(layer.stored.third(index) for index in range(3))
            vars(layer)["project"] = partial(_project, layer)
        unfused = isinstance(layer.weight_quantizer, BlockQuantizer) or not (layer.exposed or source)
        guarded = bool(stored) and runtime_of(twin) == "cpu" and (deployed.weight_scale is None or unfused)
        vars(layer)["operate"] = partial(_operate_in_float if guarded else _operate, layer)
    result: nn.Module = twin.eval()
    return result
