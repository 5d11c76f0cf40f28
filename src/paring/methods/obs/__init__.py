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
    sparsity: Sparsity | None = option(
        None, doc="The share of the weights that are pruned; null: keep `n` of every `m`"
    )
    scope: Scope = option(
        "global",
        doc="`global` shares `sparsity` out among the layers by the error that is measured in each; `uniform` gives "
        "every layer the same",
    )
    damping: Positive = option(
        0.01, doc="How strongly the refitted weights are pulled towards the dense ones", keyword=NotNegative
    )
    iterations: Annotated[int, Field(ge=1, le=100_000)] = option(
        100, doc="The solver's number of iterations for each layer", keyword=Whole
    )
    positions: Count = option(
        1 << 17, doc="The most output positions, such as pixels or tokens, that are sampled to fit each layer"
    )
    refit_dense: bool = option(
        False, doc="Refit the layers that are not pruned too, so that they make up for the pruned ones"
    )

    def check(self, at: str, epochs: int | None) -> None:
        super().check(at, epochs)
        is_config = at != ""  # `at` is the keys' prefix, such as "prune.", and is empty for a callback's keywords
        has_own_pattern = (self.n, self.m) != (2, 4)  # 2:4 is the default, so any other was set by the user
        if is_config and self.sparsity is not None and has_own_pattern:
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
