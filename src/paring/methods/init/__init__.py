"""`prune=init`: pruning at initialisation."""

from typing import Any

from paring.callbacks.options import Restarting, ScoreName, ranking_needs
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Count


# `Restarting` has the options of every method that prunes and then trains from the initial weights, such as `sparsity`.
# With `keyword=Any`, a caller in Python may pass the score as a function too.
class InitOptions(Restarting):
    score: ScoreName = option(
        "snip",
        doc="What ranks single weights: [a built-in score](../research.md#scores), or `module.function`",
        keyword=Any,
    )
    iterations: Count | None = option(
        None,
        doc="In how many steps of scoring and pruning `sparsity` is reached; null: 100 for `synflow`, and otherwise 1",
    )


register(
    Method(
        "prune",
        "init",
        InitOptions,
        f"{__name__}.callback.PruningAtInit",
        training="needed",  # the method acts only in a run that trains
        needs=ranking_needs,  # says what the task and the target must support for the chosen score and scope
    )
)
