"""`prune=srste`: keeping N of every M weights, with masks that are chosen anew as the weights train.

SR-STE stands for the sparse-refined straight-through estimator. Pruned weights still get gradients, and may come back.
"""

from paring.callbacks.options import Patterned, Scored, ranking_needs
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import NotNegative


class SrsteOptions(Patterned, Scored):
    decay: NotNegative = option(
        2e-4, doc="Pulls the pruned weights towards zero, by adding `decay` x weight to the gradient of each"
    )


register(Method("prune", "srste", SrsteOptions, f"{__name__}.callback.SRSTE", training="needed", needs=ranking_needs))
