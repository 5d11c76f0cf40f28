"""The plan for compressing a language model's layers (`Work`), and the new weights that come of it (`Outcome`).

The model is compressed one transformer block at a time. To "fit" a layer is to choose its compressed weight so that its
outputs on calibration text change little. `States` are a block's inputs for that text.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from paring.calibration.blockwise.layer_fits import DAMPING, LayerRounding, Pruning
from paring.formats.coded import Coded
from paring.formats.nm import Pattern
from paring.formats.unstructured import has_pruned_zeros
from paring.graph.blocks import Block, States

Entry = TypeVar("Entry")
Result = Tensor | Coded
"""A layer's new weight as [outputs, inputs], or the new value of any other parameter.

A rounded weight is `Coded`, which means that it is held as its number format stores it.
"""
Patterns = dict[str, Pattern | None]
"""An entry for each layer that is pruned, with its N:M pattern if it has one."""


def under(prefix: str, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Return the entries whose names have this prefix, under their names without it."""
    return {name.removeprefix(prefix): entry for name, entry in entries.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class FitSettings:
    """How a block's layers are fitted while they are pruned, or while they are rounded."""

    aimed: bool = False
    """Whether each layer is fitted to its outputs in the dense model, and so makes up for earlier layers' errors.

    Otherwise it is fitted to the outputs that its own dense weight gives on its present inputs.
    """
    drift: float = 0.5
    """A layer that adds to the residual stream makes up for this share of the error that is in the stream already."""
    damping: float = DAMPING  # what is added to the Hessian's diagonal, as a share of it
    sample_damping: float = 0.0
    """`sample_damping` * the layer's width / the number of calibration tokens is added to the Hessian's `damping`.

    A small sample of tokens shows chance correlations, and so needs more damping.
    """
    epochs: int = 0
    """The passes of gradient descent on the whole block that follow an aimed fit."""


@dataclass
class Outcome:
    """The new values of some parameters, and their sparsity patterns. A weight is listed under its layer's name."""

    results: dict[str, Result] = field(default_factory=dict)
    patterns: Patterns = field(default_factory=dict)


BlockStep = Callable[[int, Block, States, Outcome], Outcome]
"""A function that compresses a copy of one block, and returns the outcome, with names relative to the block.

It gets the block's number, the block, its inputs, and what the steps before this one did to it.
"""


@dataclass
class Work:
    """What to do to some layers, by their names."""

    prunings: dict[str, Pruning] = field(default_factory=dict)
    roundings: dict[str, LayerRounding] = field(default_factory=dict)
    pruning_fit: FitSettings = FitSettings()
    rounding_fit: FitSettings = FitSettings()
    keep_zeros: bool = True  # whether zeros from an earlier pruning stay zero
    removed: Collection[int] = ()
    """The numbers of the blocks that are left out."""
    refits_gaps: bool = False
    """Whether a block is refitted to make up for the removed blocks that follow it."""
    callbacks: dict[str, BlockStep] = field(default_factory=dict)
    """The steps for methods that run as an ordinary callback on each block, under the key "prune" or "quant"."""

    @property
    def patterns(self) -> Patterns:
        return {name: pruning.pattern for name, pruning in self.prunings.items()}

    @property
    def needs_data(self) -> bool:
        """Return whether any of the work uses calibration text, and not the weights alone."""
        return (
            bool(self.callbacks)
            or self.refits_gaps
            or any(pruning.solver or pruning.score for pruning in self.prunings.values())
            or any(rounding.rule != "nearest" or rounding.searched for rounding in self.roundings.values())
        )

    def within(self, prefix: str) -> "Work":
        """Return the work on the layers whose names have this prefix, under their names without it."""
        return replace(self, prunings=under(prefix, self.prunings), roundings=under(prefix, self.roundings))

    def kept(self, weight: Tensor, *, pruned: bool = False) -> Tensor:
        """Return the mask of the weights that may be non-zero. `pruned` says that this run has pruned the weight."""
        # `has_pruned_zeros` tells the zeros of an earlier pruning from those that rounding to a grid leaves.
        zeros_stay = pruned or (self.keep_zeros and has_pruned_zeros(weight))
        return weight != 0 if zeros_stay else torch.ones_like(weight, dtype=torch.bool)


def dequantized(result: Result) -> Tensor:
    """Return the result as a float tensor, decoding it if it is rounded."""
    return result.weight() if isinstance(result, Coded) else result
