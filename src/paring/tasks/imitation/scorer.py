"""Scoring and training a model by how close its outputs are to the dense model's."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import NothingScoredError, ParingError
from paring.graph.trees import Targets
from paring.records.metrics import Metric
from paring.scoring.closeness import closeness
from paring.scoring.logits import are_probabilities
from paring.scoring.scorer import evaluate
from paring.tasks.imitation.outputs import Part, float_outputs, without_padding

_BEST_SNR = 200.0  # in decibels; it stands for no error at all, which JSON cannot hold


def _log_probabilities(scores: Tensor, *, given: bool) -> Tensor:
    return (scores.clamp_min(1e-12).log() if given else scores).log_softmax(-1).clamp_min(-100)


@dataclass(frozen=True)
class ImitationScorer:
    """A target holds the dense model's floating-point outputs.

    The loss is the mean over the `parts` of the squared error divided by that part's variance. The score `signal` is
    one minus this loss, and `snr` is the same in decibels. `top_class` and `cosine` look along the first output's last
    axis.
    """

    name: str
    parts: Sequence[Part] = ()
    imitates_evaluation = True

    @property
    def metric(self) -> Metric:
        return Metric(self.name, higher_is_better=True)

    def require_fit(self, output: Any) -> None:
        if not float_outputs(output):
            raise ParingError("without labels, the model must give floating-point outputs to compare")

    @staticmethod
    def _paired(output: Any, reference: Any, target: Any = None) -> tuple[list[Tensor], list[Tensor]]:
        """Return both sides' outputs, on one device, in the same shapes, and without the target's padding."""
        ours, theirs = float_outputs(output), float_outputs(reference)
        if [y.squeeze().shape for y in ours] != [y.squeeze().shape for y in theirs]:
            raise ParingError(
                "the outputs have other shapes than the dense model's, as after a threshold or NMS. Compress the part "
                "of the model before that, or score it with paring.CustomTask"
            )
        target = reference if target is None else target
        last = target.value[-1] if isinstance(target, Targets) else None
        mask = last.cpu() if last is not None and last.dtype == torch.bool else None
        ours = without_padding([x.reshape(y.shape) for x, y in zip(ours, theirs, strict=True)], mask)
        return ours, [y.to(ours[0].device) for y in without_padding(theirs, mask)]

    def imitation(self, output: Any, teacher: Any) -> Tensor:
        ours, theirs = self._paired(output, teacher)
        errors = [torch.where(y.isfinite(), x - y, 0) for x, y in zip(ours, theirs, strict=True)]
        return torch.stack([part.of(errors).square().mean() / part.variance for part in self.parts]).mean()

    def loss(self, output: Any, target: Any) -> Tensor:
        return self.imitation(output, target)

    @torch.no_grad()
    def statistics(self, output: Any, target: Any) -> Tensor:
        """Return the sums of the loss, the values, the samples, the same top classes, the cosines and the vectors."""
        ours, theirs = (torch.atleast_1d(side[0]).nan_to_num(0, 0, -1e4) for side in self._paired(output, target))
        same, cosines = ours.argmax(-1) == theirs.argmax(-1), F.cosine_similarity(ours, theirs, -1, 1e-20)
        cosines = torch.where((ours == theirs).all(-1), 1, cosines)  # also where both are zero
        count = len(target)
        loss = float(self.loss(output, target)) * ours.numel()
        sums = [loss, ours.numel(), count, float(same.sum()), float(cosines.sum()), same.numel()]
        return torch.tensor(sums, dtype=torch.float64) * (count > 0)

    def scores(self, statistics: Tensor) -> dict[str, float]:
        loss, values, count, same, cosines, vectors = statistics.tolist()
        if count < 0.5:
            raise NothingScoredError("the data has no sample")
        loss /= values
        found = {"signal": 1 - loss, "top_class": same / vectors, "cosine": cosines / vectors}
        snr = -10 * math.log10(max(loss, 10 ** (-_BEST_SNR / 10)))
        return {self.name: found[self.name], "snr": snr, "loss": loss, "count": count}

    @torch.no_grad()
    def comparison(self, output: Any, reference: Any, target: Any) -> Tensor:
        """The divergence is KL(reference || output) for class scores, and else the loss."""
        ours, theirs = self._paired(output, reference, target)
        if self.name != "top_class":
            close = torch.stack([closeness(part.of(ours), part.of(theirs)) for part in self.parts])
            shares = [float((close[:, 0] / close[:, 2]).mean()), float(self.imitation(ours, theirs)), 1.0]
            return len(target) * torch.tensor(shares, dtype=torch.float64)
        x, y = (_log_probabilities(side[0], given=are_probabilities(theirs[0])) for side in (ours, theirs))
        same, divergence = x.argmax(-1) == y.argmax(-1), F.kl_div(x, y, log_target=True, reduction="sum")
        return torch.stack([same.sum(), divergence, divergence.new_tensor(same.numel())])

    def ignored(self, target: Any) -> Any:
        return Targets(target.value, 0)

    def skill(self, outputs: Iterable[Any], targets: Iterable[Any]) -> float:
        return evaluate(self, outputs, targets)[self.name]

    def likely_mistakes(self, outputs: Sequence[Any], targets: Sequence[Any]) -> tuple[str, list[str]]:
        return "", []
