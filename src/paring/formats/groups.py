"""The weight formats of the library compressed-tensors: integers with a scale and a zero point for each group, and FP8.

A code is the integer that the file stores. It stands for the weight `(code - zero point) * scale`. `Parts` are the
tensors that are stored beside the codes, here "scales" and "zeros", which has the zero points. A "level" is a code
minus its zero point, and a `Grid` has each group's scale and its lowest and highest level.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from paring.formats.coded import Format, Grid, Parts
from paring.formats.integers import MIN_SCALE
from paring.formats.numbers import FP8_MAX, round_to_fp8

_SHARES = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.74, 0.68, 0.6, 0.5)
"""The shares of a group's full range that the search for its scale tries."""


@dataclass(frozen=True)
class IntegerFormat(Format):
    """Integers with a scale and a zero point for each group of inputs. Without a `group_size`, each row is one group.

    Codes run from 0 to `top`. A symmetric grid has its zero point at `middle`, so it has one more level below zero than
    above.
    """

    bits: int
    group_size: int | None
    symmetric: bool
    dtype: torch.dtype
    """The type in which the scales are stored."""
    rounds_inputs: bool = False
    """The runtime also rounds each token's inputs to 8 bits, with a scale from their largest magnitude."""

    @cached_property
    def title(self) -> str:  # type: ignore[override]
        return f"int{self.bits}"

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def bytes_for(self, outputs: int, inputs: int) -> float:
        bits_per_group = 8 * self.dtype.itemsize  # for the scale
        if not self.symmetric:
            bits_per_group += self.bits  # for the zero point
        return outputs * inputs * (self.bits + bits_per_group / (self.group_size or inputs)) / 8

    def groups(self, weight: Tensor) -> Tensor:
        """Return the weight as [outputs, groups, inputs of one group]."""
        return weight.reshape(len(weight), -1, self.group_size or weight.shape[1])

    def stored(self, scales: Tensor) -> Tensor:
        """Return the scales as the file holds them: positive, and rounded to `dtype`."""
        return scales.clamp_min(max(MIN_SCALE, torch.finfo(self.dtype).tiny)).to(self.dtype).float()

    def grid(self, parts: Parts) -> Grid:
        zeros = parts["zeros"][..., None]
        return Grid(parts["scales"][..., None], low=-zeros, high=self.top - zeros)

    def fit(self, weight: Tensor, costs: Tensor | None) -> Parts:
        """Return each group's scale and zero point: of the candidates, the pair that rounds it with the least error."""
        groups = self.groups(weight)
        low, high = groups.amin(2).clamp_max(0), groups.amax(2).clamp_min(0)
        span = 2 * torch.maximum(-low, high) if self.symmetric else high - low
        # `costs` says how much an error counts for each input. Without them there is no search, and `best_of` takes the
        # first candidate. The search tries each range with its zero point rounded down, and with it rounded up.
        roundings = [torch.round] if self.symmetric or costs is None else [torch.floor, torch.ceil]
        candidates = []
        for round_zero_point, share in product(roundings, _SHARES):
            scales = self.stored(share * span / self.top)
            if self.symmetric:
                zeros = torch.full_like(scales, self.middle)
            else:
                # This puts the middle of the group's values at the middle of the codes.
                zeros = round_zero_point(self.top / 2 - (low + high) / 2 / scales).clamp_(0, self.top)
            candidates.append({"scales": scales, "zeros": zeros})
        return self.best_of(candidates, weight, costs)


class Fp8Format(IntegerFormat):
    """8-bit floats of the kind E4M3, with a scale for each output. A code is the byte that holds such a float."""

    title = "fp8"

    def grid(self, parts: Parts) -> Grid:
        return Grid(parts["scales"][..., None], -FP8_MAX, FP8_MAX)

    def fit(self, weight: Tensor, costs: Tensor | None) -> Parts:
        return {"scales": self.stored(self.groups(weight).abs().amax(2) / FP8_MAX)}

    def nearest(self, values: Tensor) -> Tensor:
        return round_to_fp8(values)

    def encode(self, levels: Tensor, grid: Grid) -> Tensor:
        return levels.to(torch.float8_e4m3fn).view(torch.uint8)

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        return codes.view(torch.float8_e4m3fn).float()
