"""Quantizing a weight with a scale for each group of inputs, with zero points, or with both.

A grid is the set of values that a weight is rounded to. Each is (level - zero point) x scale, for a whole-number level.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.algorithms.ranges import row_intervals
from paring.formats.integers import MIN_SCALE, fake_quantize, levels
from paring.layers.quantizers.tensors import Quantizer


def spread(values: Tensor, size: int | None, inputs: int) -> Tensor:
    """Repeat each group's value for each weight in the group, for groups of `size` among `inputs` input channels.

    With `size` None there is one value for each output channel, which broadcasts as it is.
    """
    return values if size is None else values.repeat_interleave(size, 1)[:, :inputs]


class BlockQuantizer(Quantizer):
    """Rounds a weight with a scale, and perhaps a zero point, for each group.

    A group is `size` consecutive input channels at one output channel and kernel position; the last may be short.
    With `size` None it is a whole output channel. With zero points, the levels run from 0 to 2^bits - 1.
    Scales and zero points refer to the weight before any batch norm is folded into it.

    ONNX calls such a group a block. With the `rule` "abs_max", the grid is computed from the weight at each call, so no
    zero point is stored. With any other rule, calibration sets it.
    """

    zero_point: Tensor
    scale_type = torch.float32
    """The type in which the file stores the scales."""

    def __init__(self, bits: int, rule: str, shape: torch.Size, *, size: int | None, symmetric: bool) -> None:
        outputs, inputs, *kernel = shape
        # The shape of the scales, and of the zero points.
        layout = (outputs, *[1] * (len(shape) - 1)) if size is None else (outputs, math.ceil(inputs / size), *kernel)
        super().__init__(bits, rule, channels=math.prod(layout))
        self.size = size
        self.symmetric = symmetric
        self.layout = layout
        if rule != "abs_max" and not symmetric:
            self.register_buffer("zero_point", torch.zeros(math.prod(layout), dtype=torch.int32))

    @property
    def bounds(self) -> tuple[int, int]:
        """Return the lowest and the highest level."""
        return levels(self.bits, signed=self.symmetric)

    def scale(self, x: Tensor | None = None) -> Tensor:
        """Return each group's scale, rounded as the file will store it. The gradient ignores that rounding."""
        scale = super().scale(x)
        return scale + (scale.to(self.scale_type) - scale).detach()

    def rows(self, weight: Tensor) -> Tensor:
        """Return the weight with a row for each group. Short groups are padded with zeros."""
        if self.size is None:
            return weight.flatten(1)
        padding = -weight.shape[1] % self.size  # what the last group lacks of a whole one
        # The input channels go last and are split into [groups, size]. The groups then go back to axis 1, so that the
        # rows come in the order of `layout`.
        padded = F.pad(weight.movedim(1, -1), (0, padding))
        return torch.unflatten(padded, -1, (-1, self.size)).movedim(-2, 1).reshape(-1, self.size)

    def peak(self, x: Tensor) -> Tensor:
        """Return the largest magnitude in each group."""
        return self.rows(x.detach()).abs().amax(1).float()

    def _scale_and_zero_point(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and the zero point of the grid from `low` to `high`."""
        scale = ((high - low) / self.bounds[1]).clamp_min(MIN_SCALE)
        return scale, (-low / scale).round()

    @torch.no_grad()
    def start_between(self, low: Tensor, high: Tensor) -> None:
        """Switch an asymmetric quantizer on, given the lowest and the highest value that each group must hold."""
        self.start((high - low)[None])  # `start` takes a row of ranges for each calibration batch
        if self.rule != "abs_max":
            self.zero_point.copy_(self._scale_and_zero_point(low, high)[1])

    def blocks(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and the zero point of each group, in the shape that ONNX gives them."""
        if self.symmetric:
            scale = self.scale(weight)
            zero = torch.zeros_like(scale)
        elif self.rule == "abs_max":  # the grid runs from each group's lowest value to its highest
            scale, zero = self._scale_and_zero_point(*row_intervals(self.rows(weight), self.bounds[1], "minmax"))
        else:
            scale, zero = self.scale(), self.zero_point.float()
        return scale.reshape(self.layout), zero.reshape(self.layout)

    def grid(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each weight's scale, and its lowest and highest level as counted from the zero point."""
        group_scale, group_zero = self.blocks(weight)
        scale = spread(group_scale, self.size, weight.shape[1])
        zero = spread(group_zero, self.size, weight.shape[1])
        return scale, self.bounds[0] - zero, self.bounds[1] - zero

    def rounded(self, weight: Tensor) -> Tensor:
        scale, low, _ = self.grid(weight)
        # The offset is the zero point times the scale, so it is zero for a symmetric grid.
        offset = (self.bounds[0] - low) * scale
        return fake_quantize(weight + offset, scale, *self.bounds) - offset
