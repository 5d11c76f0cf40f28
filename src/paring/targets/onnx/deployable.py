"""Making a copy of a compressed model that holds integers, and whose forward pass is the exported graph.

A value is stored as a "level", an integer from which it comes back as (level - zero point) * scale. The values that can
be stored so are the "grid", and a "step" is a fixed scale. The runtime computes an operator on integers if it finds the
operator between a DequantizeLinear and a QuantizeLinear, so this file writes much in that form.

Some tensors have "factors", one for each channel, which even out the channels' ranges. The graph carries such a tensor
divided by its factors. Its "true" values are the undivided ones.

A compressed layer's forward calls its method `operate` for the conv or product itself, and this file replaces that.
It does so through `vars(layer)`, since mypy refuses an assignment to a method. `targets.stored_model` does the rest,
which is the same for other runtimes.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.errors import require_choice
from paring.graph.inputs import Inputs
from paring.graph.weights import TABLES, per_row
from paring.layers.compressed import CompressedLayer, Deployed, compressed_layers
from paring.layers.norm import norm_scale
from paring.layers.placement import placement_of
from paring.layers.quantizers.gates import FACTOR_LEVELS, GATE_LEVELS, GATE_STEPS, GATE_ZERO, along_channels, gated
from paring.layers.quantizers.groups import BlockQuantizer
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.layers.recipe import runtime_of
from paring.plugins.registry import TARGETS
from paring.targets.onnx.operators import clip, dequantize_linear, for_each_entry, quantize_linear
from paring.targets.stored_model import stored_copy
from paring.targets.weight_types import stored_weight_type

WEIGHT_STORAGE = ("portable", "int8")
# If a mask keeps less than this share of a layer's weights, they are stored so that packing can find the zeros.
_SPARSE_BELOW = 0.7


class StoredActivation(nn.Module):
    """An activation quantizer as the file has it: a QuantizeLinear followed by a DequantizeLinear.

    A Clip stands between the two if the grid is narrower than its integer type. If the quantizer stands for a SiLU, a
    hard-swish or a hard sigmoid, that function is computed here too. Its gate is the sigmoid or hard sigmoid in it.

    `requantizes` says that the input may come straight from another quantizer. `zero_points` says that the runtime
    takes unsigned levels with a zero point, rather than signed levels.
    """

    zero_point: Tensor
    scale: Tensor
    low: Tensor  # the Clip's lower bound, which is 0, and so also serves as the zero point of the gate and the factors
    high: Tensor
    one: Tensor  # the level 1 with the scale `three` gives the constant 3 of the hard sigmoid
    three: Tensor
    gate_step: Tensor  # the scale of the gate, which runs from 0 to 1
    sum_step: Tensor  # the scale of x + 3, which runs from 0 to 6
    factor_levels: Tensor  # the channels' factors as integers, with the scale `factor_step`
    factor_step: Tensor
    true_step: Tensor  # the scale of the undivided values that the gate is computed from
    gate_zero: Tensor  # their zero point

    def __init__(self, quantizer: ActivationQuantizer, *, requantizes: bool, zero_points: bool) -> None:
        super().__init__()
        low, high = self.bounds = quantizer.bounds  # the grid's ends, in steps from zero
        self.wide = quantizer.bits > 8  # the levels are stored in 16 bits
        self.dynamic = quantizer.rule == "abs_max"  # the scale is not stored, but computed from each input
        self.dynamic_scale = quantizer.scale  # the method that computes it
        self.function = quantizer.function  # "silu", "hardswish", "hardsigmoid" or None
        self.has_factors = quantizer.has_factors
        byte_type = torch.uint8 if zero_points else torch.int8
        dtype = torch.uint16 if self.wide else byte_type
        zero = -low if zero_points else 0
        is_narrower_than_type = high - low < torch.iinfo(dtype).max
        # ONNX Runtime would merge two quantizers in a row into one with another scale; a Clip stops that.
        self.clips = zero_points and (is_narrower_than_type or requantizes)

        buffers = {
            "zero_point": torch.tensor(zero, dtype=dtype),
            "low": torch.tensor(0, dtype=dtype),
            "high": torch.tensor(zero + high, dtype=dtype),
        }
        if not self.dynamic:
            buffers["scale"] = quantizer.scale().clone()
        if self.function is not None and not self.dynamic:
            # A hard sigmoid's gate is its output, and so has the quantizer's own scale.
            step = buffers["scale"].clone() if self.function == "hardsigmoid" else torch.tensor(1 / GATE_LEVELS)
            buffers.update(one=torch.ones((), dtype=dtype), three=torch.tensor(3.0), gate_step=step, sum_step=6 * step)
        if self.function is not None and self.has_factors:
            buffers.update(
                factor_levels=(quantizer.factors * FACTOR_LEVELS).round().to(dtype),
                factor_step=torch.tensor(1 / FACTOR_LEVELS),
                true_step=torch.tensor(GATE_STEPS[self.function]),
                gate_zero=torch.tensor(GATE_ZERO, dtype=dtype),
            )
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def _true_levels(self, x: Tensor) -> Tensor:
        """Multiply `x` by its channels' factors, on integers, and return the levels of these undivided values.

        Their grid spans the range in which the gate is not flat.
        """
        factors = dequantize_linear(along_channels(self.factor_levels, x), self.factor_step, self.low)
        return quantize_linear(x * factors, self.true_step, self.gate_zero)

    def _gate(self, x: Tensor) -> Tensor:
        """Return the levels of the gate of a SiLU, a hard-swish or a hard sigmoid.

        There is no integer hard sigmoid. But rounding x + 3 to a grid that runs from 0 to 6 clips it in the same way.
        """
        if self.has_factors and self.function == "hardswish":
            return self._true_levels(x)  # on that grid, the levels are the hard sigmoid's own
        if self.has_factors:
            x = dequantize_linear(self._true_levels(x), self.true_step, self.gate_zero)
        if self.function == "silu":
            return quantize_linear(torch.sigmoid(x), self.gate_step, self.low)
        return quantize_linear(x + dequantize_linear(self.one, self.three, self.low), self.sum_step, self.low)

    def forward(self, x: Tensor) -> Tensor:
        # A hard sigmoid with a stored scale is in neither branch. It is nothing but its gate, which gives `levels`.
        if self.function is not None and self.dynamic:
            x = gated(self.function, x)  # the whole function, in float
        elif self.function in ("silu", "hardswish"):
            x = x * dequantize_linear(self._gate(x), self.gate_step, self.low)
        scale = self.dynamic_scale(x) if self.dynamic else self.scale
        if self.clips and self.wide:  # there is no Clip for 16-bit integers
            x = torch.minimum(x, scale * self.bounds[1])
        is_gate = self.function == "hardsigmoid" and not self.dynamic
        levels = self._gate(x) if is_gate else quantize_linear(x, scale, self.zero_point)
        if self.clips and not self.wide:
            levels = clip(levels, self.low, self.high)
        return dequantize_linear(levels, scale, self.zero_point)

    def restate(self, x: Tensor) -> Tensor:
        """Quantize values that are on the grid already, so that the runtime runs the next operator on integers."""
        if self.dynamic:
            return x
        return dequantize_linear(quantize_linear(x, self.scale, self.zero_point), self.scale, self.zero_point)


def _zero_points(layer: CompressedLayer, quantizer: BlockQuantizer) -> tuple[Tensor, torch.dtype]:
    """Return the zero point of each group, and the type of the stored weights.

    A heavily pruned weight is stored signed, with zero points of 0. Its zeros are then stored as 0, so that they are
    found when the file is packed into a smaller one.
    """
    zero_points = quantizer.blocks(layer.masked_weight())[1]  # [0] has the scales
    mask = layer.live_mask  # true for the weights that pruning keeps, or None if the layer is not pruned
    is_heavily_pruned = mask is not None and mask.float().mean() < _SPARSE_BELOW
    if quantizer.symmetric or (is_heavily_pruned and quantizer.bits < 16):  # 16 bits and a sign would not fit int16
        return torch.zeros_like(zero_points), torch.int8 if quantizer.bounds[1] <= 127 else torch.int16
    if layer.norm is not None:  # folding in a norm whose scale is negative flips the weights' signs, and so the grid
        is_flipped = per_row(norm_scale(layer.norm), zero_points) < 0
        zero_points = torch.where(is_flipped, quantizer.bounds[1] - zero_points, zero_points)
    return zero_points, torch.uint8 if quantizer.bits <= 8 else torch.uint16


class StoredWeights(nn.Module):
    """A layer's weight and bias as the file stores them. It takes the place of the layer's `deployed` method.

    `dtype` is the integer type of the weight. A `BlockQuantizer`, which may have a scale and a zero point for each
    group of input channels, chooses its own type instead.
    """

    weight: Tensor
    weight_scale: Tensor | None
    weight_zero_point: Tensor
    bias: Tensor | None
    bias_scale: Tensor | None
    bias_zero_point: Tensor

    def __init__(self, deployed: Deployed, dtype: torch.dtype, layer: CompressedLayer) -> None:
        super().__init__()
        weight, bias, scale, bias_scale = deployed
        quantizer = layer.weight_quantizer
        self.block = 0  # how many input channels share a scale, or 0 if a whole output channel does
        if scale is None:  # the weight stays in float
            weight = weight + 0.0  # turns each -0.0 into 0.0, since a mix of the two would zip worse
        else:
            if isinstance(quantizer, BlockQuantizer):
                zero_point, dtype = _zero_points(layer, quantizer)
                self.block = quantizer.size or 0
                if not self.block:
                    scale = scale.flatten()
                    zero_point = zero_point.flatten()
            else:
                zero_point = torch.full_like(scale, 128 if dtype == torch.uint8 else 0)  # the middle of the type
            levels = (weight / for_each_entry(scale, weight, self.block)).round()
            weight = (levels + for_each_entry(zero_point, weight, self.block)).to(dtype)
            self.register_buffer("weight_zero_point", zero_point.to(dtype))
        if bias is not None and bias_scale is not None:
            bias = (bias / bias_scale).round().to(torch.int32)
            self.register_buffer("bias_zero_point", torch.zeros(bias_scale.shape, dtype=torch.int32))
        buffers = {"weight": weight, "weight_scale": scale, "bias": bias, "bias_scale": bias_scale}
        for name, tensor in buffers.items():
            self.register_buffer(name, None if tensor is None else tensor.detach().clone().contiguous())

    def forward(self, *, observe: bool = False) -> Deployed:
        """Return the weight and the bias as floats. `observe` is ignored, and is there since `deployed` takes it."""
        weight = self.weight
        bias = self.bias
        if self.weight_scale is not None:
            weight = dequantize_linear(weight, self.weight_scale, self.weight_zero_point, self.block)
        if bias is not None and self.bias_scale is not None:
            bias = dequantize_linear(bias, self.bias_scale, self.bias_zero_point)
        return Deployed(weight, bias)


def _operate(layer: CompressedLayer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply the layer's operation, in a form that ONNX Runtime runs both fast and correctly."""
    class_operate = type(layer).operate
    quantizer = layer.input_quantizer
    # `float_bias` says that the target adds the bias in float by itself, after the integer product.
    runtime_rounds_bias = isinstance(quantizer, StoredActivation) and not layer.float_bias
    is_linear = isinstance(layer, nn.Linear | nn.MultiheadAttention)
    if bias is not None and runtime_rounds_bias and layer.get_submodule("stored").bias_scale is None:
        # Add a float bias separately. ONNX Runtime would otherwise round it to int32, which overflows with wide grids.
        return _operate(layer, x, weight, None) + (bias.reshape(-1) if is_linear else along_channels(bias, x))
    if not is_linear or x.dim() == 2:
        return class_operate(layer, x, weight, bias)
    rows = x.reshape(-1, weight.shape[1])  # a matrix is exported with ONNX's Gemm, which runs on integers
    if quantizer is not None:
        rows = quantizer.restate(rows)
    return class_operate(layer, rows, weight, bias).reshape(*x.shape[:-1], weight.shape[0])


