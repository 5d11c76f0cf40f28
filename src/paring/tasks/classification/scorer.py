"""Scores a classifier by the metrics other than plain accuracy."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.records.summaries import Figures
from paring.scoring.classes import TallyScorer
from paring.scoring.logits import labelled_rows, require_logits
from paring.scoring.scorer import as_statistics, mean_loss


@dataclass(frozen=True)
class MeasuredClassScorer(TallyScorer):
    """Scores by `top5`, by macro `f1` or by `balanced_accuracy`, and also reports the plain accuracy.

    `statistics` gives sums for one batch, and `scores` computes the figures from their totals over all batches.
    """

    metric_name: str = "f1"

    def __post_init__(self) -> None:
        if self.metric_name == "top5" and len(self.classes) <= 5:
            raise ParingError(f"task.metric=top5 needs more than five classes, but there are {len(self.classes)}")

    def require_fit(self, output: Any) -> None:
        """Refuse an output that is not [batch, classes]."""
        super().require_fit(output)
        advice = f". task.metric={self.metric_name} needs one output for each class"
        require_logits(output, "batch", len(self.classes), advice=advice)

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        """Return the statistics of `TallyScorer`, and then how many labels are among the five likeliest classes."""
        logits, labels = labelled_rows(output, target)  # without the samples that are not scored
        is_in_top_five = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        return torch.cat([super().statistics(output, target), as_statistics(is_in_top_five.sum())])

    def scores(self, statistics: Tensor) -> Figures:
        # The statistics are the summed loss, the count, the tally, and the top-5 hits. The tally has three rows, which
        # count for each class the right predictions, all the predictions, and the true labels.
        averaged = mean_loss(statistics)  # the `loss` and the `count`
        count = averaged["count"]
        right, predicted, true = statistics[2:-1].chunk(3)
        f1 = 2 * right / (predicted + true)  # NaN for a class that neither occurs nor is predicted
        metrics = {
            "top5": statistics[-1] / count,
            "f1": (f1 / f1.isfinite().sum()).nan_to_num(nan=0).sum(),  # the mean over the classes that have an F1
            "balanced_accuracy": (right / true)[true > 0].mean(),
        }
        return averaged | {self.metric_name: float(metrics[self.metric_name]), "accuracy": float(right.sum()) / count}
