"""Making a copy of a compressed model that holds Paring's integers and scales, in the forms that XNNPACK takes.

Some tensors have "factors", one for each channel, by which the graph carries them divided. `targets.stored_model` sees
to that, and puts the modules of this file in place of the model's quantizers and weights.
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
from paring.targets.executorch.operators import DEQUANTIZE_CHANNELS, DEQUANTIZE_GROUPS, LOWEST, rounded
from paring.targets.stored_model import stored_copy

_PACKED_LEVELS = (-8, 7)  # XNNPACK stores two weights in a byte if their levels are said to lie in this range
_BYTE_LEVELS = (-127, 127)


class StoredActivation(nn.Module):
    """An activation quantizer with a fixed grid, and the SiLU, hard-swish or hard sigmoid that it may stand for.

    A ReLU needs no operator, since an unsigned grid clips in the same way.
    """

    factors: Tensor | None
    inverse_factors: Tensor

    def __init__(self, quantizer: ActivationQuantizer) -> None:
        super().__init__()
        self.scale = float(quantizer.scale())
        self.zero_point = LOWEST - quantizer.bounds[0]
        self.function = quantizer.function
        undoes_factors = self.function is not None and quantizer.has_factors
        self.register_buffer("factors", quantizer.factors.clone() if undoes_factors else None)
        if undoes_factors:
            self.register_buffer("inverse_factors", quantizer.factors.reciprocal())

    def _activated(self, x: Tensor) -> Tensor:
        """Apply the activation function. XNNPACK turns it into one look-up table, unless the channels have factors."""
        assert self.function is not None
        if self.factors is None:
            if self.function == "silu":  # the table is made only if the gate is rounded
                return x * rounded(x.sigmoid(), 1 / GATE_LEVELS, LOWEST)
            return FUNCTIONS[self.function](x)
        undivided = x * along_channels(self.factors, x)
        if self.function == "silu":
            return x * undivided.sigmoid()
        return F.hardswish(undivided) * along_channels(self.inverse_factors, x)

    def forward(self, x: Tensor) -> Tensor:
        return self.restate(x if self.function is None else self._activated(x))

    def restate(self, x: Tensor) -> Tensor:
        """Round values that are on the grid already, so that the runtime runs the next operator on integers."""
        return rounded(x, self.scale, self.zero_point)


class _DynamicInput(nn.Module):
    """Stands for a `DynamicQuantizer`. Its copy hides any fixed grid before it, which rules the static kernel out."""

    def forward(self, x: Tensor) -> Tensor:
        return x.clone()  # `integer_layers` removes the copy again


def _stored_activation(path: str, quantizer: ActivationQuantizer) -> nn.Module:
    if isinstance(quantizer, DynamicQuantizer):
        return _DynamicInput()
    if quantizer.bits != 8 or quantizer.rule == "abs_max":
        raise ParingError(f"ExecuTorch needs activations of 8 bits with a stored range, which {path} does not have")
    return StoredActivation(quantizer)


class StoredWeights(nn.Module):
    """A layer's weight as levels and scales, and its bias. It takes the place of the layer's `deployed` method.

    The bias stays float. Where XNNPACK holds it as int32, it lies on that grid already.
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
            is_symmetric = quantizer.bounds[0] < 0
            if quantizer.bits > 8 or not is_symmetric or (self.group_size or 0) % GROUP_MULTIPLE:
                raise ParingError(
                    f"ExecuTorch needs symmetric weights of at most 8 bits, in groups of a multiple of {GROUP_MULTIPLE}"
                )
            if self.group_size:
                steps = spread(scales, self.group_size, weight.shape[1])
            else:
                scales = scales.expand(len(weight))  # one scale for the whole weight is repeated for each channel
                steps = per_row(scales, weight)
            weight = (weight / steps).round().to(torch.int8)
            self.is_packed = quantizer.bits <= PACKED_BITS and weight.dim() == 2 and weight.shape[1] % 2 == 0
            self.register_buffer("zero_points", torch.zeros(scales.shape, dtype=torch.int64))
        for name, tensor in {"weight": weight, "scales": scales, "bias": bias}.items():
            self.register_buffer(
                name, None if tensor is None else tensor.detach().clone(memory_format=torch.contiguous_format)
            )

    def forward(self, *, observe: bool = False) -> Deployed:
        """Return the weight and the bias as floats. `observe` is ignored, and is there since `deployed` takes it."""
        if self.scales is None:
            return Deployed(self.weight, self.bias)
        grid = self.weight, self.scales, self.zero_points
        levels = _PACKED_LEVELS if self.is_packed else _BYTE_LEVELS
        if self.group_size:
            return Deployed(DEQUANTIZE_GROUPS(*grid, *levels, torch.int8, self.group_size, torch.float32), self.bias)
        return Deployed(DEQUANTIZE_CHANNELS(*grid, 0, *levels, torch.int8), self.bias)


class StoredTable(nn.Module):
    """A quantized embedding. It needs only the operators that every build of ExecuTorch has.

    Narrow levels are stored two in a byte: the first half of a row in the low bits, and the second half in the high.
    """

    levels: Tensor
    scales: Tensor

    def __init__(self, stored: Any) -> None:
        super().__init__()
        self.is_packed = stored.is_packed
        self.groups = stored.scales[0].numel()  # in each row
        levels = stored.weight
        if self.is_packed:
            low, high = (levels - _PACKED_LEVELS[0]).to(torch.uint8).chunk(2, 1)
            levels = low + 16 * high
        scales = stored.scales.reshape(len(levels), self.groups)
        self.register_buffer("levels", levels)
        self.register_buffer("scales", scales.bfloat16() if stored.group_size else scales)

    def forward(self, indices: Tensor) -> Tensor:
        """Look the rows up, and dequantize only those."""
        rows = F.embedding(indices, self.levels).float()
        if self.is_packed:
            high = (rows * (1 / 16)).floor()
            rows = torch.cat([rows - 16.0 * high, high], -1) + float(_PACKED_LEVELS[0])
        scales = F.embedding(indices, self.scales).float()
        if self.groups == 1:
            return rows * scales
        return (rows.unflatten(-1, (self.groups, -1)) * scales[..., None]).flatten(-2)


def _transposed_conv(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a transposed conv with its levels in torch's own layout, in which the output channels are on axis 1."""
    stored = layer.stored
    weight = DEQUANTIZE_CHANNELS(layer.levels, stored.scales, stored.zero_points, 1, *_BYTE_LEVELS, torch.int8)
    convolve = getattr(F, f"conv_transpose{len(layer.kernel_size)}d")
    return convolve(x, weight, bias, layer.stride, layer.padding, layer.output_padding, 1, layer.dilation)  # type: ignore[no-any-return]


def deployable(model: nn.Module, example: Inputs) -> nn.Module:
    """Return a copy of the model with its batch norms folded and its weights as integers.

    `model` must be in float32 and on the CPU.
    """
    model = stored_copy(model, example, _stored_activation, StoredWeights)
    for layer in compressed_layers(model).values():
        stored: Any = layer.stored
        if stored.scales is None:
            continue
        if isinstance(layer, TABLES):
            layer.table = StoredTable(stored)
            vars(layer)["_run"] = layer.table  # `_run` is the body of a compressed layer's forward
        elif isinstance(layer, _ConvNd) and layer.transposed and layer.groups == 1:
            layer.register_buffer("levels", transposed_if_needed(layer, stored.weight).contiguous())
            vars(layer)["operate"] = partial(_transposed_conv, layer)
    return model
