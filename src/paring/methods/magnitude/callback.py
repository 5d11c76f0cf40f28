"""The callback of `prune=magnitude`, which prunes to a fixed sparsity, or prunes all weights below a threshold."""

from paring.callbacks.masks import RankedPruning
from paring.methods.magnitude import MagnitudeOptions


class MagnitudePruning(RankedPruning):
    """Prunes every `mini_batch_pruning_frequency` optimizer steps while start_epoch <= epoch < end_epoch.

    After that, the last mask stays. If there is no training, it prunes at once. `sparsity` is one share of zeros for
    all layers, or a dict that gives a share for each glob of layer names.
    """

    declared = MagnitudeOptions  # the options that this callback takes; the base class does all the work
