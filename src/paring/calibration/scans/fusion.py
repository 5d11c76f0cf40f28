"""Merging a conv, a residual add and a ReLU into one call, for fast evaluation on the CPU.

The call goes to oneDNN, which torch names `mkldnn`. A `CompressedLayer` is a conv or linear layer that Paring has taken
over, and its `raw_weight` is its parameter. `kind_of` names what a graph's node does, such as "add" or "relu".
"""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from paring.graph.calls import probe, same_output
from paring.graph.patching import with_forwards
from paring.graph.resolution import resize_of
from paring.graph.traces import UntraceableError, kind_of, module_of, trace
from paring.layers.compressed import CompressedConv2d, CompressedLayer
from paring.layers.norm import FoldedBatchNorm, has_tail

# Threads share the model, so only one at a time may convert a weight.
_PREPARING = threading.Lock()


class _FusedConv:
    """Replaces the forward of one conv.

    It caches the weight in the layout that oneDNN's kernel reads, and converts it again when the layer's weight has
    been replaced or written to.
    """

    # The weight from which the cached one was converted, and torch's count of the writes to it at that time.
    source: Tensor | None = None
    version = 0

    def __getstate__(self) -> dict[str, Any]:
        return {}  # oneDNN's tensors cannot be copied

    def run(self, layer: CompressedConv2d, x: Tensor, other: Tensor | None = None, relu: bool = False) -> Tensor:
        """Return the layer's output on `x`, plus `other` if there is one, and through a ReLU if `relu`."""
        onednn = torch.ops.mkldnn
        source = layer.raw_weight
        settings = layer.padding, layer.stride, layer.dilation, layer.groups
        with _PREPARING:
            if source is not self.source or source._version != self.version:
                self.weight = onednn._reorder_convolution_weight(source, *settings, x.shape)
                self.source = source
                self.version = source._version
        conv_arguments = self.weight, layer.raw_bias, *settings
        kernel = onednn._convolution_pointwise
        # The last arguments name the activation, and give its scalars and its algorithm, of which a ReLU has none.
        # The 1.0 is the factor of `other` in the addition.
        if other is None:
            return kernel.default(x, *conv_arguments, "relu" if relu else "none", [], "")  # type: ignore[no-any-return]
        return kernel.binary(x, other, *conv_arguments, "add", 1.0, "relu" if relu else None, [], "")  # type: ignore[no-any-return]


def _fuse(model: nn.Module, graph: fx.Graph, node: fx.Node) -> None:
    """Replace the conv at `node`, and the folded norm, the addition and the ReLU after it, by one call."""
    chain = [node]
    residual = None
    relu = False
    while not relu and len(chain[-1].users) == 1:
        (user,) = chain[-1].users
        module = module_of(model, user)
        kind = kind_of(model, user)
        # A norm that is folded into the conv does nothing, unless it has a "tail" such as an activation of its own.
        is_idle_norm = isinstance(module, FoldedBatchNorm) and not has_tail(module)
        if kind == "add" and residual is None and len(user.all_input_nodes) == 2:
            residual = next(operand for operand in user.all_input_nodes if operand is not chain[-1])
        elif kind == "relu":
            relu = True
        elif kind != "identity" and not is_idle_norm:
            break
        chain.append(user)
    with graph.inserting_before(chain[-1]):
        # These are the arguments of `_FusedConv.run`, which will be the conv's forward.
        fused = graph.call_module(str(node.target), (node.all_input_nodes[0], residual, relu))
    chain[-1].replace_all_uses_with(fused)
    for old in reversed(chain):
        graph.erase_node(old)


def _run_graph(model: nn.Module, graph: fx.Graph, x: Tensor) -> Any:
    return fx.Interpreter(model, graph=graph).run(x)


def _is_plain_conv(layer: nn.Module) -> bool:
    """Return whether oneDNN's kernel can run the layer: a 2D conv with its class's forward and plain zero padding."""
    is_conv = isinstance(layer, CompressedConv2d) and "forward" not in vars(layer)
    return is_conv and layer.padding_mode == "zeros" and layer.padding != "same"


def fuse_for_inference(model: nn.Module, example: Tensor) -> bool:
    """Give a model that is mostly convs a faster forward, if that gives the same output.

    The convs must already hold their folded weights. Returns whether the forward was replaced. Several threads can
    then run the model at once: the model's own forward may keep values between calls, but a traced graph does not.
    """
    for child in model.modules():
        for hook in (*child._forward_hooks.values(), *child._forward_pre_hooks.values()):
            # A hook may keep state, which threads would mix up. Paring's hook that resizes the images keeps none.
            if hook is not resize_of(model):
                return False
    # A "forward" among the model's own attributes means that other code has replaced it already.
    if "forward" in vars(model) or not next(model.parameters()).is_cpu or not torch.backends.mkldnn.is_available():
        return False
    try:
        graph = trace(model, example)
    except UntraceableError:
        return False
    layers: dict[fx.Node, Any] = {
        node: module_of(model, node) for node in graph.nodes if isinstance(module_of(model, node), CompressedLayer)
    }
    convs = {node: layer for node, layer in layers.items() if _is_plain_conv(layer)}
    # Fusing does not pay if at most half the layers are convs. A scan skips the part of the model before the layer
    # that it tests, and its `Walker` does that faster with the model's own blocks than with a graph's nodes.
    if 2 * len(convs) <= len(layers):
        return False
    for node in convs:
        _fuse(model, graph, node)
    for node in graph.find_nodes(op="call_method", target="view"):  # `view` may fail on channels-last outputs
        node.target = "reshape"
    forwards = {layer: partial(_FusedConv().run, layer) for layer in convs.values()}
    forwards[model] = partial(_run_graph, model, graph)
    expected = probe(model, example)  # the model's output before any forward is replaced
    try:
        with with_forwards(forwards):  # replaces them for this trial only
            is_faithful = same_output(expected, probe(model, example))
    except Exception:  # oneDNN's calls are private to torch, and the trace may have taken another path than real data
        return False
    if is_faithful:
        for module, forward in forwards.items():
            module.forward = forward
    return is_faithful
