"""Scores a model that gives a yes or no for each label, with a sigmoid."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.records.summaries import Figures
from paring.scoring.logits import require_logits
from paring.scoring.scorer import ByClass, Outputs, SplitTargets, mean_loss
from paring.scoring.sigmoids import SigmoidScorer


class MultiLabelScorer(SigmoidScorer):
    """Scores by F1. A target is [batch, labels] of 0 and 1. Macro F1 is over the labels that occur or are predicted."""

    # The user is told this if the dense model scores poorly.
    likely_causes = ("the labels are in another order than in training (data.classes sets it)",)

    def require_fit(self, output: Any) -> None:
        require_logits(output, "batch", self.width)  # the shape must be [batch, number of labels]

    def loss(self, output: Any, target: Tensor) -> Tensor:
        logits = self.logits(output)
        return F.binary_cross_entropy_with_logits(logits, target.to(logits).reshape_as(logits))

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        """Return the summed loss, the number of samples, each label's numerator of F1, and each label's denominator."""
        logits = self.logits(output).detach()
        target = target.to(logits).reshape_as(logits)
        is_labelled = target[:, 0] >= 0  # the row of an ignored sample is all -1
        logits = logits[is_labelled]
        target = target[is_labelled]
        loss = F.binary_cross_entropy_with_logits(logits, target, reduction="sum") / logits.shape[1]
        says_yes = logits > 0
        totals = torch.stack([loss, is_labelled.sum()])
        # F1 is twice the true positives, divided by the predicted positives plus the actual ones.
        return torch.cat([totals, 2 * (says_yes * target).sum(0), (says_yes + target).sum(0)])

    def scores(self, statistics: Tensor) -> Figures:
        """Return the F1, the loss and the count, from the totals of `statistics` over all batches."""
        numerators, denominators = statistics[2:].chunk(2)
        if self.metric_name == "micro_f1":
            score = numerators.sum() / denominators.sum()
        else:
            score = (numerators / denominators).nanmean()
        # If no label occurs or is predicted, the score is 0 / 0, which counts as perfect.
        return {self.metric_name: float(score.nan_to_num(nan=1.0)), **mean_loss(statistics)}

    def class_scores(self, outputs: Outputs, targets: SplitTargets) -> ByClass:
        """Return each label's F1, which is 1 for a label that neither occurs nor is predicted."""
        statistics = torch.stack(list(map(self.statistics, outputs, targets))).sum(0)
        numerators, denominators = statistics[2:].chunk(2)
        return dict(enumerate((numerators / denominators).nan_to_num(nan=1.0).tolist()))
