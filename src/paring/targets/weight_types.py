"""The integer type in which a layer's weights are stored, so that its kernel is right on every processor."""

import torch

from paring.layers.compressed import CompressedLayer
from paring.layers.grids import never_saturates
from paring.layers.quantizers.groups import BlockQuantizer

_LARGEST_INT16 = 32767


def stored_weight_type(layer: CompressedLayer, storage: str, runtime: str) -> torch.dtype:
    """Return the type in which the file stores the layer's weights.

    `storage` is the setting `export.weight_storage`, and `runtime` is "cpu" if ONNX Runtime will run the file.

    An x86 processor without the VNNI instructions adds each pair of uint8 x int8 products in 16 bits, where the sum can
    saturate. Storing the weights as uint8 avoids that, so "portable" storage does it wherever the sum could be too
    large.
    """
    if layer.weight_quantizer is None or layer.weight_quantizer.bits > 8:
        return torch.int16
    input_quantizer = layer.input_quantizer
    # The weight of an `exposed` layer is also used by other code, whose input may be quantized.
    multiplies_floats = input_quantizer is None and not layer.exposed
    # A layer has a `float_bias` only for a target that runs on a GPU, and so not on x86.
    if multiplies_floats or layer.float_bias or never_saturates(layer):
        return torch.int8
    low, high = getattr(input_quantizer, "bounds", (0, 255))  # without a quantizer, assume all of uint8
    # A quantizer's `bounds` are its lowest and highest integer level.
    largest_pair_sum = 2 * (high - low) * layer.weight_quantizer.bounds[1]
    if largest_pair_sum <= _LARGEST_INT16 or storage != "portable":
        return torch.int8
    # For a transposed conv, ONNX Runtime (the runtime "cpu") has no integer kernel, and OpenVINO misreads uint8.
    if getattr(layer, "transposed", False):
        return torch.int8 if runtime == "cpu" else torch.int16
    return torch.uint8


def integer_weight_type(layer: CompressedLayer) -> str:
    """Return the type of the weight in the layer's integer kernel, or `float32` if it has none."""
    weight_quantizer = layer.weight_quantizer
    input_quantizer = layer.input_quantizer
    if (
        weight_quantizer is None
        or input_quantizer is None
        or isinstance(weight_quantizer, BlockQuantizer)
        or max(weight_quantizer.bits, input_quantizer.bits) > 8
    ):
        return "float32"
    return "uint8" if stored_weight_type(layer, storage="portable", runtime="cpu") == torch.uint8 else "int8"
