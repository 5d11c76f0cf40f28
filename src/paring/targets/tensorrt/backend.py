"""TensorRT's rules for explicit quantization, checked on the graph. Paring does not run TensorRT itself."""

from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from paring.targets.onnx.backend import OnnxBackend
from paring.targets.onnx.engines import Engine
from paring.targets.onnx.graph_edits import attributes_of
from paring.targets.onnx.runtime import Session


def broken_rules(model: onnx.ModelProto) -> list[str]:
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    levels = {node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    transposed = {node.input[1] for node in model.graph.node if node.op_type == "ConvTranspose"}
    broken: dict[str, None] = {}
    for node in model.graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            broken |= {"only DequantizeLinear may take integer activations": None} if levels & set(node.input) else {}
            continue
        values, scale, zero = (constants.get(name) for name in [*node.input, ""][:3])
        types = [
            tensor.data_type for tensor in (zero, values if node.op_type == "DequantizeLinear" else None) if tensor
        ]
        steps = None if scale is None else numpy_helper.to_array(scale)
        rules = {
            "every quantized tensor must be int8": set(types) == {TensorProto.INT8},
            "every zero point must be 0": zero is None or not numpy_helper.to_array(zero).any(),
            "every scale must be a positive constant": steps is not None and bool(np.all(steps > 0)),
            "an activation must have one scale": values is not None or steps is None or steps.size == 1,
            "a weight's scales must run along its output channels": steps is None
            or steps.size == 1
            or attributes_of(node) == {"axis": int(node.output[0] in transposed)},
        }
        broken |= {rule: None for rule, holds in rules.items() if not holds}
    return list(broken)


class TensorRtBackend(OnnxBackend):
    engine = Engine(partial(Session, fused=False), "ONNX Runtime", broken_rules=broken_rules, packs=False)
