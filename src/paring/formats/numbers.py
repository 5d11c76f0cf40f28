"""The number formats of a quantized tensor. In each, a value is a level times a scale.

A level is a number that the format can hold: a whole number for "int", and an 8-bit float for "fp8".
"""

from collections.abc import Callable

import torch
from torch import Tensor

FP8_MAX = 448
"""The highest level of FP8 E4M3, which has 3 mantissa bits and no infinity."""

Rounding = Callable[[Tensor], Tensor]
"""Maps values that are within a format's range to its nearest levels, with ties to even."""


def round_to_fp8(values: Tensor) -> Tensor:
    return values.to(torch.float8_e4m3fn).to(values.dtype)


ROUNDINGS: dict[str, Rounding] = {"int": torch.round, "fp8": round_to_fp8}
STORAGE = {"int": torch.int8, "fp8": torch.float8_e4m3fn}
"""The type that holds each format's 8-bit levels."""
