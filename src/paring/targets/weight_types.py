"""The integer type in which a layer's weights are stored, so that its kernel is right on every processor."""

import torch
from torch import nn

from paring.layers.compressed import CompressedLayer
from paring.layers.grids import never_saturates
from paring.layers.quantizers.groups import BlockQuantizer

_LARGEST_INT16 = 32767


def stored_weight_type(layer: CompressedLayer, source: nn.Module | None, storage: str, runtime: str) -> torch.dtype:
    """Return the type in which the file stores the layer's weights. `source` is the quantizer of its input.

    Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits, and saturates. uint8 weights avoid it.
    """
    if layer.weight_quantizer is None or layer.weight_quantizer.bits > 8:
        return torch.int16
    if not (source or layer.exposed) or layer.float_bias:  # no integer product, or none on x86
        return torch.int8
    if never_saturates(layer):
        return torch.int8
    low, high = getattr(source, "bounds", (0, 255))
    largest_pair = 2 * (high - low) * layer.weight_quantizer.bounds[1]
    if largest_pair <= _LARGEST_INT16 or storage != "portable":
        return torch.int8
    if getattr(layer, "transposed", False):  # ONNX Runtime has no integer kernel, and OpenVINO misreads uint8
        return torch.int8 if runtime == "cpu" else torch.int16
    return torch.uint8


def integer_weight_type(layer: CompressedLayer) -> str:
    """Return the type of the weight in the layer's integer kernel, or `float32` if it has none."""
    weights = layer.weight_quantizer
    source = layer.input_quantizer
    if weights is None or source is None or isinstance(weights, BlockQuantizer) or max(weights.bits, source.bits) > 8:
        return "float32"
    return "uint8" if stored_weight_type(layer, source, "portable", "cpu") == torch.uint8 else "int8"
