"""A linear layer's weight as codes. Its inputs lie in groups, and in each a weight is level x scale - offset."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

Parts = dict[str, Tensor]
"""What a format stores besides the codes. Every format has `scales`, with a row for each output."""
_CACHED = 1 << 16  # values that stay in the processor's cache while every candidate is tried


def nonzero_scale(scale: Tensor) -> Tensor:
    """Return the scale with a tiny value in place of each zero, so that it can be divided by."""
    return scale.where(scale != 0, 1e-30)


class Grid(NamedTuple):
    """The values that each group can take. Each field is [outputs, groups, 1]. Levels run from `low` to `high`."""

    scale: Tensor
    low: Tensor
    high: Tensor
    offset: Tensor | None = None


class Format(ABC):
    """A way to store a linear layer's weight as codes: how its scales are fitted, and how it rounds."""

    bits: int
    has_zero = True
    """Zero is one of the values in every group, so a pruned weight stays zero."""

    @property
    @abstractmethod
    def title(self) -> str:
        """The format's name in reports."""

    @abstractmethod
    def bytes_for(self, outputs: int, inputs: int) -> float:
        """Return the bytes that a weight of this shape takes, with its scales."""

    @abstractmethod
    def fit(self, weight: Tensor, costs: Tensor | None) -> Parts:
        """Choose the scales that span each group, or with each input's `costs` those that lose least."""

    @abstractmethod
    def grid(self, parts: Parts) -> Grid:
        """Return the grid that the stored `parts` describe."""

    @abstractmethod
    def rescaled(self, parts: Parts, factors: Tensor) -> Parts:
        """Multiply the values by a factor for each of the `scales`, as nearly as the format can store it."""

    def nearest(self, values: Tensor) -> Tensor:
        """Return the nearest level to each value, which lies within the levels' range."""
        return values.round()

    def encode(self, levels: Tensor, grid: Grid) -> Tensor:
        """Return the uint8 code of each level."""
        return (levels - grid.low).to(torch.uint8)

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        """Return the level of each code."""
        return codes + grid.low

    def coded(self, weight: Tensor, parts: Parts) -> "Coded":
        """Round each weight to the nearest value of this grid."""
        grid = self.grid(parts)
        groups = weight.reshape(*grid.scale.shape[:2], -1)
        values = (groups if grid.offset is None else groups + grid.offset) / nonzero_scale(grid.scale)
        levels = self.nearest(values.clamp_(grid.low, grid.high))
        return Coded(self, self.encode(levels, grid).flatten(1), parts)

    def fitted(self, weight: Tensor, costs: Tensor | None = None) -> Parts:
        """Call `fit`, on a CPU for a few rows at a time."""
        rows = max(_CACHED // weight.shape[1], 1) if weight.is_cpu and costs is not None else len(weight)
        found = [self.fit(part, costs) for part in weight.split(rows)]
        return {key: torch.cat([parts[key] for parts in found]) for key in found[0]}


@dataclass(frozen=True)
class Coded:
    """A weight as its format stores it."""

    form: Format
    codes: Tensor
    """uint8 [outputs, inputs]"""
    parts: Parts

    def weight(self) -> Tensor:
        """Return the values that the codes stand for, as [outputs, inputs]."""
        grid = self.form.grid(self.parts)
        values = self.form.decode(self.codes.reshape(*grid.scale.shape[:2], -1), grid) * grid.scale
        return (values if grid.offset is None else values - grid.offset).flatten(1)

    def rescaled(self, factors: Tensor) -> "Coded":
        return replace(self, parts=self.form.rescaled(self.parts, factors))

    @classmethod
    def joined(cls, pieces: Sequence["Coded"]) -> "Coded":
        """Return the weight that has these pieces' rows."""
        parts = {key: torch.cat([piece.parts[key] for piece in pieces]) for key in pieces[0].parts}
        return cls(pieces[0].form, torch.cat([piece.codes for piece in pieces]), parts)
