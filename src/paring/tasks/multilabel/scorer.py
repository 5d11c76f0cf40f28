"""A yes or no for each label, with a sigmoid."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import NothingScoredError, ParingError
from paring.records.metrics import Metric
from paring.scoring.logits import logits_of
from paring.scoring.sigmoids import sigmoid_divergence, sigmoid_logits


@dataclass(frozen=True)
class MultiLabelScorer:
    """A target is [batch, labels] of 0 and 1. Macro F1 is over the labels that occur or are predicted."""

    classes: Sequence[str]
    metric: Metric
    probabilities: bool = False
    """The model ends in a sigmoid."""

    def _logits(self, output: Any) -> Tensor:
        return sigmoid_logits(output, probabilities=self.probabilities)

    def require_fit(self, output: Any) -> None:
        if (shape := tuple(logits_of(output).shape))[1:] != (len(self.classes),):
            raise ParingError(f"the model must give logits of [batch, {len(self.classes)}], but gives {shape}")

    def loss(self, output: Any, target: Tensor) -> Tensor:
        logits = self._logits(output)
        return F.binary_cross_entropy_with_logits(logits, target.to(logits).reshape_as(logits))

    def imitation(self, output: Any, teacher: Any) -> Tensor:
        return sigmoid_divergence(self._logits(output), self._logits(teacher))

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        """Return the summed loss, the samples, twice each label's true positives, and its yeses on both sides."""
        logits = self._logits(output).detach()
        target = target.to(logits).reshape_as(logits)
        logits, target = (side[target[:, 0] >= 0] for side in (logits, target))
        loss = F.binary_cross_entropy_with_logits(logits, target, reduction="sum") / logits.shape[1]
        said = (logits > 0).float()
        return torch.cat(
            [torch.stack([loss, loss.new_tensor(len(said))]), 2 * (said * target).sum(0), (said + target).sum(0)]
        )

    def scores(self, statistics: Tensor) -> dict[str, float]:
        (loss, count), (right, every) = statistics[:2].tolist(), statistics[2:].chunk(2)
        if count < 0.5:
            raise NothingScoredError("the data has no sample")
        score = right.sum() / every.sum() if self.metric.name == "micro_f1" else (right / every).nanmean()
        return {self.metric.name: float(score.nan_to_num(1.0)), "loss": loss / count, "count": count}

    def _totals(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> Tensor:
        return torch.stack([*map(self.statistics, outputs, targets)]).sum(0)

    def class_scores(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> dict[int, float]:
        right, every = self._totals(outputs, targets)[2:].chunk(2)
        return {label: float(right[label] / every[label]) if every[label] else 1.0 for label in range(len(every))}

    @torch.no_grad()
    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        ours, theirs = self._logits(output).cpu(), self._logits(reference).cpu()
        same = ((ours > 0) == (theirs > 0)).all(1).sum()
        return torch.tensor([float(same), float(sigmoid_divergence(ours, theirs)) * ours.numel(), len(ours)])

    def ignored(self, target: Tensor) -> Tensor:
        return torch.full_like(target, -1)

    def skill(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> float:
        return self.scores(self._totals(outputs, targets))[self.metric.name]

    def likely_mistakes(self, outputs: Sequence[Any], targets: Sequence[Tensor]) -> tuple[str, list[str]]:
        return "", ["the labels are in another order than in training (data.classes sets it)"]
