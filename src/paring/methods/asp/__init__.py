"""`prune=asp` (automatic sparsity): keeps N of every M weights, with masks that are chosen once and stay fixed."""

from paring.callbacks.options import PRUNING_SOLVER, Patterned, Scored, ranking_needs
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register


# `Patterned` has the options of the N:M pattern, and `Scored` the `score` that ranks the weights.
class AspOptions(Patterned, Scored):
    refit: bool = option(False, doc="Choose the masks, and correct the kept weights, with a short `prune=obs`")


register(
    Method(
        "prune",
        "asp",
        AspOptions,
        f"{__name__}.callback.ASP",
        rehearsal={"permute": False, "refit": False},  # cheap options for the trial on one batch before a long run
        needs=ranking_needs,  # what the task and the target must support, such as labels for the score
        one_shot=True,  # a model that is compressed block by block is not trained by default
        solver=PRUNING_SOLVER,  # this takes the callback's place for such a model
    )
)
