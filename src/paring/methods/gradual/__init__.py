"""`prune=gradual`: pruning during training, to a sparsity that rises step by step."""

from paring.callbacks.options import ByRank, ranking_needs
from paring.errors import ParingError
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Sparsity


# `ByRank` has the options of the methods that prune the weights of lowest score, such as `sparsity` and `ratios`.
class GradualOptions(ByRank):
    goals = ("sparsity", "ratios")  # exactly one of these options says how far to prune
    usual_goal = 0.8  # the sparsity if neither is given

    # In Python this option may also be None, as `keyword` says.
    initial_sparsity: Sparsity = option(
        0.0, doc="The sparsity at the first update of the masks", keyword=Sparsity | None
    )

    def check(self, at: str, epochs: int | None) -> None:
        super().check(at, epochs)
        is_config = at != ""  # `at` is the keys' prefix, such as "prune.", and is empty for a callback's keywords
        # With `ratios` there is no `sparsity`, and any initial sparsity passes.
        if is_config and self.sparsity is not None and self.initial_sparsity > self.sparsity:
            raise ParingError(f"{at}initial_sparsity must not be above {at}sparsity")


# `needs` says what the task and the target must support for the chosen score and scope.
register(Method("prune", "gradual", GradualOptions, f"{__name__}.callback.GradualPruning", needs=ranking_needs))
