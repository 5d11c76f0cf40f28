"""Pruning on a schedule."""

from paring.callbacks.masks import RankedPruning
from paring.methods.gradual import GradualOptions


class GradualPruning(RankedPruning):
    """Prunes by magnitude on the cubic schedule of Zhu and Gupta (2017): s(t) = end + (start - end)(1 - t)^3.

    s is the sparsity, which rises from `start` to `end` as t, the share of the pruning period that has passed, goes
    from 0 to 1. `RankedPruning` does the work, and this class only declares other options and defaults.
    """

    declared = GradualOptions
