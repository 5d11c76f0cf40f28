"""Simplifying a freshly exported graph, by rewrites that change no result.

torch's own optimiser is not used. It treats any constant within 1e-8 of zero as zero, and any within 1e-5 of one as
one, so it would delete the `+ 1e-9` that keeps a logarithm finite. The runtimes remove additions of an exact zero by
themselves.

Attention stays in plain operators, since ONNX Runtime's fused operator is no faster on a CPU. A stem conv keeps its
three input channels: a fourth would give it a faster integer kernel, but that saves under a tenth of a network's time.
"""

import re

import onnx
import onnx_ir
from onnx import GraphProto
from onnx.numpy_helper import to_array
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules.common import _no_op

from paring.targets.onnx.graph_edits import (
    attributes_of,
    bypass,
    constants_of,
    drop_unused_initializers,
    has_subgraphs,
    initializers_of,
    nodes_of,
    output_names_of,
    rename_values,
)


def simplify(model: onnx_ir.Model) -> None:
    """Fold constants, apply the exact rewrites, and store each constant once, in place."""
    # Of the rules that remove an operator which does nothing, only those for dropout are exact.
    inexact = set(_no_op.rules) - {_no_op.dropout_zero_rule, _no_op.dropout_inference_rule}
    exact = [rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule not in inexact]
    passes.InlinePass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    passes.RemoveUnusedNodesPass()(model)
    rewriter.RewritePass(exact)(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    onnx_ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedFunctionsPass(),  # type: ignore[no-untyped-call]
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),  # an output may have the name of an operator's result, as `embedding` does
    )(model)


def use_global_pooling(graph: GraphProto) -> None:
    """Write each mean over all spatial axes as a GlobalAveragePool.

    ONNX Runtime can run that operator on integers, but has no integer ReduceMean.
    """
    constants = constants_of(graph)
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in (*graph.value_info, *graph.input)}
    for position, node in reversed(list(enumerate(graph.node))):  # backwards, since an insertion shifts later nodes
        # A ReduceMean's second input lists its axes, which must be constant.
        if node.op_type != "ReduceMean" or len(node.input) < 2 or node.input[1] not in constants:
            continue
        rank = ranks.get(node.input[0], 0)  # 0 if it is not known, so that the node is skipped
        axes = to_array(constants[node.input[1]]).flatten().tolist()
        # The spatial axes are all those after the batch and the channels.
        if rank < 3 or sorted(axis % rank for axis in axes) != list(range(2, rank)):
            continue
        if attributes_of(node).get("keepdims") == 0:  # the pool always keeps the axes, so they are squeezed after it
            pooled = f"{node.output[0]}_pooled"
            graph.node.insert(position + 1, onnx.helper.make_node("Squeeze", [pooled, node.input[1]], node.output))
            node.output[0] = pooled
        node.op_type = "GlobalAveragePool"
        del node.input[1:], node.attribute[:]


def _shorten_names(graph: GraphProto) -> None:
    """Name the weights by their layers, and number the values between the nodes."""
    # The export's wrappers add these parts to a name: "model.conv1.stored.bias" becomes "conv1.bias".
    names = {name: name.removeprefix("model.").replace("stored.", "") for name in initializers_of(graph)}
    results = [name for node in graph.node for name in node.output if name]  # an omitted output has the name ""
    outputs = output_names_of(graph)
    names |= {name: f"t{index}" for index, name in enumerate(results) if name not in outputs}
    for tensor in graph.initializer:
        tensor.name = names[tensor.name]
    rename_values(graph, names)


def tidy(graph: GraphProto) -> None:
    """Drop the stack traces, which hold local paths, and whatever else only takes space. Shorten the names."""
    # The TorchScript exporter stores equal tensors once, with an Identity for each further name.
    constants = initializers_of(graph)
    bypass(graph, [node for node in nodes_of(graph, "Identity").values() if node.input[0] in constants])
    for node in nodes_of(graph, "DequantizeLinear").values():
        # A layer's bias lies in its submodule `stored`. An attention's query, key and value are `thirds.0` to `.2`.
        if re.search(r"(stored|thirds\.\d)\.bias$", node.input[0]):
            del node.input[2:]  # a bias's zero point is zero, which is the default
    drop_unused_initializers(graph)
    if not has_subgraphs(graph):  # the nodes of a branch or a loop would go on reading the old names
        _shorten_names(graph)

    for node in graph.node:
        node.ClearField("name")
        for attribute in node.attribute:
            for inner in attribute.g.node:  # the nodes of a subgraph, such as a branch of an If
                inner.ClearField("metadata_props")
    graph.ClearField("value_info")
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
