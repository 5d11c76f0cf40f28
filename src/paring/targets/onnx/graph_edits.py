"""Reading and editing an ONNX graph."""

import json
from collections import defaultdict
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.numpy_helper import from_array, to_array

from paring.system.files import PlainData

NamedNodes = dict[str, NodeProto]
"""Nodes, each by the name of its first output."""
QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_SMALL_CONSTANT = 1024  # equal constants with fewer values than this are stored once


class Additions:
    """Collects new nodes for a graph, with short names that start with `prefix`.

    A constant goes straight into the graph, and equal small constants are stored once. The nodes only gather in
    `nodes`, and the caller puts them into the graph.
    """

    def __init__(self, graph: GraphProto, prefix: str) -> None:
        self.graph = graph
        self.names = (f"{prefix}{number}" for number in count(1))
        self.nodes: list[NodeProto] = []
        self.known: dict[object, str] = {}  # the names of the values that can be used again, by what they hold

    def constant(self, values: Any, dtype: Any = None, name: str | None = None) -> str:
        """Add an initializer to the graph, and return its name."""
        array = np.asarray(values, dtype)
        may_be_shared = array.size < _SMALL_CONSTANT and not name
        # A new `object()` equals no other key, so a constant that may not be shared is always added.
        key = (array.dtype, array.shape, array.tobytes()) if may_be_shared else object()
        if key not in self.known:
            self.known[key] = name or next(self.names)
            self.graph.initializer.append(from_array(array, self.known[key]))
        return self.known[key]

    def node(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        """Add a node to `nodes`, and return the name of its output."""
        output = output or next(self.names)
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output


def attributes_of(node: NodeProto) -> PlainData:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def nodes_of(graph: GraphProto, *operators: str) -> NamedNodes:
    """Return the nodes that apply one of these operators."""
    return {node.output[0]: node for node in graph.node if node.op_type in operators}


def readers_in(graph: GraphProto) -> dict[str, list[NodeProto]]:
    """Return the nodes that read each value. A node is listed once for each of its inputs that is this value."""
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    return readers


def initializers_of(graph: GraphProto) -> dict[str, TensorProto]:
    return {tensor.name: tensor for tensor in graph.initializer}


def constants_of(graph: GraphProto) -> dict[str, TensorProto]:
    """Return the initializers and the values of the Constant nodes, by name."""
    # A Constant's only attribute is its value, and ONNX keeps an attribute's tensor in the field `t`.
    return initializers_of(graph) | {name: node.attribute[0].t for name, node in nodes_of(graph, "Constant").items()}


def output_names_of(graph: GraphProto) -> set[str]:
    return {value.name for value in graph.output}


def has_subgraphs(graph: GraphProto) -> bool:
    """Return whether the graph has branches or loops, whose nodes may read any of its values by name."""
    # ONNX keeps an attribute's subgraph in the field `g`.
    return any(attribute.HasField("g") for node in graph.node for attribute in node.attribute)


def metadata_of(model: ModelProto) -> PlainData:
    """Return the entries of the model's metadata that are JSON, as Paring's are."""
    metadata = {}
    for entry in model.metadata_props:
        with suppress(ValueError, RecursionError):
            metadata[entry.key] = json.loads(entry.value)
    return metadata


def drop_unused_initializers(graph: GraphProto) -> None:
    """Delete the constants that no node reads, and that are no output of the graph."""
    if has_subgraphs(graph):  # `readers_in` does not see what their nodes read
        return
    used = readers_in(graph).keys() | output_names_of(graph)
    for index in reversed(range(len(graph.initializer))):  # backwards, since a deletion shifts the later ones
        if graph.initializer[index].name not in used:
            del graph.initializer[index]


def set_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """Replace the graph's nodes, and drop the constants that none of them uses."""
    del graph.node[:]  # this only takes them out of the graph, so those that are also in `nodes` stay valid
    graph.node.extend(nodes)
    drop_unused_initializers(graph)


def rename_values(graph: GraphProto, new_names: dict[str, str]) -> None:
    """Rename values wherever a node reads or writes them."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]


def bypass(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """Remove these nodes. Whatever read the output of one reads its first input instead."""
    sources = {node.output[0]: node.input[0] for node in nodes}
    kept = [node for node in graph.node if node.output[0] not in sources]
    rename_values(graph, sources)
    set_nodes(graph, kept)


def _swapped(tensor: TensorProto, name: str) -> TensorProto:
    """Return a copy of the tensor under this name, with its first two axes swapped."""
    return from_array(to_array(tensor).swapaxes(0, 1), name)


def store_conv_transpose_weights_swapped(graph: GraphProto) -> None:
    """Store each ConvTranspose's weight in the layout that the operator reads, and remove the Transpose before it.

    The chain `stored -> DequantizeLinear -> Transpose -> ConvTranspose` loses its Transpose, and the first two axes of
    `stored` are swapped instead. A float weight has no DequantizeLinear.
    """
    constants = initializers_of(graph)
    transposes = nodes_of(graph, "Transpose")
    dequantizers = nodes_of(graph, "DequantizeLinear")
    readers = readers_in(graph)
    removed = []
    for conv in nodes_of(graph, "ConvTranspose").values():
        transpose = transposes.pop(conv.input[1], None)  # popped, so that a weight used twice is swapped only once
        if transpose is None:
            continue
        weight = transpose.input[0]
        dequantizer = dequantizers.get(weight)
        # `grid` has the names of the scales and the zero points, and is empty for a float weight.
        stored, *grid = dequantizer.input if dequantizer else [weight]
        # Leave the weight alone if a part of it is computed, or if another node reads it too.
        if not {stored, *grid} <= constants.keys() or len(readers[weight]) > 1 or len(readers[stored]) > 1:
            continue
        removed.append(transpose)
        constants[stored].CopyFrom(_swapped(constants[stored], stored))
        if dequantizer is None:
            continue
        for index, name in enumerate(grid, 1):  # they follow the weight among the node's inputs
            if len(constants[name].dims) > 1:  # swap a copy, since other weights may share these scales or zero points
                dequantizer.input[index] = f"{name}.{len(removed)}"  # the count makes the name unique
                graph.initializer.append(_swapped(constants[name], dequantizer.input[index]))
        for attribute in dequantizer.attribute:
            if attribute.name == "axis":
                attribute.i = 1 - attribute.i  # axes 0 and 1 have changed places
    bypass(graph, removed)
