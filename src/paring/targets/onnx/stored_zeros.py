"""Reading the zeros of pruned weights back from an ONNX file."""

from typing import Any

import numpy as np
import torch
from onnx import GraphProto
from onnx.numpy_helper import to_array
from onnx.reference import ReferenceEvaluator

from paring.graph.trees import NamedTensors
from paring.targets.onnx.float_layers import PREFIX
from paring.targets.onnx.graph_edits import attributes_of

# The operators with which `float_layers` gives each weight its group's zero point, and their NumPy equivalents.
_SPREADING: dict[str, Any] = {"Range": np.arange, "Div": np.floor_divide, "Gather": np.take}


def nonzeros_in(graph: GraphProto) -> NamedTensors:
    """Return where each matrix or kernel in the file differs from its zero point.

    The zero point is usually an input of the weight's DequantizeLinear. If the weight is expanded while loading, the
    zero point is what a Sub takes from it after a Cast, so those nodes are evaluated here to find it.
    """
    arrays = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    nonzeros = {name: array != 0 for name, array in arrays.items() if array.ndim > 1}
    cast_from = {}
    for node in graph.node:
        if not node.input or not all(name in arrays for name in node.input):
            continue
        source = node.input[0]
        result = node.output[0]
        operands = [arrays[name] for name in node.input]
        if node.op_type == "DequantizeLinear" and source in nonzeros:
            (weight,) = ReferenceEvaluator(node).run(None, {name: arrays[name] for name in node.input})
            nonzeros[source] = weight != 0
        elif node.op_type == "Cast":
            arrays[result] = operands[0]
            cast_from[result] = source
        elif node.op_type == "Sub" and cast_from.get(source) in nonzeros:
            nonzeros[cast_from[source]] = np.not_equal(*operands)  # the levels and the zero points
        elif node.op_type in _SPREADING and result.startswith(PREFIX):
            arrays[result] = _SPREADING[node.op_type](*operands, **attributes_of(node))
    return {name: torch.tensor(nonzero) for name, nonzero in nonzeros.items()}
