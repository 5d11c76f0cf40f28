"""Accuracy, ROC AUC and the foreground's IoU, of a model with one output."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import NothingScoredError, ParingError
from paring.records.metrics import ACCURACY, Metric
from paring.scoring.logits import logits_of
from paring.scoring.scorer import evaluate
from paring.scoring.sigmoids import sigmoid_divergence, sigmoid_logits

_BINS = 4096  # of the logit, in which each class's samples are counted, so that the ROC curve adds up over batches
_WIDEST = math.asinh(1e3)  # the bins are 0.004 wide at the threshold, and widen up to a logit of 1,000


@dataclass(frozen=True)
class BinaryScorer:
    """A target has a 0 or a 1 for each of the output's values, and -1 for one that is not scored."""

    metric: Metric
    probabilities: bool = False
    """The model ends in a sigmoid."""
    most_blocks = 200

    def _logits(self, output: Any) -> Tensor:
        return sigmoid_logits(output, probabilities=self.probabilities)

    def _labelled(self, output: Any, target: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._logits(output)
        if logits.squeeze().shape != target.squeeze().shape:
            raise ParingError(
                f"task=binary needs one output for each label, but the model gives {tuple(logits.shape)} for labels "
                f"of {tuple(target.shape)}. For a score for each class, see task=classification"
            )
        return logits.flatten(), target.flatten().to(logits)

    def require_fit(self, output: Any) -> None:
        if not logits_of(output).is_floating_point():
            raise ParingError("task=binary needs logits or probabilities, but the model gives whole numbers")

    def loss(self, output: Any, target: Tensor) -> Tensor:
        logits, labels = self._labelled(output, target)
        known = (labels >= 0).to(logits)
        total = F.binary_cross_entropy_with_logits(logits, labels.clamp_min(0), known, reduction="sum")
        return total / known.sum().clamp_min(1)

    def imitation(self, output: Any, teacher: Any) -> Tensor:
        return sigmoid_divergence(self._logits(output), self._logits(teacher))

    @torch.no_grad()
    def statistics(self, output: Any, target: Tensor) -> Tensor:
        """Return the summed loss, and then how many negatives and how many positives lie in each bin."""
        logits, labels = self._labelled(output, target)
        logits, labels = logits[labels >= 0], labels[labels >= 0]
        loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        from_threshold = (logits.nan_to_num().asinh() * (_BINS / 2 / _WIDEST)).ceil()
        bins = (from_threshold + _BINS // 2 - 1).clamp(0, _BINS - 1).long()
        counts = (bins + _BINS * (labels > 0.5)).bincount(minlength=2 * _BINS)
        return torch.cat([loss[None], counts.float()])

    def scores(self, statistics: Tensor) -> dict[str, float]:
        negatives, positives = counts = statistics[1:].double().reshape(2, _BINS)
        (rejected, false), (missed, found) = counts.reshape(2, 2, -1).sum(2).tolist()
        if (count := rejected + false + missed + found) < 0.5:
            raise NothingScoredError("the data has no sample with a label")
        scores = {"accuracy": (rejected + found) / count, "loss": float(statistics[0]) / count, "count": count}
        scores["iou"] = found / (count - rejected) if count > rejected else 1.0
        if pairs := (rejected + false) * (missed + found):
            scores["auc"] = float(positives @ (negatives.cumsum(0) - negatives / 2)) / pairs
        elif self.metric.name == "auc":
            raise NothingScoredError("ROC AUC needs samples of both classes")
        return scores

    @torch.no_grad()
    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        ours, theirs = self._logits(output).cpu(), self._logits(reference).cpu()
        same = int(((ours > 0) == (theirs > 0)).sum())
        return torch.tensor([same, float(sigmoid_divergence(ours, theirs)) * ours.numel(), ours.numel()])

    def ignored(self, target: Tensor) -> Tensor:
        return torch.full_like(target, -1)

    def skill(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> float:
        """Twice the ROC AUC, less one. With one class alone, chance is unknown."""
        by_accuracy = replace(self, metric=ACCURACY)
        return 2 * evaluate(by_accuracy, outputs, targets).get("auc", 1.0) - 1

    def likely_mistakes(self, outputs: Sequence[Any], targets: Sequence[Tensor]) -> tuple[str, list[str]]:
        return "", ["the labels 0 and 1 mean the opposite of what they did in training"]
