"""Reading and editing an ONNX graph."""

import json
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Additions:
    """New nodes, with short names that start with `prefix`. Equal small constants are stored once."""

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self.graph, self.prefix, self.count = graph, prefix, 0
        self.nodes: list[onnx.NodeProto] = []
        self.known: dict[object, str] = {}

    def _name(self) -> str:
        self.count += 1
        return f"{self.prefix}{self.count}"

    def constant(self, values: Any, dtype: Any = None, name: str | None = None) -> str:
        array = np.asarray(values, dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.size < 1024 and not name else object()
        if key not in self.known:
            self.known[key] = name or self._name()
            self.graph.initializer.append(numpy_helper.from_array(array, self.known[key]))
        return self.known[key]

    def node(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or self._name()
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def metadata_of(model: onnx.ModelProto) -> dict[str, Any]:
    """The entries that are JSON, as Paring's are."""
    found = {}
    for entry in model.metadata_props:
        with suppress(ValueError, RecursionError):
            found[entry.key] = json.loads(entry.value)
    return found


def set_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Replace the graph's nodes, and drop the constants that none of them uses."""
    used = {name for node in nodes for name in node.input} | {value.name for value in graph.output}
    nested = any(attribute.HasField("g") for node in nodes for attribute in node.attribute)
    fresh = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(fresh.node)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used and not nested:
            del graph.initializer[index]


def store_as_transposed_convs_read(graph: onnx.GraphProto) -> None:
    """Give the weight of each ConvTranspose that operator's own layout, in place of a Transpose before it."""
    constants, makers = {t.name: t for t in graph.initializer}, {node.output[0]: node for node in graph.node}
    uses = Counter(name for node in graph.node for name in node.input)
    turned: set[str] = set()
    for conv in [node for node in graph.node if node.op_type == "ConvTranspose"]:
        if (turn := makers.get(conv.input[1])) is None or turn.op_type != "Transpose":
            continue
        source = makers.get(turn.input[0])
        names = [turn.input[0]] if source is None else list(source.input) * (source.op_type == "DequantizeLinear")
        if not names or not set(names) <= constants.keys() or uses[turn.input[0]] > 1 or uses[names[0]] > 1:
            continue
        conv.input[1] = turn.input[0]
        if turn.output[0] in turned:
            continue
        turned.add(turn.output[0])
        for index, name in enumerate(names):
            if (array := numpy_helper.to_array(constants[name])).ndim > 1:
                swapped = numpy_helper.from_array(array.swapaxes(0, 1), f"{name}.{len(turned)}" if index else name)
                if source is not None and index:  # equal steps or zero points may serve other weights too
                    graph.initializer.append(swapped)
                    source.input[index] = swapped.name
                else:
                    constants[name].CopyFrom(swapped)
        for attribute in (a for a in ([] if source is None else source.attribute) if a.name == "axis"):
            attribute.i = 1 - attribute.i
    if turned:
        set_nodes(graph, [node for node in graph.node if node.output[0] not in turned])
