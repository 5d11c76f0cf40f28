"""What is to be done to a language model's layers, and what has become of them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from paring.calibration.blockwise.layer_fits import DAMPING, Pruning, Rounding
from paring.formats.coded import Coded
from paring.formats.nm import Pattern
from paring.formats.unstructured import has_pruned_zeros
from paring.graph.blocks import Block, States

Entry = TypeVar("Entry")
Result = Tensor | Coded
"""A layer's new weight as [outputs, inputs], or the new value of any other parameter."""
Patterns = dict[str, Pattern | None]
"""An entry for each layer that is pruned, with its N:M pattern if it has one."""


def under(prefix: str, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Return the entries whose names have this prefix, under their names without it."""
    return {name.removeprefix(prefix): entry for name, entry in entries.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class FitSettings:
    """How a block's layers are fitted while they are pruned, or while they are rounded."""

    aimed: bool = False
    """Whether the fit aims at the dense model's outputs, and not at each layer's own."""
    drift: float = 0.5
    """The share of the residual stream's error that a layer which adds to it makes up for."""
    damping: float = DAMPING
    sample_damping: float = 0.0
    """More damping, for each input for each token: few tokens show correlations that are not there."""
    epochs: int = 0
    """The passes of gradient descent on the whole block that follow an aimed fit."""


@dataclass
class Outcome:
    """What has become of some parameters. A weight goes by its layer's name."""

    results: dict[str, Result] = field(default_factory=dict)
    patterns: Patterns = field(default_factory=dict)


@dataclass
class Work:
    """What to do to some layers, by their names."""

    prunings: dict[str, Pruning] = field(default_factory=dict)
    roundings: dict[str, Rounding] = field(default_factory=dict)
    pruning_fit: FitSettings = FitSettings()
    rounding_fit: FitSettings = FitSettings()
    keep_zeros: bool = True
    removed: Collection[int] = ()
    """The numbers of the blocks that are left out."""
    refits_gaps: bool = False
    """Whether a block is refitted to make up for the removed blocks that follow it."""
    callbacks: dict[str, Callable[[int, Block, States, Outcome], Outcome]] = field(default_factory=dict)
    """For `prune` or `quant`, a method that acts through its callback: on a block's number, its copy and its inputs."""

    @property
    def is_aimed(self) -> bool:
        return self.pruning_fit.aimed or self.rounding_fit.aimed

    @property
    def patterns(self) -> Patterns:
        return {name: pruning.pattern for name, pruning in self.prunings.items()}

    @property
    def needs_data(self) -> bool:
        return (
            bool(self.callbacks)
            or self.refits_gaps
            or any(p.solver or p.score for p in self.prunings.values())
            or any(rounding.rule != "nearest" or rounding.searched for rounding in self.roundings.values())
        )

    def within(self, prefix: str) -> "Work":
        """Return the work on the layers whose names have this prefix, under their names without it."""
        return replace(self, prunings=under(prefix, self.prunings), roundings=under(prefix, self.roundings))

    def kept(self, weight: Tensor, *, pruned: bool = False) -> Tensor:
        """Return the mask of the weights that may be other than zero. `pruned` says that this run has pruned it."""
        held = pruned or (self.keep_zeros and has_pruned_zeros(weight))
        return weight != 0 if held else torch.ones_like(weight, dtype=torch.bool)


def dequantized(result: Result) -> Tensor:
    """Return the values that a result stands for."""
    return result.weight() if isinstance(result, Coded) else result
