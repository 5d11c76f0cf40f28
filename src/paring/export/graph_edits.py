"""Reading and editing an ONNX graph."""

import json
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
