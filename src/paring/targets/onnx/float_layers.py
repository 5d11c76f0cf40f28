"""Making ONNX Runtime fast on layers that store integer weights but compute in float.

As exported, such a weight passes through a DequantizeLinear, which ONNX Runtime runs again on every call. This module
rewrites each of these weights in one of two ways:

- The weight of a linear layer is stored transposed, as [inputs, outputs]. The runtime then fuses the DequantizeLinear
  and the product into its `MatMulNBits` kernel, which reads the integers directly. A weight that an embedding shares
  is stored once, as it is, and the runtime transposes it while it loads the file.
- Any other weight is dequantized by Cast and Mul, which the runtime computes only once, while it loads the file.

A small matrix that needs more than 4 bits also goes the second way. `MatMulNBits` is slower than a float product there,
and would save too little memory to make up for it.

The export puts a Max before a float layer to keep the runtime from quantizing it. Needless ones are removed here.
"""

from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper
from onnx.numpy_helper import to_array

from paring.targets.onnx.float_operators import LOWEST_FLOAT
from paring.targets.onnx.graph_edits import (
    Additions,
    attributes_of,
    bypass,
    constants_of,
    initializers_of,
    nodes_of,
    output_names_of,
    readers_in,
    set_nodes,
)

PREFIX = "w_"
"""The names of the values that this module adds start with this."""
_LARGE_MATRIX = 2**17  # from this many weights on, reading fewer bytes makes a product faster
_FUSABLE_BLOCKS = (None, 16, 32, 64, 128, 256)  # the block sizes for MatMulNBits. None is one scale for each output
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_ARITHMETIC = (*_LAYERS, "Add", "Mul", "Relu", "Clip", "HardSwish", "Sigmoid", "Gelu", "GlobalAveragePool")
_REARRANGING = ("Slice", "Gather", "Unsqueeze")  # these read the weight of a recurrent layer or an embedding


def _expand_while_loading(new: Additions, node: NodeProto, weight: Any, scale: Any, zero: Any) -> None:
    """Write the DequantizeLinear `node` as Cast, Sub and Mul, which the runtime folds into a constant.

    `new` collects the new nodes. `weight`, `scale` and `zero` are the node's integers, scales and zero points.
    """
    block = attributes_of(node).get("block_size")  # how many input channels share a scale, or None
    axis = attributes_of(node).get("axis", 1)

    def for_each_weight(values: Any) -> str:
        """Add scales or zero points as floats, in a shape that broadcasts over the weight."""
        if not block:  # they run along `axis`, so they get a length of 1 for each later axis
            values = values.reshape(-1, *[1] * (weight.ndim - 1 - axis))
        name = new.constant(values)
        if values.dtype != np.float32:
            name = new.node("Cast", name, to=TensorProto.FLOAT)
        if not block:
            return name
        # Give each input channel the value of its block: channel i takes entry i // block.
        channels = new.node("Range", *(new.constant(value, np.int32) for value in (0, weight.shape[axis], 1)))
        return new.node("Gather", name, new.node("Div", channels, new.constant(block, np.int32)), axis=axis)

    levels = new.node("Cast", node.input[0], to=TensorProto.FLOAT)
    if zero.any():
        levels = new.node("Sub", levels, for_each_weight(zero))
    new.node("Mul", levels, for_each_weight(scale), output=node.output[0])


def _fits_four_bits(weight: Any, zero: Any) -> bool:
    highest = 7 if weight.dtype == np.int8 else 15  # four bits hold -8 to 7 if they are signed, and else 0 to 15
    return bool(min(weight.min(), zero.min()) >= -8 and max(weight.max(), zero.max()) <= highest)


def _write_transposed(new: Additions, node: NodeProto, weight: Any, scale: Any, zero: Any, *, is_shared: bool) -> None:
    """Write the DequantizeLinear `node` with its weight as [inputs, outputs], and in four bits if the levels fit.

    If the weight `is_shared`, other nodes read its integers too, and so they stay as they are stored.
    """
    signed = weight.dtype == np.int8
    dtype = None  # which keeps the arrays' own type
    if is_shared:
        levels = new.node("Transpose", node.input[0])
    else:
        if _fits_four_bits(weight, zero):
            dtype = helper.tensor_dtype_to_np_dtype(TensorProto.INT4 if signed else TensorProto.UINT4)
        levels = new.constant(weight.T, dtype, f"{node.input[0]}.T")
    inputs = [levels, new.constant(scale.T)]
    if not signed:  # a signed weight's zero points are 0, which is the default
        inputs.append(new.constant(zero.T, dtype))
    block = attributes_of(node).get("block_size")  # ONNX leaves out an attribute that is None
    # In the transposed weight, blocks run along the inputs (axis 0), and scales for each output along axis 1.
    new.node("DequantizeLinear", *inputs, output=node.output[0], axis=0 if block else 1, block_size=block)


