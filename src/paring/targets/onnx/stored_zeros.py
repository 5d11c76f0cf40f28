"""Reading the zeros of pruned weights back from an ONNX file."""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from paring.targets.onnx.float_layers import PREFIX
from paring.targets.onnx.graph_edits import attributes_of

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
