"""A yes or no for each label, with a sigmoid."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import NothingScoredError, ParingError
from paring.scoring.logits import logits_of
from paring.scoring.scorer import summed_statistics
from paring.scoring.sigmoids import SigmoidScorer, sigmoid_divergence


@dataclass(frozen=True)
class MultiLabelScorer(SigmoidScorer):
    """Scores by F1. A target is [batch, labels] of 0 and 1. Macro F1 is over the labels that occur or are predicted."""

    classes: Sequence[str]
    likely_causes = ("the labels are in another order than in training (data.classes sets it)",)

    def require_fit(self, output: Any) -> None:
        shape = tuple(logits_of(output).shape)
        if shape[1:] != (len(self.classes),):
            raise ParingError(f"the model must give logits of [batch, {len(self.classes)}], but gives {shape}")

    def loss(self, output: Any, target: Tensor) -> Tensor:
        logits = self.logits(output)
        return F.binary_cross_entropy_with_logits(logits, target.to(logits).reshape_as(logits))

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        """Return the summed loss, the samples, each label's numerator of F1, and each label's denominator."""
        logits = self.logits(output).detach()
        target = target.to(logits).reshape_as(logits)
        known = target[:, 0] >= 0
        logits, target = logits[known], target[known]
        loss = F.binary_cross_entropy_with_logits(logits, target, reduction="sum") / logits.shape[1]
        predicted = (logits > 0).float()
        totals = torch.stack([loss, loss.new_tensor(len(logits))])
        return torch.cat([totals, 2 * (predicted * target).sum(0), (predicted + target).sum(0)])

    def scores(self, statistics: Tensor) -> dict[str, float]:
        loss, count = statistics[:2].tolist()
        if count < 0.5:
            raise NothingScoredError("the data has no sample")
        numerators, denominators = statistics[2:].chunk(2)
        if self.metric.name == "micro_f1":
            score = numerators.sum() / denominators.sum()
        else:
            score = (numerators / denominators).nanmean()
        return {self.metric.name: float(score.nan_to_num(1.0)), "loss": loss / count, "count": count}

    def class_scores(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> dict[int, float]:
        """Return each label's F1, which is 1 for a label that neither occurs nor is predicted."""
        numerators, denominators = summed_statistics(self, outputs, targets)[2:].chunk(2)
        return dict(enumerate((numerators / denominators).nan_to_num(1.0).tolist()))

    @torch.no_grad()
    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        ours, theirs = self.logits(output).cpu(), self.logits(reference).cpu()
        same = ((ours > 0) == (theirs > 0)).all(1).sum()
        return torch.tensor([float(same), float(sigmoid_divergence(ours, theirs)) * ours.numel(), len(ours)])

    def skill(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> float:
        return self.scores(summed_statistics(self, outputs, targets))[self.metric.name]
