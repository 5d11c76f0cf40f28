"""Merging a conv, a residual add and a ReLU into one call, for fast evaluation on the CPU."""

import threading
from typing import Any

import torch
from torch import Tensor, fx, nn

from paring.graph.calls import arguments, flat_output, same_output
from paring.graph.traces import kind_of, module_of, sole_consumer
from paring.layers.compressed import CompressedConv2d
from paring.layers.norm import FoldedBatchNorm, has_tail

_PREPARING = threading.Lock()


class _FusedConv:
    """One use of a conv. It keeps the weight in the form that its kernel reads, until the layer's is written to."""

    source: Tensor | None = None
    version = 0

    def __getstate__(self) -> dict[str, Any]:
        return {}  # oneDNN's tensors cannot be copied

    def run(self, layer: CompressedConv2d, x: Tensor, other: Tensor | None, relu: bool) -> Tensor:
        """Return the layer's output on `x`, plus `other` if there is one, and through a ReLU if `relu`."""
        onednn = torch.ops.mkldnn
        source = layer.raw_weight
        settings = layer.padding, layer.stride, layer.dilation, layer.groups
        with _PREPARING:
            if source is not self.source or source._version != self.version:
                self.weight = onednn._reorder_convolution_weight(source, *settings, x.shape)
                self.source = source
                self.version = source._version
        conv = self.weight, layer.raw_bias, *settings
        kernel = onednn._convolution_pointwise
        if other is None:
            result: Tensor = kernel.default(x, *conv, "relu" if relu else "none", [], "")
        else:
            result = kernel.binary(x, other, *conv, "add", 1.0, "relu" if relu else None, [], "")
        return result


def _fuse(model: nn.Module, graph: fx.Graph, node: fx.Node) -> None:
    """Replace the conv at `node`, and the folded norm, the addition and the ReLU after it, by one call."""
    chain = [node]
    other = None
    relu = False
    while not relu and len(chain[-1].users) == 1:
        user = sole_consumer(chain[-1])
        if user is None:
            break
        module = module_of(model, user)
        kind = kind_of(model, user)
        is_idle_norm = isinstance(module, FoldedBatchNorm) and not has_tail(module)
        if kind == "add" and other is None and len(user.all_input_nodes) == 2:
            other = next(operand for operand in user.all_input_nodes if operand is not chain[-1])
        elif kind == "relu":
            relu = True
        elif kind != "identity" and not is_idle_norm:
            break
        chain.append(user)
    with graph.inserting_before(chain[-1]):
        layer = graph.create_node("get_attr", str(node.target))
        fused = graph.call_function(_FusedConv().run, (layer, node.all_input_nodes[0], other, relu))
    chain[-1].replace_all_uses_with(fused)
    for old in reversed(chain):
        graph.erase_node(old)


def fuse_for_inference(model: nn.Module, graph: fx.Graph, example: Tensor) -> fx.Graph:
    """Return a faster graph for a model whose convs hold their folded weights, or `graph` if that fails a trial."""
    if not next(model.parameters()).is_cpu or not torch.backends.mkldnn.is_available():
        return graph
    fused = fx.Graph()
    fused.output(fused.graph_copy(graph, {}))
    for node in list(fused.nodes):
        layer = module_of(model, node)
        if isinstance(layer, CompressedConv2d) and layer.padding_mode == "zeros" and layer.padding != "same":
            _fuse(model, fused, node)
    for node in fused.find_nodes(op="call_method", target="view"):  # the kernels give channels-last
        node.target = "reshape"
    try:
        before, after = (fx.Interpreter(model, graph=g).run(*arguments(model, example)) for g in (graph, fused))
    except (RuntimeError, AttributeError, TypeError):  # oneDNN's calls are private to torch, and do not broadcast
        return graph
    return fused if same_output(flat_output(before), flat_output(after)) else graph
