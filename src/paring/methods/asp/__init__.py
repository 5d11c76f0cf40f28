"""`prune=asp`: N:M masks that stay fixed."""

from paring.callbacks.options import PRUNING_SOLVER, Patterned, Scored, ranking_needs
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register


class AspOptions(Patterned, Scored):
    refit: bool = option(False, doc="Choose the masks, and correct the kept weights, with a short `prune=obs`")


register(
    Method(
        "prune",
        "asp",
        AspOptions,
        f"{__name__}.callback.ASP",
        rehearsal={"permute": False, "refit": False},
        needs=ranking_needs,
        one_shot=True,
        solver=PRUNING_SOLVER,
    )
)