def _look_up(layer: CompressedLayer, x: Tensor) -> Tensor:
    """Look `x` up in an embedding table. Only the rows that are asked for are dequantized."""
    stored: Any = layer.stored
    if stored.weight_scale is None or stored.block:  # a table in float, or with scales for groups, is taken whole
        return F.embedding(x, stored().weight)
    scale = stored.weight_scale
    zero = stored.weight_zero_point
    if scale.dim():  # each row has a scale of its own
        scale = scale[x][..., None]
        zero = zero[x][..., None]
    rows = F.embedding(x, stored.weight).float()
    # Signed weights have zero points of 0, so nothing needs to be subtracted from them.
    return (rows if stored.weight.is_signed() else rows - zero.float()) * scale  # type: ignore[no-any-return]


def _operate_in_float(layer: CompressedLayer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply the layer's operation after a Max that changes nothing.

    That stops ONNX Runtime from quantizing a float layer that it finds between two quantizers.
    """
    return _operate(layer, torch.maximum(x, torch.full((), torch.finfo(x.dtype).min)), weight, bias)


@torch.no_grad()
def deployable(model: nn.Module, example: Inputs, weight_storage: str = "portable") -> nn.Module:
    """Return a copy of the model with its batch norms folded, its weights as integers and its quantizers as ONNX's.

    `model` must be in float32 and on the CPU. In the copy, each layer's methods are replaced, on the instance, by
    functions of this module that read the stored weights.
    """
    require_choice("weight_storage", weight_storage, WEIGHT_STORAGE)
    runtime = runtime_of(model)
    plan = placement_of(model)  # the record of where the activation quantizers are, by their paths in the model

    def stored_activation(path: str, quantizer: ActivationQuantizer) -> nn.Module:
        # "tensors" lists the quantizers that round a tensor of the traced graph. If there are any, the input of every
        # other quantizer may be rounded already.
        requantizes = bool(plan["tensors"]) and path not in plan["tensors"].values()
        return StoredActivation(quantizer, requantizes=requantizes, zero_points=TARGETS[runtime].zero_points)

    def stored_weights(layer: CompressedLayer, deployed: Deployed) -> nn.Module:
        return StoredWeights(deployed, stored_weight_type(layer, weight_storage, runtime), layer)

    model = stored_copy(model, example, stored_activation, stored_weights)
    rounds_activations = any(isinstance(module, StoredActivation) for module in model.modules())
    guards_float_layers = rounds_activations and runtime == "cpu"  # whether they need `_operate_in_float`
    for layer in compressed_layers(model).values():
        if isinstance(layer, TABLES):
            vars(layer)["_run"] = partial(_look_up, layer)  # `_run` is the body of a compressed layer's forward
            continue
        is_quantized = layer.get_submodule("stored").weight_scale is not None
        has_groups = isinstance(layer.weight_quantizer, BlockQuantizer)
        # A layer is `exposed` if other code reads its weight, rather than calling the layer.
        may_get_integers = layer.exposed or layer.input_quantizer is not None
        on_integers = is_quantized and not has_groups and may_get_integers
        operate = _operate_in_float if guards_float_layers and not on_integers else _operate
        vars(layer)["operate"] = partial(operate, layer)
    return model
