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

    The loss is the mean over the `parts` of the squared error divided by that part's variance. The score `signal` is
    one minus this loss, and `snr` is the signal-to-noise ratio that the loss amounts to, in decibels. `top_class` and
    `cosine` compare the vectors along the last axis of the first output.
    """

    metric_name: str
    parts: Sequence[Part] = ()
    imitates_evaluation = True

    @staticmethod
    def _paired(output: Any, reference: Any, target: Any = None) -> tuple[list[Tensor], list[Tensor]]:
        """Return the floating-point tensors of `output` and of `reference`, on one device and in the same shapes.

        For texts, the target's last tensor is the mask of the real tokens, and the padding is removed from both sides.
        If no `target` is given, `reference` is the target.
        """
        ours, theirs = float_outputs(output), float_outputs(reference)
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
        errors = [torch.where(y.isfinite(), x - y, 0) for x, y in zip(ours, theirs, strict=True)]
        return torch.stack([part.of(errors).square().mean() / part.variance for part in self.parts]).mean()

    imitation = loss

    @torch.no_grad()
    def statistics(self, output: Any, target: Any) -> Tensor:
        """Return six sums. Those of values and vectors are taken over the first output.

        They are the loss weighted by the number of values, that number, the number of samples, the number of vectors
        with the dense model's top class, the summed cosines, and the number of vectors.
        """
        ours, theirs = (torch.atleast_1d(side[0]).nan_to_num(0, 0, -1e4) for side in self._paired(output, target))
        same = ours.argmax(-1) == theirs.argmax(-1)
        cosines = F.cosine_similarity(ours, theirs, dim=-1, eps=1e-20)
        cosines = torch.where((ours == theirs).all(-1), 1, cosines)  # equal vectors count as 1, even if both are zero
        loss = float(self.loss(output, target)) * ours.numel()
        statistics = as_statistics(loss, ours.numel(), len(target), same.sum(), cosines.sum(), same.numel())
        return statistics if len(target) else torch.zeros_like(statistics)  # an ignored target has no sample

    def scores(self, statistics: Tensor) -> Figures:
        loss = mean_loss(statistics)["loss"]  # a mean over the values, whereas `count` is of the samples
        count, same, cosines, vectors = statistics[2:].tolist()
        metrics = {"signal": 1 - loss, "top_class": same / vectors, "cosine": cosines / vectors}
        snr = -10 * math.log10(max(loss, _LEAST_NOISE))
        return {self.metric_name: metrics[self.metric_name], "snr": snr, "loss": loss, "count": count}

    @torch.no_grad()
    def comparison(self, output: Any, reference: Any, target: Any) -> Tensor:
        """Compare with the reference. The divergence is KL(reference || output) for class scores, and else the loss."""
        ours, theirs = self._paired(output, reference, target)
        if self.metric_name != "top_class":
            by_part = torch.stack([closeness(part.of(ours), part.of(theirs)) for part in self.parts])
            close, _, counts = by_part.T
            return len(target) * as_statistics((close / counts).mean(), self.loss(ours, theirs), 1)
        sides = [ours[0], theirs[0]]  # the class scores are the first output
        if are_probabilities(theirs[0]):
            sides = [side.clamp_min(LEAST_PROBABILITY).log() for side in sides]
        return agreement(*(side.log_softmax(-1).clamp_min(LEAST_LOG_PROBABILITY) for side in sides))
