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
    """Scores by a metric of torchmetrics. Its statistics are the measure's, and then the number of right answers."""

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
        width = logits_of(output).shape[1]
        if width != len(self.classes):
            raise ParingError(f"task.metric={self.name} needs one output for each class, but the model has {width}")

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        logits, labels = labelled_rows(output, target)
        loss = F.cross_entropy(logits.float(), labels)
        right = (logits.argmax(1) == labels).sum()
        return torch.cat([self.measure.statistics(float(loss), len(labels), logits, labels), right.cpu()[None]])

    def scores(self, statistics: Tensor) -> dict[str, float]:
        loss, count = statistics[:2]
        if self.name == "balanced_accuracy" and count:
            # torchmetrics' own mean would count a class that is predicted, and has no sample, as 0.
            recalls = self.measure.result(statistics[:-1])
            counts: Any = self.measure.metric
            mean = float(recalls[counts.tp + counts.fn > 0].mean())
            scores = {"loss": float(loss / count), "count": float(count), self.name: mean}
        else:
            scores = self.measure.scores(self.name, statistics[:-1])
        return {**scores, "accuracy": float(statistics[-1]) / scores["count"]}
