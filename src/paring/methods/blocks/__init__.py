"""`shrink=blocks`: removing whole residual blocks."""

from paring.callbacks.options import Selecting
from paring.plugins.method import BlockSolver, Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Count, Share


class BlockOptions(Selecting):
    macs: Share | None = option(None, doc="The share of the MACs to keep; 0.8 unless `count` is given")
    count: Count | None = option(None, doc="In place of `macs`: how many blocks to remove")
    refit: bool = option(True, doc="Fit the layers beside each gap by least squares")
    goals = ("macs", "count")
    usual_goal = 0.8


register(
    Method(
        "shrink",
        "blocks",
        BlockOptions,
        f"{__name__}.callback.BlockPruning",
        exports=(f"{__name__}.callback.prune_blocks",),
        one_shot=True,
        solver=BlockSolver(f"{__name__}.blockwise.plan_removal"),
    )
)
