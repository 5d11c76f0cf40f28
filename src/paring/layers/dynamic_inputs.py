"""Choosing the layers that round their input at run time, for a target that has `dynamic_inputs`.

Such a runtime has two integer kernels for a layer. One takes and gives integers with fixed scales, so it needs the
graph to round both the layer's input and its output. The other rounds a float input by itself, and gives floats.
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
    """Return the axes of the layer's input along which one range holds, or None if no kernel can find that range."""
    if not isinstance(layer, _ConvNd):
        return [-1]
    if layer.groups > 1 or len(layer.kernel_size) > 2:
        return None
    channels, *positions = range(-1 - len(layer.kernel_size), 0)
    is_padded = not isinstance(layer.padding, str) and any(layer.padding)
    if {*layer.kernel_size, *layer.stride} == {1} and not is_padded and not layer.transposed:
        return [channels]  # such a conv runs as a linear layer, with a row for each position
    return [channels, *positions]


def layers_of_rows(model: nn.Module, layers: NamedLayers, example: Inputs | None) -> list[str]:
    """Return the `layers` that multiply rows by a matrix: the linear ones, and the convs that write a single position.

    Such convs follow a global pooling, as in squeeze-excite. For them, finding a range takes next to no time.
    """
    convs = [layer for layer in layers.values() if isinstance(layer, _ConvNd)]
    with_positions = set(convs)  # without an example, every conv is taken to write several positions
    if example is not None:
        with_positions = {conv for conv, shape in output_shapes(model, example, convs) if shape[2:].numel() > 1}
    return [name for name, layer in layers.items() if layer not in with_positions and _dynamic_axes(layer)]


def plan_dynamic_inputs(plan: Placement, layers: NamedLayers) -> None:
    """Make each of the `layers` round its input at run time, unless the graph rounds that input for it.

    This goes also for a layer whose input was to stay float, since the runtime has no other kernel for its weights.
    """
    for name, layer in layers.items():
        axes = _dynamic_axes(layer)
        if axes is not None and name not in plan["fed"]:
            plan_inputs(plan, {name: _DYNAMIC_BITS})
            plan["quantizers"][plan["inputs"][name]]["dynamic_axes"] = axes
