"""Scoring and training a model by how close its outputs are to the dense model's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import ParingError
from paring.graph.trees import Targets
from paring.records.summaries import Figures
from paring.scoring.closeness import agreement, closeness
from paring.scoring.logits import LEAST_LOG_PROBABILITY, LEAST_PROBABILITY, are_probabilities
from paring.scoring.scorer import Scorer, as_statistics, mean_loss
from paring.tasks.imitation.outputs import Part, float_outputs, without_padding

_LEAST_NOISE = 1e-20  # gives an exact match an SNR of 200 decibels, since JSON cannot hold an infinite one


@dataclass(frozen=True)
class ImitationScorer(Scorer):
    """Scores a model against a target that holds the dense model's floating-point outputs.

    Each of the `parts` is one output, or a run of its channels. A part's loss is its mean squared error divided by its
    variance, and the whole loss is the mean of those.

    The score `signal` is one minus this loss, and `snr` is the signal-to-noise ratio that the loss amounts to, in
    decibels. `top_class` and `cosine` compare the vectors along the last axis of the first output.
    """

    metric_name: str
    parts: Sequence[Part] = ()
    imitates_evaluation = True  # the targets come from a model in evaluation mode, so training runs in that mode too

    @staticmethod
    def _paired(output: Any, reference: Any, target: Any = None) -> tuple[list[Tensor], list[Tensor]]:
        """Return the floating-point tensors of `output` and of `reference`, on one device and in the same shapes.

        For texts, the target's last tensor is the mask of the real tokens, and the padding is removed from both.
        If no `target` is given, `reference` is the target.
        """
        ours = float_outputs(output)
        theirs = float_outputs(reference)
        if [y.squeeze().shape for y in ours] != [y.squeeze().shape for y in theirs]:
            raise ParingError(
                "the outputs have other shapes than the dense model's, as after a threshold or NMS. Compress the part "
                "of the model before that, or score it with paring.CustomTask"
            )
        target = reference if target is None else target
        has_mask = isinstance(target, Targets) and target.value[-1].dtype == torch.bool
        mask = target.value[-1].cpu() if has_mask else None
        ours = without_padding([x.reshape(y.shape) for x, y in zip(ours, theirs, strict=True)], mask)
        return ours, [y.to(ours[0].device) for y in without_padding(theirs, mask)]

    def loss(self, output: Any, target: Any) -> Tensor:
        ours, theirs = self._paired(output, target)
        # A value counts as no error where the dense model's own is infinite or NaN.
        errors = [torch.where(y.isfinite(), x - y, 0) for x, y in zip(ours, theirs, strict=True)]
        return torch.stack([part.of(errors).square().mean() / part.variance for part in self.parts]).mean()

    imitation = loss  # the loss against a teacher's output, which distillation uses

    @torch.no_grad()
    def statistics(self, output: Any, target: Any) -> Tensor:
        """Return six numbers that can be summed over batches. The values and vectors are those of the first output.

        0. The loss times the number of values.
        1. The number of values.
        2. The number of samples.
        3. The number of vectors whose top class is the dense model's.
        4. The sum of the cosines between the two models' vectors.
        5. The number of vectors.
        """
        first_outputs = [torch.atleast_1d(tensors[0]) for tensors in self._paired(output, target)]
        # A model may rule a class out with minus infinity, so that stays a very low score.
        ours, theirs = [y.nan_to_num(nan=0, posinf=0, neginf=-1e4) for y in first_outputs]
        agrees = ours.argmax(-1) == theirs.argmax(-1)
        cosines = F.cosine_similarity(ours, theirs, dim=-1, eps=1e-20)
        cosines = torch.where((ours == theirs).all(-1), 1, cosines)  # equal vectors count as 1, even if both are zero
        loss_sum = float(self.loss(output, target)) * ours.numel()
        statistics = as_statistics(loss_sum, ours.numel(), len(target), agrees.sum(), cosines.sum(), agrees.numel())
        # A target of length 0 marks a batch that must not be scored. A process of a distributed run executes such
        # a batch only to keep in step with the others.
        return statistics if len(target) else torch.zeros_like(statistics)

    def scores(self, statistics: Tensor) -> Figures:
        """Return the metric, the SNR, the loss and the count, from the totals of the six `statistics`."""
        loss = mean_loss(statistics)["loss"]  # a mean over the values, whereas `count` is of the samples
        count, agreeing, cosine_sum, vectors = statistics[2:].tolist()
        metrics = {"signal": 1 - loss, "top_class": agreeing / vectors, "cosine": cosine_sum / vectors}
        snr = -10 * math.log10(max(loss, _LEAST_NOISE))
        return {self.metric_name: metrics[self.metric_name], "snr": snr, "loss": loss, "count": count}

    @torch.no_grad()
    def comparison(self, output: Any, reference: Any, target: Any) -> Tensor:
        """Return three sums: the agreement with the `reference` output, the divergence from it, and their count.

        For class scores, a vector agrees if it has the same top class, and the divergence is KL(reference || output).
        For other outputs, the agreement is the share of values that are close, and the divergence is the loss. Both of
        those are then weighted by the number of samples.
        """
        ours, theirs = self._paired(output, reference, target)
        if self.metric_name != "top_class":
            # `closeness` gives the number of close values, the summed squared error, and the number of values.
            by_part = torch.stack([closeness(part.of(ours), part.of(theirs)) for part in self.parts])
            close_values, _, all_values = by_part.T
            share_close = (close_values / all_values).mean()
            count = len(target)
            return as_statistics(count * share_close, count * self.loss(ours, theirs), count)
        both_scores = [ours[0], theirs[0]]  # the class scores are the first output
        if are_probabilities(theirs[0]):
            both_scores = [scores.clamp_min(LEAST_PROBABILITY).log() for scores in both_scores]
        log_probabilities = [scores.log_softmax(-1).clamp_min(LEAST_LOG_PROBABILITY) for scores in both_scores]
        return agreement(*log_probabilities)
