"""A linear layer's weight as codes, each of which stands for a level.

The inputs of each row are divided into groups. Within a group, a weight is `level * scale - offset`. For example, with
levels from -8 to 7, a scale of 0.1 and no offset, the weight -0.3 has the level -3, which is stored as the code 5.
A "grid" is the set of values that a group's weights can take.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

Parts = dict[str, Tensor]
"""The tensors that a format stores besides the codes, by name. Every format has `scales`, with a row for each output.
"""
_CACHED_WEIGHTS = 1 << 16  # this many weights fit in the processor's cache while several scales are tried on them


def nonzero_scale(scale: Tensor) -> Tensor:
    """Return the scale with a tiny value in place of each zero, so that it can be divided by."""
    return scale.where(scale != 0, 1e-30)


def _joined(pieces: Sequence[Parts]) -> Parts:
    """Concatenate the parts of several pieces of a weight along their rows."""
    return {key: torch.cat([parts[key] for parts in pieces]) for key in pieces[0]}


class Grid(NamedTuple):
    """The values that each group can take. Each tensor is [outputs, groups, 1]. Levels run from `low` to `high`."""

    scale: Tensor
    low: Tensor | int
    high: Tensor | int
    offset: Tensor | None = None

    def shifted(self, weight: Tensor) -> Tensor:
        """Return the weight plus the offsets, as [outputs, groups, inputs of one group]."""
        groups = weight.reshape(*self.scale.shape[:2], -1)
        return groups if self.offset is None else groups + self.offset


class Format(ABC):
    """A way to store a linear layer's weight as codes: how its scales are fitted, and how it rounds."""

    title: str
    """The format's name in reports."""
    bits: int
    has_zero = True
    """Whether zero is one of the values in every group, so that a pruned weight stays zero."""

    @abstractmethod
    def bytes_for(self, outputs: int, inputs: int) -> float:
        """Return the bytes that a weight of this shape takes, with its scales."""

    @abstractmethod
    def fit(self, weight: Tensor, costs: Tensor | None) -> Parts:
        """Return the scales, and the format's other parts, for a weight of [outputs, inputs].

        Without `costs`, each group's grid spans all of its weights. `costs` says how much a squared error counts for
        each input. With them, several ranges are tried, and each group takes the one that loses least.
        """

    @abstractmethod
    def grid(self, parts: Parts) -> Grid:
        """Return the grid that the stored `parts` describe."""

    @abstractmethod
    def stored(self, scales: Tensor) -> Tensor:
        """Return scales, or offsets, as nearly as the format can store them."""

    def nearest(self, values: Tensor) -> Tensor:
        """Return the nearest level to each value. The values must lie within the range of the levels."""
        return values.round()

    def encode(self, levels: Tensor, grid: Grid) -> Tensor:
        """Return the uint8 code of each level."""
        return (levels - grid.low).to(torch.uint8)

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        """Return the level of each code."""
        return codes.float() + grid.low

    def _levels(self, shifted: Tensor, grid: Grid) -> Tensor:
        """Return the nearest level of the grid to each of the `shifted` weights."""
        return self.nearest((shifted / nonzero_scale(grid.scale)).clamp_(grid.low, grid.high))  # type: ignore[arg-type]

    def coded(self, weight: Tensor, parts: Parts) -> "Coded":
        """Round each weight to the nearest value of the grid that `parts` describe."""
        grid = self.grid(parts)
        levels = self._levels(grid.shifted(weight), grid)
        return Coded(self, self.encode(levels, grid).flatten(1), parts)

    def best_of(self, candidates: Sequence[Parts], weight: Tensor, costs: Tensor | None, **fixed: Tensor) -> Parts:
        """Choose for each group the candidate that rounds it with the least error, and return the chosen parts.

        Each candidate's parts are [outputs, groups]. `fixed` has the parts that all candidates share, which are added
        to the result. Without `costs`, the first candidate is taken for every group.
        """
        if costs is None:
            return fixed | candidates[0]
        errors = []  # for each candidate, each group's sum of squared errors times costs, as [outputs, groups]
        for parts in candidates:
            grid = self.grid(fixed | parts)
            shifted = grid.shifted(weight)
            error = self._levels(shifted, grid).mul_(grid.scale).sub_(shifted)
            errors.append(error.square_().mul_(costs.reshape(shifted.shape[1:])).sum(2))
        best = torch.stack(errors).argmin(0, keepdim=True)  # each group's best candidate, as [1, outputs, groups]
        return fixed | {
            key: torch.stack([parts[key] for parts in candidates]).gather(0, best)[0] for key in candidates[0]
        }

    def fitted(self, weight: Tensor, costs: Tensor | None) -> Parts:
        """Return what `fit` returns. On a CPU, ranges are tried on a few rows at a time, which stay in the cache."""
        rows = max(_CACHED_WEIGHTS // weight.shape[1], 1) if weight.is_cpu and costs is not None else len(weight)
        return _joined([self.fit(piece, costs) for piece in weight.split(rows)])


@dataclass(frozen=True)
class Coded:
    """A weight as its format stores it."""

    form: Format
    codes: Tensor
    """The code of each weight, as uint8 [outputs, inputs]."""
    parts: Parts

    def weight(self) -> Tensor:
        """Return the values that the codes stand for, as [outputs, inputs]."""
        grid = self.form.grid(self.parts)
        values = self.form.decode(self.codes.reshape(*grid.scale.shape[:2], -1), grid) * grid.scale
        return (values if grid.offset is None else values - grid.offset).flatten(1)

    def rescaled(self, factors: Tensor) -> "Coded":
        """Return the weight with its scales and any offsets times `factors`, rounded as the format stores them."""
        changed = {
            key: self.form.stored(self.parts[key] * factors) for key in self.parts.keys() & {"scales", "offsets"}
        }
        return replace(self, parts=self.parts | changed)

    @classmethod
    def joined(cls, pieces: Sequence["Coded"]) -> "Coded":
        """Concatenate several pieces of a weight along their rows."""
        codes = torch.cat([piece.codes for piece in pieces])
        return cls(pieces[0].form, codes, _joined([piece.parts for piece in pieces]))
