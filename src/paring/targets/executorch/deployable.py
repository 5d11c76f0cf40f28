"""Making a copy of a compressed model that holds Paring's integers and scales, in the forms that XNNPACK takes.

A value is stored as a "level", an integer from which it comes back as (level - zero point) * scale. The values that can
be stored so are the "grid".

Some tensors have "factors", one for each channel, which even out the channels' ranges. The graph carries such a tensor
divided by its factors. `targets.stored_model` does that division, and puts the modules of this file in place of the
model's quantizers and weights.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from paring.errors import ParingError
from paring.graph.inputs import Inputs
from paring.graph.weights import TABLES, per_row, transposed_if_needed
from paring.layers.compressed import CompressedLayer, Deployed, compressed_layers
from paring.layers.quantizers.dynamic import DynamicQuantizer
from paring.layers.quantizers.gates import FUNCTIONS, GATE_LEVELS, along_channels
from paring.layers.quantizers.groups import BlockQuantizer, spread
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.targets.executorch import GROUP_MULTIPLE, PACKED_BITS
from paring.targets.executorch.operators import DEQUANTIZE_CHANNELS, DEQUANTIZE_GROUPS, LOWEST_LEVEL, rounded
from paring.targets.stored_model import stored_copy

# A weight's dequantization declares its lowest and highest level. With the first pair, XNNPACK packs two weights into
# each byte. With the second, each weight takes a byte.
_PACKED_LEVELS = (-8, 7)
_BYTE_LEVELS = (-127, 127)


class StoredActivation(nn.Module):
    """An activation quantizer with a fixed grid, as the file has it: a quantization followed by a dequantization.

    If the quantizer also computes the SiLU, hard-swish or hard sigmoid before it, `function` names that. A ReLU needs
    no operator, since a grid that starts at zero clips in the same way.
    """

    factors: Tensor | None  # set only if `function` needs them, to get the undivided values
    inverse_factors: Tensor

    def __init__(self, quantizer: ActivationQuantizer) -> None:
        super().__init__()
        self.scale = float(quantizer.scale())
        # `bounds` are the grid's ends, in steps from zero. This zero point puts the lower end at int8's lowest level.
        self.zero_point = LOWEST_LEVEL - quantizer.bounds[0]
        self.function = quantizer.function
        undoes_factors = self.function is not None and quantizer.has_factors
        self.register_buffer("factors", quantizer.factors.clone() if undoes_factors else None)
        if undoes_factors:
            self.register_buffer("inverse_factors", quantizer.factors.reciprocal())

    def _activated(self, x: Tensor) -> Tensor:
        """Apply the activation function. XNNPACK turns it into one look-up table, unless the channels have factors.

        With factors, `x` and the result are both divided by them, but the function must see the undivided values.
        """
        assert self.function is not None
        if self.factors is None:
            if self.function == "silu":  # XNNPACK makes the look-up table only if the sigmoid is rounded too
                return x * rounded(x.sigmoid(), scale=1 / GATE_LEVELS, zero_point=LOWEST_LEVEL)
            return FUNCTIONS[self.function](x)
        undivided = x * along_channels(self.factors, x)
        if self.function == "silu":
            return x * undivided.sigmoid()  # `x` is divided already, and so the product is too
        return F.hardswish(undivided) * along_channels(self.inverse_factors, x)

    def forward(self, x: Tensor) -> Tensor:
        if self.function is not None:
            x = self._activated(x)
        return rounded(x, self.scale, self.zero_point)

    def restate(self, x: Tensor) -> Tensor:
        """State again that `x` is on this grid, after an operator that only moves values, such as a reshape.

        The model's graph calls this method by its name. The rounding changes no value, but without it XNNPACK would
        not run the next operator on integers.
        """
        return rounded(x, self.scale, self.zero_point)


class _StaticKernelBlocker(nn.Module):
    """Replaces a `DynamicQuantizer`, and keeps the layer after it from getting the kernel for fixed grids.

    It rounds nothing, since that layer's kernel will round its own input at run time. But `choose_kernels` prefers the
    static kernel if a layer's input comes straight from a fixed grid, and training has not simulated that kernel here.
    So this module puts a clone between any such grid and the layer.
    """

    def forward(self, x: Tensor) -> Tensor:
        return x.clone()  # `choose_kernels` removes the clone once it has chosen


def _stored_activation(path: str, quantizer: ActivationQuantizer) -> nn.Module:
    """Return the module that replaces the quantizer at this `path` in the model."""
    if isinstance(quantizer, DynamicQuantizer):
        return _StaticKernelBlocker()
    has_stored_range = quantizer.rule != "abs_max"  # that rule takes the range from each input
    if quantizer.bits != 8 or not has_stored_range:
        raise ParingError(f"ExecuTorch needs activations of 8 bits with a stored range, which {path} does not have")
    return StoredActivation(quantizer)


class StoredWeights(nn.Module):
    """A layer's weight as levels and scales, and its bias. It takes the place of the layer's `deployed` method.

    If the layer is not quantized, `weight` holds floats, and `scales` is None. The bias always stays float. Where
    XNNPACK converts it to int32, that loses nothing, since the layer has rounded it to the same grid already.
    """

    weight: Tensor
    scales: Tensor | None
    zero_points: Tensor
    bias: Tensor | None

    def __init__(self, layer: CompressedLayer, deployed: Deployed) -> None:
        super().__init__()
        weight, bias, scales, _ = deployed
        quantizer = layer.weight_quantizer
        self.group_size = quantizer.size if isinstance(quantizer, BlockQuantizer) else None
        if quantizer is not None and scales is not None:
            is_symmetric = quantizer.bounds[0] < 0  # with zero points, the levels would start at 0
            groups_fit = self.group_size is None or self.group_size % GROUP_MULTIPLE == 0
            if quantizer.bits > 8 or not is_symmetric or not groups_fit:
                raise ParingError(
                    f"ExecuTorch needs symmetric weights of at most 8 bits, in groups of a multiple of {GROUP_MULTIPLE}"
                )
            if self.group_size:
                scale_of_each_weight = spread(scales, self.group_size, weight.shape[1])
            else:
                scales = scales.expand(len(weight))  # one scale for the whole weight is repeated for each channel
                scale_of_each_weight = per_row(scales, weight)
            weight = (weight / scale_of_each_weight).round().to(torch.int8)
            has_rows_of_even_length = weight.dim() == 2 and weight.shape[1] % 2 == 0
            self.is_packed = quantizer.bits <= PACKED_BITS and has_rows_of_even_length  # two weights share a byte
            self.register_buffer("zero_points", torch.zeros(scales.shape, dtype=torch.int64))
        for name, tensor in {"weight": weight, "scales": scales, "bias": bias}.items():
            self.register_buffer(
                name, None if tensor is None else tensor.detach().clone(memory_format=torch.contiguous_format)
            )

    def forward(self, *, observe: bool = False) -> Deployed:
        """Return the weight and the bias as floats. `observe` is ignored, and is there since `deployed` takes it."""
        if self.scales is None:
            return Deployed(self.weight, self.bias)
        tensors = self.weight, self.scales, self.zero_points
        lowest, highest = _PACKED_LEVELS if self.is_packed else _BYTE_LEVELS
        if self.group_size:
            weight = DEQUANTIZE_GROUPS(*tensors, lowest, highest, torch.int8, self.group_size, torch.float32)
        else:
            channel_axis = 0
            weight = DEQUANTIZE_CHANNELS(*tensors, channel_axis, lowest, highest, torch.int8)
        return Deployed(weight, self.bias)


class StoredTable(nn.Module):
    """A quantized embedding, made from its `StoredWeights`. It uses only operators that every ExecuTorch build has.

    Packed levels are shifted to run from 0 to 15, and each byte holds two of them as `low + 16 * high`. The first half
    of a row gives the `low` levels, and the second half gives the `high` ones.
    """

    levels: Tensor
    scales: Tensor

    def __init__(self, stored: Any) -> None:
        super().__init__()
        self.is_packed = stored.is_packed
        self.groups_per_row = stored.scales[0].numel()
        levels = stored.weight
        if self.is_packed:
            unsigned = (levels - _PACKED_LEVELS[0]).to(torch.uint8)
            low, high = unsigned.chunk(2, dim=1)
            levels = low + 16 * high
        scales = stored.scales.reshape(len(levels), self.groups_per_row)
        self.register_buffer("levels", levels)
        # The quantizer has rounded the groups' scales to bfloat16 already, as the target's `group_scales` asks.
        self.register_buffer("scales", scales.bfloat16() if stored.group_size else scales)

    def forward(self, indices: Tensor) -> Tensor:
        """Look the rows up, and dequantize only those."""
        rows = F.embedding(indices, self.levels).float()
        if self.is_packed:  # split each byte into its two levels, and undo their shift
            high = (rows * (1 / 16)).floor()
            low = rows - 16.0 * high
            rows = torch.cat([low, high], -1) + float(_PACKED_LEVELS[0])
        scales = F.embedding(indices, self.scales).float()
        if self.groups_per_row == 1:
            return rows * scales
        groups: Tensor = rows.unflatten(-1, (self.groups_per_row, -1))  # [..., groups, weights of one group]
        return (groups * scales[..., None]).flatten(-2)


def _transposed_conv(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a transposed conv without groups, so that its weight's dequantization comes right before it.

    The given `weight` is ignored, since it has the output channels first, and would have to be transposed in the graph.
    `layer.levels` has the same weight in torch's own layout, in which the output channels come second.
    """
    stored = layer.stored
    output_axis = 1
    weight = DEQUANTIZE_CHANNELS(
        layer.levels, stored.scales, stored.zero_points, output_axis, *_BYTE_LEVELS, torch.int8
    )
    convolve = getattr(F, f"conv_transpose{len(layer.kernel_size)}d")
    groups = 1
    return convolve(x, weight, bias, layer.stride, layer.padding, layer.output_padding, groups, layer.dilation)  # type: ignore[no-any-return]


def deployable(model: nn.Module, example: Inputs) -> nn.Module:
    """Return a copy of the model with its batch norms folded and its weights as integers.

    `model` must be in float32 and on the CPU.
    """
    model = stored_copy(model, example, _stored_activation, StoredWeights)
    for layer in compressed_layers(model).values():
        stored: Any = layer.stored
        if stored.scales is None:  # the layer is not quantized
            continue
        # An entry in `vars(layer)` replaces that method for this layer alone. mypy refuses a plain assignment to it.
        if isinstance(layer, TABLES):  # an embedding
            layer.table = StoredTable(stored)
            vars(layer)["_run"] = layer.table  # `_run` is the body of a compressed layer's forward
        elif isinstance(layer, _ConvNd) and layer.transposed and layer.groups == 1:
            layer.register_buffer("levels", transposed_if_needed(layer, stored.weight).contiguous())
            vars(layer)["operate"] = partial(_transposed_conv, layer)  # `operate` is the conv itself
    return model
