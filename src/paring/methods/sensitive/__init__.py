"""`prune=sensitive`: pruning each layer as far as it can bear.

A scan prunes one layer at a time, to one sparsity after another, and measures how much the model loses. Each layer is
then pruned until its loss reaches a limit that all layers share.
"""

from typing import Annotated, Literal

from pydantic import Field

from paring.callbacks.options import Scanning, ScanStep, Scored, ranking_needs, scan_size
from paring.errors import ParingError
from paring.plugins.method import Method
from paring.plugins.options import option
from paring.plugins.registry import register
from paring.plugins.values import Sparsity, Unit


class SensitiveOptions(Scanning, Scored):
    # A config gives one of these keys to say how far to prune. If it gives none, `sparsity` is `usual_goal`.
    goals = ("sparsity", "acc_loss_threshold", "max_drop")
    usual_goal = 0.7

    sparsity: Sparsity | None = option(
        None, doc="The share of all the weights that are pruned. Each layer is pruned up to the same limit on its loss"
    )
    acc_loss_threshold: Unit | None = option(
        None, doc="In place of `sparsity`: the share of the accuracy that pruning any one layer alone may cost"
    )
    max_drop: Annotated[float, Field(ge=0, le=100)] | None = option(
        None, doc="In place of `sparsity`: the points of its score that the whole model may lose, before any training"
    )
    delta_rate: ScanStep = option(0.1, doc="The step between the sparsities that the scan tries", keyword=float)
    metric: Literal["auto", "accuracy", "divergence"] = option(
        "auto",
        doc="How a layer's loss is measured. `accuracy`: by the task's score; `divergence`: from the dense model's "
        "outputs; `auto`: `divergence` if the scan has it, except with `acc_loss_threshold`",
    )
    per_weight: bool = option(
        True,
        doc="Divide each layer's loss by its number of weights, so that large layers are pruned more. "
        "`acc_loss_threshold` ignores this",
    )

    def check(self, at: str, epochs: int | None) -> None:
        """Refuse options that cannot go together. `at` is the prefix of the keys in a message, such as "prune."."""
        super().check(at, epochs)
        if self.acc_loss_threshold is not None and self.metric == "divergence":
            raise ParingError(f"{at}acc_loss_threshold is a share of the accuracy, so it cannot use metric=divergence")


register(
    Method(
        "prune",
        "sensitive",
        SensitiveOptions,
        f"{__name__}.callback.SensitivePruning",
        keywords=scan_size,  # passes the number of samples to scan on, from the config's `sensitivity` section
        # What the task and the target must support, each with the setting that a refusal would name.
        needs=lambda config: {**ranking_needs(config), "scan": "prune=sensitive"},
    )
)
