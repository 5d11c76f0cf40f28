"""`shrink=blocks`: removing whole residual blocks."""

from paring.callbacks.options import Selecting
from paring.plugins.method import BlockSolver, Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Count, Names, Share


class BlockOptions(Selecting):
    exclude: Names = option((), doc="Globs of the names of blocks that must stay")
    macs: Share | None = option(None, doc="The share of the MACs (multiply-accumulates) to keep")
    count: Count | None = option(None, doc="In place of `macs`: how many blocks to remove")
    refit: bool = option(True, doc="Refit the remaining layers by least squares, to make up for the removed blocks")
    # A config gives one of these keys to say how much to remove. If it gives none, `macs` is `usual_goal`.
    goals = ("macs", "count")
    usual_goal = 0.8


register(
    Method(
        "shrink",
        "blocks",
        BlockOptions,
        f"{__name__}.callback.BlockPruning",
        exports=(f"{__name__}.callback.prune_blocks",),  # offered as `paring.prune_blocks`
        # A language model that is compressed block by block is by default not trained, and for such a model the solver
        # takes the callback's place.
        one_shot=True,
        solver=BlockSolver(f"{__name__}.blockwise.plan_removal"),
    )
)
