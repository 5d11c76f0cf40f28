"""Pruning on a schedule."""

from paring.callbacks.masks import RankedPruning
from paring.methods.gradual import GradualOptions


class GradualPruning(RankedPruning):
    """Prunes by magnitude on the cubic schedule of Zhu and Gupta (2017): s(t) = end + (start - end)(1 - t)^3."""

    declared = GradualOptions
