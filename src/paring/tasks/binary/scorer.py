"""Accuracy, ROC AUC and the foreground's IoU, of a model with one output."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import NothingScoredError
from paring.records.summaries import Figures
from paring.scoring.logits import flat_pair, require_floats
from paring.scoring.scorer import Outputs, SplitTargets, as_statistics, evaluate, mean_loss
from paring.scoring.sigmoids import SigmoidScorer

# The logits of each class are counted in a histogram, since histograms add up over batches and give the ROC curve.
# The bins are evenly spaced in asinh(logit). So they are 0.004 wide at the threshold of 0, and widen away from it.
_BINS = 4096
_LAST_EDGE = math.asinh(1e3)  # the bins cover the logits from -1,000 to 1,000


class BinaryScorer(SigmoidScorer):
    """Scores a yes or no. A target has a 0 or a 1 for each of the output's values, or -1 for one that is not scored.

    `statistics` gives sums for one batch, and `scores` computes the figures from their totals over all batches.
    """

    most_blocks = 200  # for the score's error bar, the samples are divided into at most this many blocks
    # The user is told of these if the dense model scores poorly.
    likely_causes = ("the labels 0 and 1 mean the opposite of what they did in training",)
    require_fit = staticmethod(require_floats)  # refuses a model whose output is not floating-point

    def _labelled(self, output: Any, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and their labels, both flat. The `advice` ends the error if their sizes differ."""
        return flat_pair(self.logits(output), target, advice=". For a score for each class, see task=classification")

    def loss(self, output: Any, target: Tensor) -> Tensor:
        logits, labels = self._labelled(output, target)
        known = (labels >= 0).to(logits)
        total = F.binary_cross_entropy_with_logits(logits, labels.clamp_min(0), weight=known, reduction="sum")
        return total / known.sum().clamp_min(1)

    @torch.no_grad()
    def statistics(self, output: Any, target: Tensor) -> Tensor:
        """Return the summed loss, and then how many negatives and how many positives lie in each bin."""
        logits, labels = self._labelled(output, target)
        logits = logits[labels >= 0]
        labels = labels[labels >= 0]
        loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        # Count the bins from the threshold. Rounding up puts a logit of exactly 0 in the last bin that predicts no.
        from_threshold = (logits.nan_to_num(nan=0).asinh() * (_BINS / 2 / _LAST_EDGE)).ceil()
        bins = (from_threshold + _BINS // 2 - 1).clamp(0, _BINS - 1).long()
        # The positives are counted in a second histogram, which follows that of the negatives.
        counts = (bins + _BINS * (labels > 0.5)).bincount(minlength=2 * _BINS)
        return torch.cat([loss[None], counts])

    def scores(self, statistics: Tensor) -> Figures:
        """Return the accuracy, the loss, the IoU and, if both classes occur, the AUC."""
        counts = statistics[1:].double().reshape(2, _BINS)
        negatives, positives = counts
        # In each of the two histograms, the first half of the bins predicts no and the second half predicts yes.
        true_negatives, false_positives, false_negatives, true_positives = counts.reshape(4, -1).sum(1).tolist()
        count = float(counts.sum())
        loss_and_count = mean_loss(as_statistics(statistics[0], count))
        scores = {
            "accuracy": (true_negatives + true_positives) / count,
            **loss_and_count,
            # The IoU's denominator is the union of the true and the predicted foreground: all but the true negatives.
            "iou": true_positives / (count - true_negatives) if count > true_negatives else 1.0,
        }
        # AUC is the share of the (negative, positive) pairs in which the positive has the higher logit. A pair within
        # one bin counts as a half.
        if pairs := (true_negatives + false_positives) * (false_negatives + true_positives):
            scores["auc"] = float(positives @ (negatives.cumsum(0) - negatives / 2)) / pairs
        elif self.metric_name == "auc":
            raise NothingScoredError("ROC AUC needs samples of both classes")
        return scores

    def skill(self, outputs: Outputs, targets: SplitTargets) -> float:
        """Return the ROC AUC, rescaled so that chance gives 0 and a perfect ranking gives 1.

        If only one class occurs, there is no AUC, and the result is 1.
        """
        # A scorer whose metric is "auc" would refuse data in which only one class occurs.
        by_accuracy = replace(self, metric_name="accuracy")
        return 2 * evaluate(by_accuracy, outputs, targets).get("auc", 1.0) - 1
