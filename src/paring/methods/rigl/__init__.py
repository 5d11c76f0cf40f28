"""`prune=rigl`: training a model that is sparse from the start.

Every so many steps, an update drops some of the weights that are kept, and brings back as many that were pruned.
"""

from typing import Any, Literal

from paring.callbacks.options import SCOPE_DOC, Restarting, Sharing, ranking_needs
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Count, Unit


class RiglOptions(Restarting):
    scope: Sharing = option("erk", doc=SCOPE_DOC)
    drop: Unit = option(
        0.3,
        doc="The share of each layer's kept weights that an update replaces at first. It falls to 0 along a cosine; 0 "
        "keeps the first masks",
    )
    mini_batch_pruning_frequency: Count = option(
        100, doc="The number of optimizer steps between two updates of the masks"
    )
    end: Unit = option(0.75, doc="The share of the training after which the masks no longer change")
    # These two are inherited from `Restarting`. RigL allows only one value for each, so they are no keys of its config.
    score: Any = option("random", config=False, keyword=Literal["random"])
    control: Literal["none"] = option("none", config=False)


register(Method("prune", "rigl", RiglOptions, f"{__name__}.callback.RigL", training="needed", needs=ranking_needs))
