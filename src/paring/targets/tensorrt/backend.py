"""TensorRT's rules for explicit quantization, checked on the graph. Paring does not run TensorRT itself."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from onnx import GraphProto, TensorProto
from onnx.numpy_helper import to_array

from paring.errors import ParingError
from paring.targets.onnx.backend import OnnxBackend
from paring.targets.onnx.engines import Engine
from paring.targets.onnx.graph_edits import QUANTIZERS, attributes_of, initializers_of, nodes_of
from paring.targets.onnx.runtime import Session
from paring.targets.runner import Runner


def _violations(graph: GraphProto) -> Iterator[str]:
    """Yield a rule each time that a node breaks it."""
    constants = initializers_of(graph)
    integer_activations = set(nodes_of(graph, "QuantizeLinear"))  # the names of those nodes' outputs
    transposed_weights = {node.input[1] for node in nodes_of(graph, "ConvTranspose").values()}
    for node in graph.node:
        if node.op_type not in QUANTIZERS:
            if integer_activations.intersection(node.input):
                yield "only DequantizeLinear may take integer activations"
            continue
        # The node's inputs are a tensor, a scale and an optional zero point. Each is None here unless it is a constant.
        # So `weight` is None if the node quantizes an activation.
        weight = constants.get(node.input[0])
        scale = constants.get(node.input[1])
        zero_point = constants.get(node.input[2]) if len(node.input) > 2 else None
        integer_tensors = [zero_point, weight] if node.op_type == "DequantizeLinear" else [zero_point]
        if {tensor.data_type for tensor in integer_tensors if tensor} != {TensorProto.INT8}:
            yield "every quantized tensor must be int8"
        if zero_point and to_array(zero_point).any():
            yield "every zero point must be 0"
        if not scale or not (to_array(scale) > 0).all():
            yield "every scale must be a positive constant"
        if scale and to_array(scale).size != 1:
            if not weight:
                yield "an activation must have one scale"
            # A ConvTranspose's weight is [inputs, outputs, ...], and any other is [outputs, inputs, ...].
            output_axis = 1 if node.output[0] in transposed_weights else 0
            if attributes_of(node) != {"axis": output_axis}:
                yield "a weight's scales must run along its output channels"


def require_rules(graph: GraphProto) -> None:
    """Refuse a graph that breaks any of TensorRT's rules, and name each of those once."""
    if broken := dict.fromkeys(_violations(graph)):
        raise ParingError(f"the target would reject this file: {'; '.join(broken)}")


class TensorRtBackend(OnnxBackend):
    # ONNX Runtime stands in for TensorRT. To score the file, it runs each node as written, without fusing any.
    # `packs=False` says that TensorRT cannot load the operators that expand packed weights.
    engine = Engine(partial(Session, fused=False), "ONNX Runtime", finish=require_rules, packs=False)

    def limitation(self) -> str:
        return "TensorRT is not run here. The file will be scored in ONNX Runtime, and not timed for it."

    def open_to_time(self, path: Path, threads: int) -> Runner:
        return Session(path, threads=threads)  # with fused integer kernels, unlike the session that scores
