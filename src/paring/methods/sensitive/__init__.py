"""`prune=sensitive`: pruning each layer as far as it can bear.

A scan prunes one layer at a time, to one sparsity after another, and measures how much the model loses. Each layer is
then pruned until its loss reaches a limit that all layers share. The options call that limit the "level".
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

    sparsity: Sparsity | None = option(None, doc="This share of zeros overall, at one loss level for all layers")
    acc_loss_threshold: Unit | None = option(None, doc="Or: each layer alone loses at most this share of the accuracy")
    max_drop: Annotated[float, Field(ge=0, le=100)] | None = option(
        None, doc="Or: the whole model, before any recovery, loses at most this many points"
    )
    delta_rate: ScanStep = option(0.1, doc="The step of the scan", keyword=float)
    metric: Literal["auto", "accuracy", "divergence"] = option(
        "auto", doc="The loss that the plan weighs; `accuracy` stands for the task's score"
    )
    per_weight: bool = option(True, doc="The common level is the loss for each weight in the layer")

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
