"""Rounding each token or sample to a range of its own, which the runtime finds at each call."""

from typing import Any

import torch
from torch import Tensor

from paring.formats.integers import MIN_SCALE, fake_quantize
from paring.layers.quantizers.tensors import ActivationQuantizer


class DynamicQuantizer(ActivationQuantizer):
    """Rounds a layer's input with a grid that reaches from its least value to its greatest, and always holds zero.

    The values along the `dynamic_axes` share a grid. For a linear layer that is [-1], so that each token has its own
    grid. The batch is never among them, so a sample's result does not depend on the others of its batch.

    Calibration only switches the quantizer on. It stores no range.
    """

    def __init__(self, bits: int, dynamic_axes: list[int], **settings: Any) -> None:
        super().__init__(bits, "abs_max", **settings)  # under this rule, the scale comes from the tensor at hand
        self.axes = dynamic_axes

    @property
    def active(self) -> bool:
        """Return whether the quantizer rounds. Until it is calibrated, it passes values through."""
        return self.calibrated and super().active

    def simulated(self, x: Tensor) -> Tensor:
        """Return `x` rounded as the runtime will round it."""
        top = 2**self.bits - 1  # the levels run from 0 to `top`
        with torch.no_grad():
            least = x.amin(self.axes, keepdim=True).float().clamp_max(0)
            most = x.amax(self.axes, keepdim=True).float().clamp_min(0)
            scale = ((most - least) / top).clamp_min(MIN_SCALE)
            offset = (-least / scale).round() * scale  # the zero point times the scale
        rounded: Tensor = fake_quantize(x + offset, scale, 0, top) - offset
        return rounded.to(x.dtype)
