"""Keeping a runtime from fusing an operator with its quantizers, where its integer form gives wrong results."""

from collections.abc import Callable, Collection

import numpy as np
import onnx

from paring.targets.onnx.graph_edits import Additions, attributes_of, set_nodes

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


def _dequantized(graph: onnx.GraphProto) -> set[str]:
    constants = {tensor.name for tensor in graph.initializer}
    return {n.output[0] for n in graph.node if n.op_type == "DequantizeLinear" and n.input[0] not in constants}


def fusable_operators(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those that take a quantized activation, and so may run on integers."""
    dequantized = _dequantized(graph)
    return [node for node in graph.node if node.op_type not in _QUANTIZERS and dequantized.intersection(node.input)]


def known_to_be_wrong(graph: onnx.GraphProto) -> list[str]:
    """The outputs of averages whose last window may overhang, which ONNX Runtime's integer form miscounts."""
    pools = (node for node in fusable_operators(graph) if node.op_type == "AveragePool")
    return [node.output[0] for node in pools if attributes_of(node).get("ceil_mode")]


def leave_in_float(graph: onnx.GraphProto, outputs: Collection[str]) -> None:
    """Put a Max that changes nothing before the operators that give `outputs`. The values stay on their grids."""
    dequantized, new = _dequantized(graph), Additions(graph, f"f{len(graph.node)}_")
    for node in graph.node if outputs else ():
        for index, name in enumerate(node.input):
            if name in dequantized and node.output[0] in outputs:
                node.input[index] = new.node("Max", name, new.constant(np.finfo(np.float32).min, np.float32))
        new.nodes.append(node)
    if new.count:
        set_nodes(graph, new.nodes)


def fewest_needed(suspects: list[str], suffices: Callable[[list[str]], bool]) -> list[str] | None:
    """A subset of `suspects` that suffices and has none to spare, found by halving. None if all of them do not."""

    def needed(group: list[str], others: list[str]) -> list[str]:
        if suffices(others):
            return []
        if len(group) == 1:
            return group
        first, second = group[: len(group) // 2], group[len(group) // 2 :]
        kept = needed(first, others + second)
        return kept + needed(second, others + kept)

    return needed(suspects, []) if suspects and suffices(suspects) else None
