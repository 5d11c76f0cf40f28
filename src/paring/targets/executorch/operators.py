"""The operators by which a graph tells XNNPACK's partitioner what runs on integers.

The partitioner is the step of the export that picks the parts of a graph that XNNPACK will run.

A value is stored as a "level", an integer from which it comes back as (level - zero point) * scale. The values that can
be stored so are the "grid". XNNPACK computes an operator on integers if it finds the operator between a dequantization
and a quantization.
"""

from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # registers the operators below
from torch import Tensor

_ops = torch.ops.quantized_decomposed
QUANTIZE = _ops.quantize_per_tensor.default
DEQUANTIZE = _ops.dequantize_per_tensor.default
DEQUANTIZE_CHANNELS = _ops.dequantize_per_channel.default
DEQUANTIZE_GROUPS = _ops.dequantize_per_channel_group.default
LOWEST_LEVEL = -128  # XNNPACK's activations are int8
_HIGHEST_LEVEL = 127
_INT8 = LOWEST_LEVEL, _HIGHEST_LEVEL, torch.int8  # the last three arguments of a quantization or a dequantization


def scale_of(node: Any) -> Any:
    """Return the scale that a graph's node quantizes or dequantizes with. It is the argument after the tensor."""
    return node.args[1]


def rounded(x: Tensor, scale: float, zero_point: int) -> Tensor:
    """Round `x` to a fixed grid of 256 levels, and return it as floats again."""
    levels = QUANTIZE(x, scale, zero_point, *_INT8)
    return DEQUANTIZE(levels, scale, zero_point, *_INT8)  # type: ignore[no-any-return]


def rounded_at_run_time(x: Tensor) -> Tensor:
    """Mark `x` as the input of a layer that rounds it by itself.

    As written, these operators find one range for the whole tensor, but XNNPACK takes them only as a mark. It finds a
    range for each row of a linear layer's input, for each pixel of a 1 x 1 conv's input, and for each image of any
    other conv's input. `layers.dynamic_inputs` simulates that.
    """
    least_scale = torch.finfo(torch.float32).eps
    scale, zero_point = _ops.choose_qparams.tensor(x, LOWEST_LEVEL, _HIGHEST_LEVEL, least_scale, torch.int8)
    levels = _ops.quantize_per_tensor.tensor(x, scale, zero_point, *_INT8)
    return _ops.dequantize_per_tensor.tensor(levels, scale, zero_point, *_INT8)  # type: ignore[no-any-return]
