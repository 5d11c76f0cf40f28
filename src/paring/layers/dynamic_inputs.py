"""Choosing the layers that round their input at run time, for a target that has `dynamic_inputs`.

Such a runtime has two integer kernels for a layer. One takes and gives integers with fixed scales, so it needs the
graph to round both the layer's input and its output. The other rounds a float input by itself, and gives floats.

A `plan` is the model's record of where its activations are rounded.
"""

from torch import nn
from torch.nn.modules.conv import _ConvNd

from paring.graph.inputs import Inputs
from paring.layers.compressed import NamedLayers
from paring.layers.placement import plan_inputs
from paring.layers.recipe import Placement
from paring.layers.watching import output_shapes

_DYNAMIC_BITS = 8  # the only width to which a runtime rounds by itself


def _dynamic_axes(layer: nn.Module) -> list[int] | None:
    """Return the axes of the layer's input over which the runtime takes each least and greatest value.

    They are counted from the end. Return None if the runtime has no kernel that rounds this layer's input by itself.
    """
    if not isinstance(layer, _ConvNd):
        return [-1]  # each row has its own range
    if layer.groups > 1 or len(layer.kernel_size) != 2:
        return None
    channels, *positions = range(-1 - len(layer.kernel_size), 0)  # for a 2-D conv, these are -3 and [-2, -1]
    is_padded = not isinstance(layer.padding, str) and any(layer.padding)
    is_pointwise = all(size == 1 for size in (*layer.kernel_size, *layer.stride))
    if is_pointwise and not is_padded and not layer.transposed:
        return [channels]  # such a conv runs as a linear layer, with a row for each position
    return [channels, *positions]  # each sample has its own range


def linear_like_layers(model: nn.Module, layers: NamedLayers, example: Inputs | None) -> list[str]:
    """Return the `layers` that multiply rows by a matrix: the linear ones, and the convs that write a single position.

    Such convs follow a global pooling, as in squeeze-excite. For them, finding a range takes next to no time.
    """
    convs: list[nn.Module] = [layer for layer in layers.values() if isinstance(layer, _ConvNd)]
    spatial_convs = set(convs)  # those that write several positions; without an example, all are taken to do so
    if example is not None:
        spatial_convs = {conv for conv, shape in output_shapes(model, example, convs) if shape[2:].numel() > 1}
    return [name for name, layer in layers.items() if layer not in spatial_convs and _dynamic_axes(layer) is not None]


def plan_dynamic_inputs(plan: Placement, layers: NamedLayers) -> None:
    """Make each of the `layers` round its input at run time, unless the graph rounds that input for it.

    That includes a layer whose input the options leave in float, since the runtime has no kernel that multiplies float
    inputs by integer weights.
    """
    for name, layer in layers.items():
        axes = _dynamic_axes(layer)
        is_rounded_by_graph = name in plan["fed"]
        if axes is not None and not is_rounded_by_graph:
            plan_inputs(plan, {name: _DYNAMIC_BITS})  # gives the layer an input quantizer, unless it has one
            quantizer_path = plan["inputs"][name]
            plan["quantizers"][quantizer_path]["dynamic_axes"] = axes
