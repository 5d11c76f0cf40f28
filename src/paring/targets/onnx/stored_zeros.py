"""Reading the zeros of pruned weights back from an ONNX file."""

from typing import Any

import numpy as np
import torch
from onnx import GraphProto
from onnx.numpy_helper import to_array
from onnx.reference import ReferenceEvaluator

from paring.graph.trees import NamedTensors
from paring.targets.onnx.float_layers import PREFIX

# The module `float_layers` adds these operators to repeat a group's zero point for each weight in the group. The names
# of their outputs start with `PREFIX`.
_SPREADING = ("Range", "Div", "Gather")


def nonzeros_in(graph: GraphProto) -> NamedTensors:
    """Return where each matrix or kernel in the file differs from its zero point.

    The zero point is the stored integer that stands for 0. It is usually an input of the weight's DequantizeLinear. A
    weight that is turned into floats while the file loads goes through `Sub(Cast(weight), zero_points)` instead, so the
    nodes that compute those zero points are evaluated here.
    """
    arrays: dict[str, Any] = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    nonzeros = {name: array != 0 for name, array in arrays.items() if array.ndim > 1}
    cast_from = {}  # the name of each Cast's input, by the name of its output
    transposed_from = {}  # the same for each Transpose
    for node in graph.node:
        if not node.input or not all(name in arrays for name in node.input):
            continue  # only a node whose inputs are all known constants can be evaluated
        source = node.input[0]
        result = node.output[0]
        operands = {name: arrays[name] for name in node.input}
        if node.op_type == "DequantizeLinear" and source in nonzeros:
            (weight,) = ReferenceEvaluator(node).run(None, operands)
            nonzeros[source] = weight != 0
        elif node.op_type == "Transpose" and result.startswith(PREFIX):  # of a weight that an embedding shares
            arrays[result] = arrays[source].T
            transposed_from[result] = source
        elif node.op_type == "DequantizeLinear" and source in transposed_from:
            (weight,) = ReferenceEvaluator(node).run(None, operands)
            nonzeros[transposed_from[source]] = np.transpose(weight) != 0
        elif node.op_type == "Cast":  # it changes only the type, so the same array stands for its result
            arrays[result] = arrays[source]
            cast_from[result] = source
        elif node.op_type == "Sub" and cast_from.get(source) in nonzeros:
            nonzeros[cast_from[source]] = arrays[source] != arrays[node.input[1]]  # the levels and the zero points
        elif node.op_type in _SPREADING and result.startswith(PREFIX):
            (arrays[result],) = ReferenceEvaluator(node).run(None, operands)
    return {name: torch.tensor(nonzero) for name, nonzero in nonzeros.items()}
