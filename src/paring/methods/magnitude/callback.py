"""Pruning to a fixed target."""

from paring.callbacks.masks import RankedPruning
from paring.methods.magnitude import MagnitudeOptions


class MagnitudePruning(RankedPruning):
    """Prunes every `mini_batch_pruning_frequency` optimizer steps while start_epoch <= epoch < end_epoch.

    After that, the last mask stays. If there is no training, it prunes at once. `sparsity` may be a map from globs to
    ratios.
    """

    declared = MagnitudeOptions
