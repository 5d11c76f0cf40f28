"""SiLU, hard-swish and the hard sigmoid as integer operators compute them: with a gate of 8 bits."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.formats.integers import fake_quantize

GATE_LEVELS = 255
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
}
WINDOWS = {"silu": [-7.0, math.inf], "hardswish": [-3.0, math.inf], "hardsigmoid": [-3.0, 3.0], "sigmoid": [-7.0, 7.0]}
"""Outside these a function is flat, to within 0.007, so its input needs no levels there."""


def gated(function: str, x: Tensor) -> Tensor:
    if function == "hardsigmoid":
        return F.hardsigmoid(x)
    gate = torch.sigmoid(x) if function == "silu" else F.hardsigmoid(x)
    scale = torch.full((), 1 / GATE_LEVELS, device=x.device)
    return x * fake_quantize(gate, scale, 0, GATE_LEVELS).to(x.dtype)
