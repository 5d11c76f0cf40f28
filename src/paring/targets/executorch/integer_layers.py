"""Choosing each layer's kernel in a captured graph, from the operators that surround the layer.

A layer whose weight is stored as integers gets the first of these that fits:

- The static kernel, which takes and gives integers. The graph must round both the layer's input and its output to a
  fixed grid, which is one whose scale is stored in the file.
- The dynamic kernel, which rounds the input by itself and gives floats. `layers.dynamic_inputs` simulates it.
- A float kernel. XNNPACK has none that reads integers, so the weight is then stored as floats.

Here a layer is a node of the graph, whose arguments start with its input, its weight and any bias. A node's
`meta["val"]` is a stand-in for its result, with the same shape.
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
    scale_of,
)
from paring.targets.runner import LayerCounts

_aten = torch.ops.aten
_MAY_RUN_ON_INTEGERS = (_aten.linear, _aten.conv1d, _aten.conv2d, _aten.conv_transpose1d, _aten.conv_transpose2d)
_LAYERS = (*_MAY_RUN_ON_INTEGERS, _aten.conv3d, _aten.conv_transpose3d)
_LARGEST_RESCALING = 256  # the static kernel needs input scale x weight scale / output scale to be below this
_LARGEST_BIAS_LEVEL = 2**31 - 1  # the static kernel holds the bias as int32
# These are positions in conv2d(input, weight, bias, stride, padding, dilation, groups).
_PADDING_POSITION = 4
_DILATION_POSITION = 5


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
    has_scale_per_channel = weight.target is DEQUANTIZE_CHANNELS
    if not is_between_grids or not has_scale_per_channel:
        return False
    if _operator(layer) is _aten.linear:  # training simulates a linear layer with the dynamic kernel
        return False
    # For each output channel, this is the scale of the integer sum of products, to which the bias is added.
    accumulator_scales = scale_of(x) * _constant(module, scale_of(weight))
    bias = _constant(module, rest[0]) if rest else None
    if isinstance(bias, Tensor) and (bias.abs() / accumulator_scales).max() >= _LARGEST_BIAS_LEVEL:
        return False
    output_scale = scale_of(users[0])
    return bool((accumulator_scales / output_scale).max() < _LARGEST_RESCALING)


def _has_dynamic_kernel(layer: Any) -> bool:
    """Return whether the layer is a linear one, or a 2-D conv without groups whose input is a batch of images."""
    if _operator(layer) is _aten.linear:
        return True
    if _operator(layer) not in (_aten.conv2d, _aten.conv_transpose2d):
        return False
    x, weight, *_ = layer.args
    input_shape = x.meta["val"].shape
    is_batch = len(input_shape) == 4
    # A transposed conv with groups never gets here, since its weight is rearranged after the dequantization.
    if _operator(layer) is _aten.conv_transpose2d:
        return is_batch
    input_channels = input_shape[-3]
    channels_per_group = weight.meta["val"].shape[1]
    return bool(input_channels == channels_per_group) and is_batch


def _padded_beforehand(conv: Any) -> Any:
    """Take the padding out of a 2-D conv with `padding="same"`, and return its input with that padding.

    If two opposite sides need different padding, torch would put an operator for that between the input's rounding and
    the conv. But XNNPACK uses the dynamic kernel only for a conv that directly follows the rounding.
    """
    x, weight, *_ = conv.args
    kernel_size = weight.meta["val"].shape[2:]
    dilation = conv.args[_DILATION_POSITION] if len(conv.args) > _DILATION_POSITION else (1, 1)
    sides: list[int] = []  # left, right, top and bottom, since torch's padding lists the last axis first
    for size, step in zip(kernel_size, dilation, strict=True):
        total = step * (size - 1)
        sides = [total // 2, total - total // 2, *sides]
    conv.update_arg(_PADDING_POSITION, "valid")  # which means no padding
    return conv.graph.call_function(_aten.constant_pad_nd.default, (x, sides, 0.0))


def _use_dynamic_kernel(layer: Any) -> None:
    """Mark the layer's input as one that is rounded at run time."""
    graph = layer.graph
    x = layer.args[0]
    with graph.inserting_before(layer):
        if layer.target is _aten.conv2d.padding and "same" in layer.args:
            x = _padded_beforehand(layer)
        if _operator(layer) is not _aten.linear:
            # XNNPACK's convs need the channels-last layout. A 1 x 1 pooling changes no value, but makes ExecuTorch
            # convert to that layout right here. Without it, ExecuTorch would convert the graph's first tensor instead,
            # which gives wrong results if the axes are permuted on the way to the conv.
            x = graph.call_function(_aten.max_pool2d.default, (x, [1, 1]))
        marked_input = graph.call_function(rounded_at_run_time, (x,))
        layer.update_arg(0, marked_input)


def _stored_as_floats(module: fx.GraphModule, weight: Any) -> fx.Node:
    """Add a buffer with the values of this dequantized weight, and return the node that fetches it."""
    name = f"{weight.name}_floats"
    dequantize = weight.target
    arguments = [_constant(module, argument) for argument in weight.args]
    module.register_buffer(name, dequantize(*arguments))
    with module.graph.inserting_before(weight):
        return module.graph.get_attr(name)


def choose_kernels(module: fx.GraphModule) -> LayerCounts:
    """Give each layer its kernel, in place, and return how many run on integers and how many in float."""
    graph = module.graph
    layers = [node for node in graph.nodes if _operator(node) in _LAYERS]
    integer_layers = 0
    integer_weights = [node for node in graph.nodes if node.target in (DEQUANTIZE_CHANNELS, DEQUANTIZE_GROUPS)]
    for weight in integer_weights:
        for user in list(weight.users):
            # Any other user, such as a transposition or a layer that takes the tensor as its input, needs floats.
            is_weight_of_layer = _operator(user) in _MAY_RUN_ON_INTEGERS and user.args[1] is weight
            if is_weight_of_layer and _fits_static_kernel(module, user):
                integer_layers += 1  # the graph has the static kernel's form already
            elif is_weight_of_layer and _has_dynamic_kernel(user):
                _use_dynamic_kernel(user)
                integer_layers += 1
            else:
                user.replace_input_with(weight, _stored_as_floats(module, weight))
    # Remove the plain clones, such as those that `deployable` has added to rule the static kernel out.
    for clone in graph.find_nodes(op="call_function", target=_aten.clone.default):
        if not clone.kwargs:  # its only keyword is `memory_format`, with which it may change the layout
            clone.replace_all_uses_with(clone.args[0])
    graph.eliminate_dead_code()
    module.recompile()
    return {"integer_layers": integer_layers, "float_layers": len(layers) - integer_layers}
