"""Describing each call of a layer by its sizes and its number type, so that a runtime's time for it can be measured."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from paring.graph.calls import probe
from paring.graph.channels.attention import opened_attention
from paring.graph.inputs import Inputs
from paring.graph.weights import WEIGHTED, channel_axis
from paring.layers.compressed import compressed_layers
from paring.layers.watching import hooked
from paring.targets.weight_types import integer_weight_type

Extents = tuple[int, ...]
"""A length along each of several axes."""


@dataclass(frozen=True)
class Kernel:
    """One call of a conv, or of a matrix product if `window` is empty. `inputs` and `outputs` count channels."""

    inputs: int
    outputs: int
    positions: Extents
    """The input's shape without its channels. All the axes before the channels are merged into the first."""
    window: Extents = ()
    strides: Extents = ()
    dilations: Extents = ()
    groups: int = 1
    transposed: bool = False
    weight_type: str = "float32"
    """`int8` or `uint8` for a layer that runs on integers."""
    gate: str = ""
    """`silu` or `hardswish`, if that activation follows the conv."""
    factors: bool = False
    """Whether the conv's output is also multiplied by a factor for each channel."""

    def resized(self, side: str, width: int) -> "Kernel":
        """Return the kernel with `width` channels on its "in" or "out" side, or on both if it is depthwise."""
        if self.groups == self.inputs == self.outputs > 1:  # depthwise
            return replace(self, inputs=width, outputs=width, groups=width)
        return replace(self, inputs=width) if side == "in" else replace(self, outputs=width)

    @property
    def shape(self) -> Extents:
        """The shape of the input."""
        return self.positions[0], self.inputs, *self.positions[1:]

    @property
    def written(self) -> int:
        """The number of values in the output, without regard to padding."""
        strides = math.prod(self.strides)
        positions = math.prod(self.positions)
        return self.outputs * (positions * strides if self.transposed else math.ceil(positions / strides))

    @property
    def macs(self) -> int:
        """The number of multiply-accumulates in the call."""
        weights = self.inputs // self.groups * self.outputs * math.prod(self.window)
        # A transposed conv applies its weights at each position of the input, and any other at each of the output.
        positions = math.prod(self.positions) if self.transposed else self.written // self.outputs
        return positions * weights


def kernels_of(model: nn.Module, example: Inputs) -> dict[str, list[Kernel]]:
    """Run the model on `example`, and return for each layer a kernel for each time that it was called."""
    kernels = defaultdict(list)

    def record(name: str, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        x = args[0]
        axis = channel_axis(layer) % x.dim()  # counted from the front
        positions = (x.shape[:axis].numel(), *x.shape[axis + 1 :])
        conv_fields = []  # the fields of `Kernel` from `window` to `transposed`
        if not isinstance(layer, nn.Linear):
            conv_fields = [layer.kernel_size, layer.stride, layer.dilation, layer.groups, layer.transposed]
        kernel = Kernel(x.shape[axis], output.shape[axis], positions, *conv_fields)
        kernels[name].append(replace(kernel, weight_type=integer_weight_type(layer)))

    hooks = {
        layer: partial(record, name) for name, layer in compressed_layers(model).items() if isinstance(layer, WEIGHTED)
    }
    # `opened_attention` makes torch's attention call its projections as modules, so that the hooks see them.
    with opened_attention(model), hooked(hooks):
        probe(model, example)
    return kernels
