"""SiLU, hard-swish and the hard sigmoid as integer operators compute them: with a gate of 8 bits."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.formats.integers import fake_quantize

GATE_LEVELS = 255
"""A gate is a whole number of 255ths, from 0 to 1."""
GATES = ("sigmoid", "hardsigmoid")
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
}
WINDOWS = {"silu": [-7.0, math.inf], "hardswish": [-3.0, math.inf], "hardsigmoid": [-3.0, 3.0], "sigmoid": [-7.0, 7.0]}
"""Outside these a function is flat, to within 0.007, so its input needs no levels there."""
FACTOR_LEVELS = 255
"""A channel's factor is a whole number of 255ths, up to 1, so that an integer multiplication can undo it."""
GATE_STEPS = {"silu": 0.05, "hardswish": 6 / GATE_LEVELS}
GATE_ZERO = 128
"""Where channels have factors, the true values are rounded to these steps, around this level, to make the gate.

SiLU's gate rounds to 0 or 1 beyond 6.3, and hard-swish's levels are its gate.
"""


def along_channels(values: Tensor, x: Tensor) -> Tensor:
    """Shape a value for each channel to broadcast over `x`, which is [batch, channels, ...]."""
    return values.reshape(-1, *[1] * (x.dim() - 2))


def gated(function: str, x: Tensor, *, has_factors: bool = False) -> Tensor:
    """Compute `function` as an integer runtime does: SiLU and hard-swish are `x` times a gate of 8 bits."""
    if function == "hardsigmoid":
        return F.hardsigmoid(x)
    source = x
    if has_factors:
        step = torch.full((), GATE_STEPS[function], device=x.device)
        source = fake_quantize(x, step, -GATE_ZERO, GATE_LEVELS - GATE_ZERO)
        if function == "hardswish":
            return x * ((source / step + GATE_ZERO) / GATE_LEVELS).to(x.dtype)
    gate = torch.sigmoid(source) if function == "silu" else F.hardsigmoid(source)
    scale = torch.full((), 1 / GATE_LEVELS, device=x.device)
    return x * fake_quantize(gate, scale, 0, GATE_LEVELS).to(x.dtype)
