"""The operators by which a graph tells XNNPACK's partitioner what runs on integers.

A value is stored as a "level", an integer from which it comes back as (level - zero point) * scale. XNNPACK computes an
operator on integers if it finds the operator between a dequantization and a quantization.
"""

import torch
import torch.ao.quantization.fx._decomposed  # registers the operators below
from torch import Tensor

_ops = torch.ops.quantized_decomposed
QUANTIZE = _ops.quantize_per_tensor.default
DEQUANTIZE = _ops.dequantize_per_tensor.default
DEQUANTIZE_CHANNELS = _ops.dequantize_per_channel.default
DEQUANTIZE_GROUPS = _ops.dequantize_per_channel_group.default
LOWEST = -128  # XNNPACK's activations are int8
_INT8 = LOWEST, 127, torch.int8


def rounded(x: Tensor, scale: float, zero_point: int) -> Tensor:
    """Round `x` to a fixed grid of 256 levels, and return it as floats again."""
    levels = QUANTIZE(x, scale, zero_point, *_INT8)
    return DEQUANTIZE(levels, scale, zero_point, *_INT8)  # type: ignore[no-any-return]


def rounded_at_run_time(x: Tensor) -> Tensor:
    """Mark `x` as the input of a layer that rounds it by itself.

    The operators speak of one range for the whole tensor. But XNNPACK takes one for each row of a linear layer's input,
    for each pixel of a 1 x 1 conv's, and for each image of another conv's. `layers.dynamic_inputs` simulates that.
    """
    scale, zero_point = _ops.choose_qparams.tensor(x, LOWEST, 127, torch.finfo(torch.float32).eps, torch.int8)
    levels = _ops.quantize_per_tensor.tensor(x, scale, zero_point, *_INT8)
    return _ops.dequantize_per_tensor.tensor(levels, scale, zero_point, *_INT8)  # type: ignore[no-any-return]
