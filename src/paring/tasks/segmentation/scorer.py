"""Choosing a class for each pixel."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchmetrics.classification import MulticlassF1Score

from paring.data.images.pictures import sheet_of
from paring.errors import NothingScoredError, ParingError
from paring.records.metrics import Metric
from paring.scoring.classes import ClassScorer
from paring.scoring.logits import as_logits, labelled_rows, logits_of
from paring.scoring.measures import Measure
from paring.scoring.scorer import ScorerDefaults, summed_statistics


@dataclass(frozen=True)
class MaskScorer(ScorerDefaults, ClassScorer):
    """Scores by mean IoU, over all pixels and the classes that occur or are predicted.

    A target is [batch, height, width]. A class's IoU is F1 / (2 - F1), whose statistics grow with the classes, and not
    with their square.
    """

    metric = Metric("miou", higher_is_better=True)
    likely_causes = ("the masks number the classes otherwise than in training",)

    @cached_property
    def measure(self) -> Measure:
        return Measure(MulticlassF1Score(len(self.classes), average="none", validate_args=False))

    def require_fit(self, output: Any) -> None:
        shape = tuple(logits_of(output).shape)
        if len(shape) != 4 or shape[1] != len(self.classes):
            raise ParingError(
                f"a segmenter must give logits of [batch, {len(self.classes)}, height, width], but this gives {shape}. "
                "Try model=torchvision model.name=lraspp_mobilenet_v3_large."
            )

    def loss(self, output: Any, target: Tensor) -> Tensor:
        logits = logits_of(output)
        if not logits.is_cpu:  # picking the labelled pixels would wait for the device
            total = F.cross_entropy(
                as_logits(logits), target, ignore_index=-1, reduction="sum", label_smoothing=self.label_smoothing
            )
            return total / (target >= 0).sum().clamp_min(1)
        logits, labels = labelled_rows(output, target)
        if not len(labels):
            return 0 * logits.sum()  # a zero that has a gradient
        return F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)

    def statistics(self, output: Any, target: Tensor) -> Any:
        logits, labels = labelled_rows(output, target)
        loss = float(F.cross_entropy(logits.float(), labels))
        return self.measure.statistics(loss, len(labels), logits.argmax(1), labels)

    def _ious(self, statistics: Tensor) -> dict[int, float]:
        """Return the IoU of each class that occurs or is predicted. The measure's metric keeps the statistics."""
        f1 = self.measure.result(statistics)
        counts: Any = self.measure.metric
        seen = (counts.tp + counts.fp + counts.fn).nonzero()[:, 0].tolist()
        return {label: float(f1[label] / (2 - f1[label])) for label in seen}

    def scores(self, statistics: Tensor) -> dict[str, float]:
        loss, count = statistics[:2].tolist()
        if count < 0.5:
            raise NothingScoredError("the masks have no pixel with a class")
        ious = self._ious(statistics)
        return {"miou": sum(ious.values()) / len(ious), "loss": loss / count, "count": count}

    def class_scores(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> dict[int, float]:
        """Return the IoU of each class that occurs in the targets."""
        ious = self._ious(summed_statistics(self, outputs, targets))
        counts: Any = self.measure.metric
        return {label: iou for label, iou in ious.items() if counts.tp[label] + counts.fn[label]}

    def picture(self, images: Iterable[Any], targets: Iterable[Tensor], *outputs: Iterable[Any]) -> Image.Image | None:
        """Return a sheet of the first batch's images, with their true masks and those of each model."""
        first = next(iter(images))
        if not isinstance(first, Tensor):
            return None
        predicted = [logits_of(next(iter(batches))).argmax(1) for batches in outputs]
        return sheet_of(first, [next(iter(targets)), *predicted])

    def skill(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> float:
        """Return Cohen's kappa over the pixels."""
        statistics = summed_statistics(self, outputs, targets)
        self.measure.result(statistics)  # loads the counts into the metric
        counts: Any = self.measure.metric
        pixels = statistics[1]
        chance = float(((counts.tp + counts.fp) * (counts.tp + counts.fn)).sum() / pixels**2)
        accuracy = float(counts.tp.sum() / pixels)
        return (accuracy - chance) / (1 - chance) if chance < 1 else 1.0
