"""Keeping a runtime from fusing an operator with its quantizers, where its integer form gives wrong results."""

from collections.abc import Callable, Collection

import numpy as np
from onnx import GraphProto

from paring.targets.onnx.graph_edits import (
    QUANTIZERS,
    Additions,
    NamedNodes,
    attributes_of,
    initializers_of,
    nodes_of,
    set_nodes,
)

LOWEST_FLOAT = float(np.finfo(np.float32).min)
"""A Max with this changes no value, but keeps a runtime from fusing the operators on either side of it."""


def _quantized_activations(graph: GraphProto) -> set[str]:
    """Return the names of the outputs of the DequantizeLinear nodes, except for those of weights."""
    constants = initializers_of(graph)
    return {name for name, node in nodes_of(graph, "DequantizeLinear").items() if node.input[0] not in constants}


def fusable_operators(graph: GraphProto) -> NamedNodes:
    """Return the nodes that take a quantized activation, and so may run on integers."""
    quantized = _quantized_activations(graph)
    return {
        node.output[0]: node
        for node in graph.node
        if node.op_type not in QUANTIZERS and quantized.intersection(node.input)
    }


def known_to_be_wrong(graph: GraphProto) -> list[str]:
    """Return the outputs of the operators that ONNX Runtime is known to compute wrongly on integers.

    These are the average pools whose last window may overhang the input. The integer kernel miscounts that window.
    """
    return [
        name
        for name, node in fusable_operators(graph).items()
        if node.op_type == "AveragePool" and attributes_of(node).get("ceil_mode")
    ]


def leave_in_float(graph: GraphProto, outputs: Collection[str]) -> None:
    """Make the operators that give `outputs` run in float, by putting a Max that changes nothing before each.

    Their inputs are still rounded as before.
    """
    quantized = _quantized_activations(graph)
    # The number of nodes makes the new names differ from those of any earlier call.
    new = Additions(graph, prefix=f"f{len(graph.node)}_")
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name in quantized and node.output[0] in outputs:
                node.input[index] = new.node("Max", name, new.constant(LOWEST_FLOAT, np.float32))
        new.nodes.append(node)
    set_nodes(graph, new.nodes)


def fewest_needed(suspects: list[str], suffices: Callable[[list[str]], bool]) -> list[str] | None:
    """Return a subset of `suspects` for which `suffices` is true, and from which no member can be left out.

    It is found by halving the list. Return None if all the suspects together do not suffice.
    """

    def needed(group: list[str], others: list[str]) -> list[str]:
        """Return the part of `group` that is needed besides `others`."""
        if suffices(others):
            return []
        if len(group) == 1:
            return group
        middle = len(group) // 2
        first, second = group[:middle], group[middle:]
        kept = needed(first, others + second)
        return kept + needed(second, others + kept)

    return needed(suspects, []) if suspects and suffices(suspects) else None
