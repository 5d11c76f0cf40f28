"""Pruning to a fixed target."""

from abc import ABC
from typing import Any

from paring.callbacks.masks import RankedPruning
from paring.methods.magnitude import MagnitudeOptions


class MagnitudePruning(RankedPruning, ABC):
    """Prunes every `mini_batch_pruning_frequency` optimizer steps while start_epoch <= epoch < end_epoch.

    The last mask stays. With no training it prunes at once. `sparsity` may be a map from globs to ratios.
    """

    declared = MagnitudeOptions

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """`GradualPruning` counts as one of these."""
        return (cls is MagnitudePruning and issubclass(other, RankedPruning)) or NotImplemented
