"""Choosing a class for each pixel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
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


@dataclass(frozen=True)
class MaskScorer(ClassScorer):
    """A target is [batch, height, width]. Mean IoU is over all pixels, and the classes that occur or are predicted.

    A class's IoU is F1 / (2 - F1), whose statistics grow with the classes, and not with their square.
    """

    metric = Metric("miou", higher_is_better=True)

    @cached_property
    def measure(self) -> Measure:
        return Measure(MulticlassF1Score(len(self.classes), average="none", validate_args=False))

    def require_fit(self, output: Any) -> None:
        if (shape := tuple(logits_of(output).shape))[1:2] != (len(self.classes),) or len(shape) != 4:
            raise ParingError(
                f"a segmenter must give logits of [batch, {len(self.classes)}, height, width], but this gives {shape}. "
                "Try model=torchvision model.name=lraspp_mobilenet_v3_large."
            )

    def loss(self, output: Any, target: Tensor) -> Tensor:
        if not (logits := logits_of(output)).is_cpu:  # picking the labelled pixels would wait for the device
            total = F.cross_entropy(
                as_logits(logits), target, ignore_index=-1, reduction="sum", label_smoothing=self.label_smoothing
            )
            return total / (target >= 0).sum().clamp_min(1)
        logits, labels = labelled_rows(output, target)
        return (
            F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing) if len(labels) else 0 * logits.sum()
        )

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        logits, labels = labelled_rows(output, target)
        loss = float(F.cross_entropy(logits.float(), labels))
        statistics: Tensor = self.measure.statistics(loss, len(labels), logits.argmax(1), labels)
        return statistics

    def _ious(self, statistics: Tensor) -> dict[int, float]:
        f1, state = self.measure.result(statistics), self.measure.metric.metric_state
        seen = (state["tp"] + state["fp"] + state["fn"]).nonzero()[:, 0].tolist()  # type: ignore[operator, union-attr]
        return {label: float(f1[label] / (2 - f1[label])) for label in seen}

    def scores(self, statistics: Tensor) -> dict[str, float]:
        loss, count = statistics[:2].tolist()
        if count < 0.5:
            raise NothingScoredError("the masks have no pixel with a class")
        ious = self._ious(statistics)
        return {"miou": sum(ious.values()) / len(ious), "loss": loss / count, "count": count}

    def class_scores(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> dict[int, float]:
        total = torch.stack([*map(self.statistics, outputs, targets)]).sum(0)
        ious, state = self._ious(total), self.measure.metric.metric_state
        return {label: iou for label, iou in ious.items() if state["tp"][label] + state["fn"][label]}

    def picture(self, images: Iterable[Any], targets: Iterable[Tensor], *outputs: Iterable[Any]) -> Image.Image | None:
        if not isinstance(first := next(iter(images)), Tensor):
            return None
        return sheet_of(first, [next(iter(targets)), *(logits_of(next(iter(side))).argmax(1) for side in outputs)])

    def skill(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> float:
        self.measure.result(total := torch.stack([*map(self.statistics, outputs, targets)]).sum(0))
        right, guessed, missed = (self.measure.metric.metric_state[name] for name in ("tp", "fp", "fn"))
        chance = float(((right + guessed) * (right + missed)).sum() / total[1] ** 2)  # type: ignore[operator, union-attr]
        return (float(right.sum() / total[1]) - chance) / (1 - chance) if chance < 1 else 1.0  # type: ignore[union-attr]

    def likely_mistakes(self, outputs: Sequence[Any], targets: Sequence[Tensor]) -> tuple[str, list[str]]:
        return "", ["the masks number the classes otherwise than in training"]
