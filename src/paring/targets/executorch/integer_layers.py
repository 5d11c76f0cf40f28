"""Choosing each layer's kernel in a captured graph, from the operators that surround the layer.

A layer whose weight is stored as integers gets the first of these that fits:

- The static kernel, if its input is rounded and its output is rounded next.
- The dynamic kernel, which rounds the input by itself and gives floats. `layers.dynamic_inputs` simulates it.
- A float kernel. XNNPACK has none that reads integers, so the weight is then stored as floats.
"""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx

from paring.targets.executorch.operators import (
    DEQUANTIZE,
    DEQUANTIZE_CHANNELS,
    DEQUANTIZE_GROUPS,
    QUANTIZE,
    rounded_at_run_time,
)
from paring.targets.runner import LayerCounts

_aten = torch.ops.aten
_CONVS = (_aten.conv1d, _aten.conv2d, _aten.conv_transpose1d, _aten.conv_transpose2d)
_LAYERS = (_aten.linear, *_CONVS, _aten.conv3d, _aten.conv_transpose3d)
_LARGEST_RESCALING = 256  # the static kernel needs input scale x weight scale / output scale to be below this
_LARGEST_BIAS_LEVEL = 2**31 - 1


def _operator(node: Any) -> Any:
    """Return the node's operator without its overload, such as `aten.conv2d`, or None if it calls none."""
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def _constant(module: fx.GraphModule, argument: Any) -> Any:
    """Return the tensor that a node fetches from the module. Any other argument is returned as it is."""
    if isinstance(argument, fx.Node) and argument.op == "get_attr":
        return attrgetter(str(argument.target))(module)
    return argument


def _fits_static_kernel(module: fx.GraphModule, layer: Any) -> bool:
    """Return whether the layer lies between two fixed grids, with scales that the static kernel can take."""
    x, weight, *rest = layer.args
    users = list(layer.users)
    is_between_grids = x.target is DEQUANTIZE and len(users) == 1 and users[0].target is QUANTIZE
    if not is_between_grids or weight.target is not DEQUANTIZE_CHANNELS:
        return False
    if _operator(layer) is _aten.linear:  # its input's rounding is simulated as the dynamic kernel does it
        return False
    sum_scales = x.args[1] * _constant(module, weight.args[1])  # argument 1 of these operators is the scale
    bias = _constant(module, rest[0]) if rest else None
    if isinstance(bias, Tensor) and (bias.abs() / sum_scales).max() >= _LARGEST_BIAS_LEVEL:
        return False
    return bool((sum_scales / users[0].args[1]).max() < _LARGEST_RESCALING)


def _has_dynamic_kernel(layer: Any) -> bool:
    if _operator(layer) is _aten.linear:
        return True
    x, weight, *_ = layer.args
    is_ungrouped = _operator(layer) is not _aten.conv2d or x.meta["val"].shape[-3] == weight.meta["val"].shape[1]
    return _operator(layer) in (_aten.conv2d, _aten.conv_transpose2d) and is_ungrouped and x.meta["val"].dim() == 4


def _padded_beforehand(conv: Any) -> Any:
    """Take the padding out of a 2-D conv with `padding="same"`, and return its input with that padding.

    torch would pad after the rounding if the two sides differ, and the dynamic kernel must follow the rounding at once.
    """
    x, weight, *_ = conv.args
    dilation = conv.args[5] if len(conv.args) > 5 else (1, 1)
    sides = []
    for size, step in zip(weight.meta["val"].shape[2:], dilation, strict=True):
        total = step * (size - 1)
        sides = [total // 2, total - total // 2, *sides]  # the last axis comes first
    conv.update_arg(4, "valid")
    return conv.graph.call_function(_aten.constant_pad_nd.default, (x, sides, 0.0))


def _use_dynamic_kernel(layer: Any) -> None:
    """Mark the layer's input as one that is rounded at run time."""
    graph = layer.graph
    x = layer.args[0]
    with graph.inserting_before(layer):
        if layer.target is _aten.conv2d.padding and "same" in layer.args:
            x = _padded_beforehand(layer)
        if _operator(layer) is not _aten.linear:
            # This pooling changes no value, but has ExecuTorch put the channels last here. For a dynamic conv alone, it
            # would reorder the first tensor of the graph instead, which gives wrong results after a permutation.
            x = graph.call_function(_aten.max_pool2d.default, (x, [1, 1]))
        layer.update_arg(0, graph.call_function(rounded_at_run_time, (x,)))


def _stored_as_floats(module: fx.GraphModule, weight: Any) -> fx.Node:
    """Add a buffer with the values of this dequantized weight, and return the node that fetches it."""
    name = f"{weight.name}_floats"
    module.register_buffer(name, weight.target(*[_constant(module, argument) for argument in weight.args]))
    with module.graph.inserting_before(weight):
        return module.graph.get_attr(name)


def choose_kernels(module: fx.GraphModule) -> LayerCounts:
    """Give each layer its kernel, in place, and return how many run on integers and how many in float."""
    graph = module.graph
    layers = [node for node in graph.nodes if _operator(node) in _LAYERS]
    integer_layers = 0
    for weight in [node for node in graph.nodes if node.target in (DEQUANTIZE_CHANNELS, DEQUANTIZE_GROUPS)]:
        for user in list(weight.users):
            is_layer = _operator(user) in (_aten.linear, *_CONVS) and user.args[1] is weight
            if is_layer and _fits_static_kernel(module, user):
                integer_layers += 1
            elif is_layer and _has_dynamic_kernel(user):
                _use_dynamic_kernel(user)
                integer_layers += 1
            else:
                user.replace_input_with(weight, _stored_as_floats(module, weight))
    for copy in graph.find_nodes(op="call_function", target=_aten.clone.default):
        if not copy.kwargs:  # it changes no layout
            copy.replace_all_uses_with(copy.args[0])
    graph.eliminate_dead_code()
    module.recompile()
    return {"integer_layers": integer_layers, "float_layers": len(layers) - integer_layers}
