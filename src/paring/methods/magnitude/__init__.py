"""`prune=magnitude`: removing the smallest weights, either a given share of them or all below a threshold."""

from paring.callbacks.options import PRUNING_SOLVER, ByRank, ranking_needs
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Count, Positive


# `ByRank` has the options of the methods that prune the weights of lowest score, such as `sparsity` and `ratios`.
class MagnitudeOptions(ByRank):
    # A config gives one of these keys to say how far to prune. If it gives none, `sparsity` is `usual_goal`.
    goals = ("sparsity", "ratios", "threshold")
    usual_goal = 0.5

    threshold: Positive | None = option(None, doc="In place of `sparsity`: prune the weights whose score is below this")
    mini_batch_pruning_frequency: Count = option(
        50, doc="The number of optimizer steps between two updates of the masks"
    )


register(
    Method(
        "prune",
        "magnitude",
        MagnitudeOptions,
        f"{__name__}.callback.MagnitudePruning",
        needs=ranking_needs,  # says what the task and the target must support for the chosen score and scope
        # A language model that is compressed block by block is by default not trained, and the solver prunes it.
        one_shot=True,
        solver=PRUNING_SOLVER,
    )
)
