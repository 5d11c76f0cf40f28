"""`prune=obs`: second-order pruning in one shot, after the Optimal Brain Surgeon."""

from typing import Annotated

from pydantic import Field

from paring.callbacks.options import PRUNING_SOLVER, Patterned, ranking_needs
from paring.errors import ParingError
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Count, NotNegative, Positive, Scope, Sparsity, Whole


# `Patterned` has the options of N:M pruning, which keeps `n` of every `m` weights.
class ObsOptions(Patterned):
    # An option's `keyword` is the wider type that it accepts when it is passed in Python, and not in a config.
    sparsity: Sparsity | None = option(None, doc="The share of zeros; null: `n`:`m`")
    scope: Scope = option("global", doc="Share `sparsity` out by each layer's measured harm, or `uniform`ly")
    damping: Positive = option(0.01, doc="The pull towards the dense weights", keyword=NotNegative)
    iterations: Annotated[int, Field(ge=1, le=100_000)] = option(
        100, doc="Of the solver, for each layer", keyword=Whole
    )
    positions: Count = option(1 << 17, doc="Output positions sampled in each layer")
    refit_dense: bool = option(False, doc="Let the layers that stay dense compensate too")

    def check(self, at: str, epochs: int | None) -> None:
        super().check(at, epochs)
        # `at` is the prefix of the keys in a config, such as "prune.". It is empty for a callback's keywords, so only a
        # config is checked for this. 2:4 is the default, so any other pattern was set by the user.
        if at and self.sparsity is not None and (self.n, self.m) != (2, 4):
            raise ParingError(f"{at}sparsity and {at}n or {at}m cannot be used together")


register(
    Method(
        "prune",
        "obs",
        ObsOptions,
        f"{__name__}.callback.SecondOrderPruning",
        needs=ranking_needs,  # says what the task and the target must support for the chosen scope
        one_shot=True,  # a model that is compressed block by block is not trained by default
        solver=PRUNING_SOLVER,  # for such a model, this takes the callback's place
    )
)
