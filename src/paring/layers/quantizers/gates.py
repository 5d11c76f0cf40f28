"""SiLU, hard-swish and the hard sigmoid as integer operators compute them.

SiLU and hard-swish multiply their input by a gate, which is its sigmoid or hard sigmoid. Here the gate has 8 bits.
A grid is the set of values that a tensor is rounded to. Each of them is a whole number, its level, times a scale.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.formats.integers import fake_quantize

GATE_LEVELS = 255
"""A gate is a whole number of 255ths, from 0 to 1."""
GATES = ("sigmoid", "hardsigmoid")
# The float form of each function that a quantizer may compute in an activation's place.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
}
WINDOWS = {"silu": [-7.0, math.inf], "hardswish": [-3.0, math.inf], "hardsigmoid": [-3.0, 3.0], "sigmoid": [-7.0, 7.0]}
"""The interval of inputs that matters to each function.

Outside it the function is flat, to within 0.007, so the input's grid needs no levels there.
"""
FACTOR_LEVELS = 255
"""A channel's factor is a whole number of 255ths, up to 1, so that an integer multiplication can undo it.

A tensor's channels may each be divided by a factor before they are rounded, so that their ranges are more alike.
"""
GATE_STEPS = {"silu": 0.05, "hardswish": 6 / GATE_LEVELS}
GATE_ZERO = 128
"""Where channels have factors, the gate is computed from the undivided values, rounded to a fixed grid of 8 bits.

`GATE_STEPS` is the scale of that grid, and `GATE_ZERO` is its zero point. SiLU's grid can end at about 6.3, since its
gate rounds to 0 or 1 beyond that. On hard-swish's grid, a value's level is already its gate in 255ths.
"""


def along_channels(values: Tensor, x: Tensor) -> Tensor:
    """Reshape `values`, which has one for each channel, to broadcast over `x`, which is [batch, channels, ...]."""
    return values.reshape(-1, *[1] * (x.dim() - 2))


def gated(function: str, x: Tensor, *, has_factors: bool = False, float_gate: bool = False) -> Tensor:
    """Compute `function` as an integer runtime does: SiLU and hard-swish are `x` times a gate of 8 bits.

    `has_factors` says that the tensor's channels have factors, so that the gate's input is rounded too (`GATE_STEPS`).
    `float_gate` says that the runtime computes a hard-swish in float, and so too a SiLU whose channels have factors.
    """
    is_in_float = float_gate and (function == "hardswish" or has_factors)
    if function == "hardsigmoid" or is_in_float:  # a hard sigmoid is its own gate, which the caller rounds
        return FUNCTIONS[function](x)
    gate_input = x
    if has_factors:
        step = torch.full((), GATE_STEPS[function], device=x.device)
        gate_input = fake_quantize(x, step, -GATE_ZERO, GATE_LEVELS - GATE_ZERO)
        if function == "hardswish":  # the level of the rounded input is the gate itself, in 255ths
            return x * ((gate_input / step + GATE_ZERO) / GATE_LEVELS).to(x.dtype)
    gate = torch.sigmoid(gate_input) if function == "silu" else F.hardsigmoid(gate_input)
    scale = torch.full((), 1 / GATE_LEVELS, device=x.device)
    return x * fake_quantize(gate, scale, 0, GATE_LEVELS).to(x.dtype)
