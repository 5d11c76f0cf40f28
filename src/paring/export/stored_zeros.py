"""Reading the zeros of pruned weights back from an exported file."""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from paring.export.float_layers import PREFIX
from paring.export.graph_edits import attributes_of
from paring.graph.weights import turned
from paring.layers.compressed import CompressedLayer, CompressedMatrix, compressed_layers, masked_layers
from paring.layers.recipe import recipe_of
from paring.sparsity.nm import check_sparsity

# What takes the zero points of groups to each of their weights.
_SPREADING: dict[str, Any] = {"Range": np.arange, "Div": np.floor_divide, "Gather": np.take}


def _zero_point(node: onnx.NodeProto, arrays: dict[str, Any], shape: tuple[int, ...]) -> Any:
    zero, layout = arrays[node.input[2]], attributes_of(node)
    axis = layout.get("axis", 1)
    if "block_size" in layout:
        return zero.repeat(layout["block_size"], axis).take(range(shape[axis]), axis)
    return zero.reshape(-1, *[1] * (len(shape) - 1 - axis))


def nonzeros_in(graph: onnx.GraphProto) -> dict[str, Tensor]:
    """Where each matrix or kernel in the file differs from its zero point."""
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zeros, casts = {}, dict[str, str]()
    weights = [name for name, array in arrays.items() if array.ndim > 1]
    for node in (node for node in graph.node if node.input and all(name in arrays for name in node.input)):
        given = [arrays[name] for name in node.input]
        if node.op_type == "DequantizeLinear" and len(given) > 2 and given[0].ndim > 1:
            zeros[node.input[0]] = _zero_point(node, arrays, given[0].shape)
        elif node.op_type == "Cast":
            arrays[node.output[0]], casts[node.output[0]] = given[0], node.input[0]
        elif node.op_type == "Sub" and node.input[0] in casts:
            zeros[casts[node.input[0]]] = given[1]
        elif node.op_type in _SPREADING and node.output[0].startswith(PREFIX):
            arrays[node.output[0]] = _SPREADING[node.op_type](*given, **attributes_of(node))
    return {name: torch.tensor(arrays[name] != zeros.get(name, 0)) for name in weights}


@torch.no_grad()
def _find(stored: dict[str, Tensor], name: str, layer: CompressedLayer) -> Tensor | None:
    """By name, or else by content: the exporter renames a weight that it transposes, or that equals another."""
    named = stored.get(f"{name}.weight".lstrip("."))
    if named is not None and not getattr(layer, "transposed", False):
        return named
    if (product := stored.get(f"{name}.weight.T".lstrip("."))) is not None:
        return product.T
    expected = (layer.deployed().weight != 0).cpu()
    layouts = [expected, turned(layer, expected), expected.mT]
    if any(found.equal(layout) for found in stored.values() for layout in layouts):
        return expected
    # ONNX orders a recurrent layer's gates otherwise, and joins its two directions. An attention's weight may be split.
    if isinstance(layer, CompressedMatrix | nn.MultiheadAttention):
        rows = {
            row.numpy().tobytes()
            for found in stored.values()
            if found.shape[-1] == expected.shape[-1] and found.shape[-2] in (len(expected), len(expected) // 3)
            for row in found.flatten(0, -2)
        }
        return expected if all(row.numpy().tobytes() in rows for row in expected) else None
    return None


def broken_patterns(model: nn.Module, stored: dict[str, Tensor]) -> list[str]:
    """The pruned layers for which the file holds no weight with the mask's zeros and the promised pattern."""
    broken = []
    for name, layer in masked_layers(model).items():
        assert layer.mask is not None
        nonzero, pattern = _find(stored, name, layer), recipe_of(model)["masks"][name]["pattern"]
        if nonzero is None or nonzero[~layer.mask.cpu()].any() or (pattern and not check_sparsity(nonzero, **pattern)):
            broken.append(name)
    return broken


def stored_sparsity(model: nn.Module, stored: dict[str, Tensor]) -> float:
    """The share of zeros in the file, among the weights that pruning targets; among all if there is no mask."""
    layers = masked_layers(model) or {n: m for n, m in compressed_layers(model).items() if m.twin is None}
    found = [_find(stored, name, layer) for name, layer in layers.items()]
    zeros = sum(int((~nonzero).sum()) for nonzero in found if nonzero is not None)
    return zeros / max(sum(layer.raw_weight.numel() for layer in layers.values()), 1)