def _is_plain_product(node: NodeProto) -> bool:
    """Return whether the node is a Gemm that computes `x @ weight.T + bias`, as a linear layer does."""
    attributes = {"transA": 0, "alpha": 1.0, "beta": 1.0} | attributes_of(node)  # with ONNX's defaults filled in
    return node.op_type == "Gemm" and attributes == {"transA": 0, "transB": 1, "alpha": 1.0, "beta": 1.0}


def _drop_needless_guards(graph: GraphProto) -> None:
    """Remove the guards that are not needed, since each costs a pass over its tensor and two changes of layout.

    A guard is a Max that changes no value, and keeps the runtime from quantizing the float layer after it. It is not
    needed where no integers could reach that layer anyway.
    """
    constants = constants_of(graph)
    # The values that are sure to stay float: the inputs and the results of arithmetic, unless something quantizes them.
    floats = {value.name for value in graph.input} | nodes_of(graph, *_ARITHMETIC).keys()
    floats -= {node.input[0] for node in nodes_of(graph, "QuantizeLinear").values()}
    needless = []
    for result, node in nodes_of(graph, "Max").items():
        bound = constants.get(node.input[1])  # the exporters give each Max two inputs
        is_guard = bound is not None and to_array(bound).tolist() == LOWEST_FLOAT
        if is_guard and node.input[0] in floats and result not in output_names_of(graph):
            needless.append(node)
    bypass(graph, needless)


def _add_matmul(new: Additions, gemm: NodeProto, readers: list[NodeProto]) -> None:
    """Write a Gemm whose weight has been transposed as a MatMul. `readers` are the nodes that read its result."""
    x, weight, *bias = gemm.input
    # The runtime makes no `MatMulNBits` of a product that it can fuse with a bias or a ReLU. So a Sum adds the
    # bias, and without a bias, a Sum of the product alone keeps it apart from such an activation.
    if bias or any(reader.op_type in ("Relu", "Clip") for reader in readers):
        new.node("Sum", new.node("MatMul", x, weight), *bias, output=gemm.output[0])
    else:
        new.node("MatMul", x, weight, output=gemm.output[0])


def speed_up_float_layers(graph: GraphProto) -> None:
    """Rewrite each integer weight that only float layers use, so that it is not dequantized on every call."""
    _drop_needless_guards(graph)
    constants = initializers_of(graph)
    dequantized = nodes_of(graph, "DequantizeLinear")
    users = readers_in(graph)  # the nodes that read each value, by the value's name

    def takes_floats(user: NodeProto) -> bool:
        """Return whether this node, which reads a dequantized weight, computes in float."""
        if user.op_type in ("Transpose", "Cast"):  # these appear where a parent module uses the weight directly
            return all(map(takes_floats, users[user.output[0]]))
        # A layer computes on integers only if its other input, the activation, comes from a DequantizeLinear too.
        return user.op_type in _REARRANGING or (user.op_type in _LAYERS and user.input[0] not in dequantized)

    new = Additions(graph, PREFIX)
    transposed = set()
    for node in graph.node:
        readers = users[node.output[0]]
        # A DequantizeLinear's three inputs are the integers, the scales and the zero points.
        dequantizes_constant = (
            node.op_type == "DequantizeLinear" and len(node.input) == 3 and set(node.input) <= constants.keys()
        )
        # A constant with only one axis is a bias, and is left as it is.
        if dequantizes_constant and all(map(takes_floats, readers)) and len(constants[node.input[0]].dims) > 1:
            weight, scale, zero = (to_array(constants[name]) for name in node.input)
            # MatMulNBits needs integers of at most 8 bits, and scales for each output or block, not one for the tensor.
            block = attributes_of(node).get("block_size")
            fusable = weight.itemsize == 1 and scale.ndim > 0 and block in _FUSABLE_BLOCKS
            is_worth_fusing = weight.size >= _LARGE_MATRIX or _fits_four_bits(weight, zero)
            # Transposing is safe only if linear layers alone use the dequantized weight.
            if fusable and is_worth_fusing and all(map(_is_plain_product, readers)):
                _write_transposed(new, node, weight, scale, zero, is_shared=len(users[node.input[0]]) > 1)
                transposed.add(node.output[0])
            else:
                _expand_while_loading(new, node, weight, scale, zero)
        elif node.op_type == "Gemm" and node.input[1] in transposed:
            _add_matmul(new, node, readers)
        else:
            new.nodes.append(node)
    set_nodes(graph, new.nodes)
