"""Integer weights of layers that compute in float, in the forms that ONNX Runtime runs fastest.

It would dequantize such a weight on every call. A matrix product becomes `MatMulNBits` if its weight is [K, N], and
any other weight is expanded once, while loading, if Cast and Mul do that. So are small matrices of whole bytes, which
save too little memory to make up for the slower kernel.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from paring.targets.onnx.graph_edits import Additions, attributes_of, set_nodes

PREFIX = "w_"
_LARGE = 2**17  # weights, from which reading fewer bytes makes a product faster
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_ARITHMETIC = (*_LAYERS, "Add", "Mul", "Relu", "Clip", "HardSwish", "Sigmoid", "Gelu", "GlobalAveragePool")
_REARRANGING = ("Slice", "Gather", "Unsqueeze")  # for a recurrent layer, or an embedding


def _expanded(new: Additions, node: onnx.NodeProto, arrays: list[Any]) -> None:
    weight, scale, zero = arrays
    block, axis = attributes_of(node).get("block_size"), attributes_of(node).get("axis", 1)

    def for_each_weight(values: Any) -> str:
        name = new.constant(values if block else values.reshape(-1, *[1] * (weight.ndim - 1 - axis)))
        name = name if values.dtype == np.float32 else new.node("Cast", name, to=TensorProto.FLOAT)
        if not block:
            return name
        inputs = new.node("Range", *(new.constant(value, np.int32) for value in (0, weight.shape[axis], 1)))
        return new.node("Gather", name, new.node("Div", inputs, new.constant(block, np.int32)), axis=axis)

    levels = new.node("Cast", node.input[0], to=TensorProto.FLOAT)
    levels = new.node("Sub", levels, for_each_weight(zero)) if zero.any() else levels
    new.node("Mul", levels, for_each_weight(scale), output=node.output[0])


def _fits_four_bits(arrays: list[Any]) -> bool:
    weight, _, zero = arrays
    highest = 7 if weight.dtype == np.int8 else 15
    return bool(min(weight.min(), zero.min()) >= -8 and max(weight.max(), zero.max()) <= highest)


def _transposed(new: Additions, node: onnx.NodeProto, arrays: list[Any]) -> None:
    weight, scale, zero = arrays
    signed, block, narrow = weight.dtype == np.int8, attributes_of(node).get("block_size"), _fits_four_bits(arrays)
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.INT4 if signed else TensorProto.UINT4) if narrow else None
    inputs = [new.constant(weight.T, dtype, f"{node.input[0]}.T"), new.constant(scale.T)]
    inputs += [] if signed else [new.constant(zero.T, dtype)]
    layout: dict[str, Any] = {"axis": 0, "block_size": block} if block else {"axis": 1}
    new.node("DequantizeLinear", *inputs, output=node.output[0], **layout)


def _is_plain_product(node: onnx.NodeProto) -> bool:
    usual = {"transA": 0, "transB": 0, "alpha": 1.0, "beta": 1.0}
    return node.op_type == "Gemm" and usual | attributes_of(node) == usual | {"transB": 1}


def _drop_idle_guards(graph: onnx.GraphProto) -> None:
    """Remove each Max that keeps a float layer from being quantized, where no integers could reach that layer anyway.

    It would take a pass over the tensor, and two changes of its layout.
    """
    values = {tensor.name: tensor for tensor in graph.initializer}
    values |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    floats = {value.name for value in graph.input} | {n.output[0] for n in graph.node if n.op_type in _ARITHMETIC}
    quantized = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    unguarded = {}
    for node in graph.node:
        floor = values.get(node.input[-1]) if node.op_type == "Max" and len(node.input) == 2 else None
        is_guard = floor is not None and numpy_helper.to_array(floor).tolist() == float(np.finfo(np.float32).min)
        if is_guard and node.input[0] in floats - quantized and all(node.output[0] != y.name for y in graph.output):
            unguarded[node.output[0]] = node.input[0]
    for node in graph.node:
        node.input[:] = [unguarded.get(name, name) for name in node.input]
    if unguarded:
        set_nodes(graph, [node for node in graph.node if node.output[0] not in unguarded])


def speed_up_float_layers(graph: onnx.GraphProto) -> None:
    _drop_idle_guards(graph)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    users = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            users[name].append(node)

    def takes_floats(user: onnx.NodeProto) -> bool:
        if user.op_type in ("Transpose", "Cast"):  # for a weight that a parent module multiplies by itself
            return all(map(takes_floats, users[user.output[0]]))
        return user.op_type in _REARRANGING or (user.op_type in _LAYERS and user.input[0] not in dequantized)

    new, products = Additions(graph, PREFIX), set()
    for node in graph.node:
        layers = users[node.output[0]]
        stored = node.op_type == "DequantizeLinear" and len(node.input) == 3 and set(node.input) <= constants.keys()
        if stored and all(map(takes_floats, layers)) and len(constants[node.input[0]].dims) > 1:
            arrays = [numpy_helper.to_array(constants[name]) for name in node.input]
            block = attributes_of(node).get("block_size", 16)
            fusable = arrays[0].itemsize == 1 and arrays[1].ndim and block in (16, 32, 64, 128, 256)
            pays = arrays[0].size >= _LARGE or _fits_four_bits(arrays)
            if fusable and pays and all(map(_is_plain_product, layers)) and len(users[node.input[0]]) == 1:
                _transposed(new, node, arrays)
                products.add(node.output[0])
            else:
                _expanded(new, node, arrays)
        elif node.op_type == "Gemm" and node.input[1] in products:
            product = new.node("MatMul", *node.input[:2], output=None if node.input[2:] else node.output[0])
            for bias in node.input[2:]:  # an Add would be fused with the product, and then with an activation
                new.node("Sum", product, bias, output=node.output[0])
        else:
            new.nodes.append(node)
    if new.count:
        set_nodes(graph, new.nodes)
