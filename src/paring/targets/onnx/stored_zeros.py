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
    """Return the zero points of a DequantizeLinear, to broadcast over a weight of this shape."""
    zero = arrays[node.input[2]]
    layout = attributes_of(node)
    axis = layout.get("axis", 1)
    if "block_size" in layout:
        return zero.repeat(layout["block_size"], axis).take(range(shape[axis]), axis)
    return zero.reshape(-1, *[1] * (len(shape) - 1 - axis))


def nonzeros_in(graph: onnx.GraphProto) -> dict[str, Tensor]:
    """Return where each matrix or kernel in the file differs from its zero point.

    That is an input of its DequantizeLinear, or is subtracted after a Cast if the weight is expanded while loading.
    """
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = [name for name, array in arrays.items() if array.ndim > 1]
    zero_points = {}
    cast_from = {}
    for node in graph.node:
        if not node.input or not all(name in arrays for name in node.input):
            continue
        source = node.input[0]
        result = node.output[0]
        given = [arrays[name] for name in node.input]
        if node.op_type == "DequantizeLinear" and len(given) > 2 and given[0].ndim > 1:
            zero_points[source] = _zero_point(node, arrays, given[0].shape)
        elif node.op_type == "Cast":
            arrays[result] = given[0]
            cast_from[result] = source
        elif node.op_type == "Sub" and source in cast_from:
            zero_points[cast_from[source]] = given[1]
        elif node.op_type in _SPREADING and result.startswith(PREFIX):
            arrays[result] = _SPREADING[node.op_type](*given, **attributes_of(node))
    return {name: torch.tensor(arrays[name] != zero_points.get(name, 0)) for name in weights}
