"""Merging a conv, a residual add and a ReLU into one oneDNN call, for fast evaluation on the CPU."""

import torch
from torch import Tensor, fx, nn

from paring.layers.compressed import CompressedConv2d
from paring.layers.norm import FoldedBatchNorm, has_tail
from paring.layers.running import same_output
from paring.layers.tracing import kind_of, module_of, sole_consumer


def _fused_conv(layer: CompressedConv2d, x: Tensor, other: object, relu: bool) -> Tensor:
    conv = layer.raw_weight, layer.raw_bias, layer.padding, layer.stride, layer.dilation, layer.groups
    kernel = torch.ops.mkldnn._convolution_pointwise
    if other is None:
        result: Tensor = kernel(x, *conv, "relu" if relu else "none", [], "")
    else:
        result = kernel.binary(x, other, *conv, "add", 1.0, "relu" if relu else None, [], "")
    return result


def _fuse(model: nn.Module, graph: fx.Graph, node: fx.Node) -> None:
    chain, other, relu = [node], None, False
    while not relu and (user := sole_consumer(chain[-1])) is not None and len(chain[-1].users) == 1:
        norm, kind = module_of(model, user), kind_of(model, user)
        if kind == "add" and other is None and len(user.all_input_nodes) == 2:
            other = next(operand for operand in user.all_input_nodes if operand is not chain[-1])
        elif kind not in ("relu", "identity") and not (isinstance(norm, FoldedBatchNorm) and not has_tail(norm)):
            break
        relu = kind == "relu"
        chain.append(user)
    with graph.inserting_before(chain[-1]):
        layer = graph.create_node("get_attr", str(node.target))
        fused = graph.call_function(_fused_conv, (layer, node.args[0], other, relu))
    chain[-1].replace_all_uses_with(fused)
    for old in reversed(chain):
        graph.erase_node(old)


def fuse_for_inference(model: nn.Module, graph: fx.Graph, example: Tensor) -> fx.Graph:
    """A faster graph for a model whose convs hold their folded weights; `graph` itself if that fails a trial."""
    if next(model.parameters()).is_cuda or not torch.backends.mkldnn.is_available():
        return graph
    fused = fx.Graph()
    fused.output(fused.graph_copy(graph, {}))
    for node in list(fused.nodes):
        layer = module_of(model, node)
        if isinstance(layer, CompressedConv2d) and layer.padding_mode == "zeros" and layer.padding != "same":
            _fuse(model, fused, node)
    try:
        before, after = (fx.Interpreter(model, graph=g).run(example.clone()) for g in (graph, fused))
    except (RuntimeError, AttributeError):  # the kernel is private to torch, and takes no broadcast add
        return graph
    return fused if same_output(before, after) else graph
