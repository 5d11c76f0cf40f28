"""`prune=magnitude`: by ratio or threshold."""

from paring.callbacks.options import PRUNING_SOLVER, ByRank, ranking_needs
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Count, Positive


class MagnitudeOptions(ByRank):
    goals = ("sparsity", "ratios", "threshold")
    usual_goal = 0.5

    threshold: Positive | None = option(None, doc="In place of `sparsity`: remove the scores below this")
    mini_batch_pruning_frequency: Count = option(50, doc="Optimizer steps between updates")


register(
    Method(
        "prune",
        "magnitude",
        MagnitudeOptions,
        f"{__name__}.callback.MagnitudePruning",
        needs=ranking_needs,
        one_shot=True,
        solver=PRUNING_SOLVER,
    )
)
