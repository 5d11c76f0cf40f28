"""The classification task, with the metrics other than accuracy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import classification

from paring.errors import ParingError
from paring.records.metrics import Metric
from paring.scoring.classes import ClassScorer
from paring.scoring.logits import labelled_rows, logits_of
from paring.scoring.measures import Measure

_METRICS: dict[str, Callable[[int], Any]] = {
    "top5": lambda count: classification.MulticlassAccuracy(count, top_k=5, average="micro", validate_args=False),
    "f1": lambda count: classification.MulticlassF1Score(count, average="macro", validate_args=False),
    "balanced_accuracy": lambda count: classification.MulticlassRecall(count, average="none", validate_args=False),
}


@dataclass(frozen=True)
class MeasuredClassScorer(ClassScorer):
    """Its statistics are the measure's, and then the number of right answers."""

    name: str = "f1"

    def __post_init__(self) -> None:
        if self.name == "top5" and len(self.classes) <= 5:
            raise ParingError(f"task.metric=top5 needs more than five classes, but there are {len(self.classes)}")

    @property
    def metric(self) -> Metric:  # type: ignore[override]
        return Metric(self.name, higher_is_better=True)

    @cached_property
    def measure(self) -> Measure:
        return Measure(_METRICS[self.name](len(self.classes)))

    def require_fit(self, output: Any) -> None:
        super().require_fit(output)
        if (width := logits_of(output).shape[1]) != len(self.classes):
            raise ParingError(f"task.metric={self.name} needs one output for each class, but the model has {width}")

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        logits, labels = labelled_rows(output, target)
        loss, right = F.cross_entropy(logits.float(), labels), (logits.argmax(1) == labels).sum()
        return torch.cat([self.measure.statistics(float(loss), len(labels), logits, labels), right.cpu()[None]])

    def scores(self, statistics: Tensor) -> dict[str, float]:
        if self.name != "balanced_accuracy" or not statistics[1]:
            scores = self.measure.scores(self.name, statistics[:-1])
        else:  # torchmetrics' own mean would count a class that is predicted, and has no sample, as 0
            recalls, metric = self.measure.result(statistics[:-1]), self.measure.metric
            mean = float(recalls[metric.tp + metric.fn > 0].mean())  # type: ignore[operator]
            scores = {"loss": float(statistics[0] / statistics[1]), "count": float(statistics[1]), self.name: mean}
        return {**scores, "accuracy": float(statistics[-1]) / scores["count"]}
