"""Predicting a number or a tensor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.image import PeakSignalNoiseRatio
from torchmetrics.regression import MeanAbsoluteError, MeanSquaredError

from paring.errors import ParingError
from paring.records.metrics import Metric
from paring.scoring.closeness import closeness
from paring.scoring.logits import logits_of
from paring.scoring.measures import Measure

_BEST_PSNR = 200.0  # stands for no error at all, which JSON cannot hold


def _paired(output: Any, target: Tensor) -> tuple[Tensor, Tensor]:
    """The values that have a target, which NaN is not. Only axes of length one may differ: nothing is broadcast."""
    values = logits_of(output)
    if values.squeeze().shape != target.squeeze().shape:
        raise ParingError(f"the model gives values of {tuple(values.shape)}, but the targets are {tuple(target.shape)}")
    values, target = values.flatten().float(), target.flatten().to(values.device).float()
    return (values, target) if (known := ~target.isnan()).all() else (values[known], target[known])


@dataclass(frozen=True)
class RegressionScorer:
    """`mae` trains on the absolute error, and the others on the squared one. `peak` is the targets' range, for PSNR."""

    name: str = "rmse"
    peak: float = 1.0

    @property
    def metric(self) -> Metric:
        return Metric(self.name, higher_is_better=self.name == "psnr", points=1.0)

    @cached_property
    def measure(self) -> Measure:
        if self.name == "psnr":
            return Measure(PeakSignalNoiseRatio(data_range=self.peak))
        return Measure(MeanAbsoluteError() if self.name == "mae" else MeanSquaredError(squared=False))

    def require_fit(self, output: Any) -> None:
        if not logits_of(output).is_floating_point():
            raise ParingError("a regressor must give floating-point values")

    def loss(self, output: Any, target: Tensor) -> Tensor:
        values, target = _paired(output, target)
        return (F.l1_loss if self.name == "mae" else F.mse_loss)(values, target) if len(target) else 0 * values.sum()

    def imitation(self, output: Any, teacher: Any) -> Tensor:
        return self.loss(output, logits_of(teacher))

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        values, known = _paired(output, target)
        statistics: Tensor = self.measure.statistics(float(self.loss(values, known)), len(known), values, known)
        return statistics

    def scores(self, statistics: Tensor) -> dict[str, float]:
        scores = self.measure.scores(self.name, statistics)
        return scores | {"psnr": min(scores["psnr"], _BEST_PSNR)} if self.name == "psnr" else scores

    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        return closeness(logits_of(output), logits_of(reference))

    def ignored(self, target: Tensor) -> Tensor:
        return torch.full_like(target, torch.nan)

    def skill(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> float:
        """The share of the targets' variance that is explained."""
        sums = torch.zeros(4, dtype=torch.float64)
        for values, target in map(_paired, outputs, targets):
            values, target = values.cpu().double(), target.cpu().double()
            sums += torch.stack([(values - target).square(), target, target.square(), torch.ones_like(target)]).sum(1)
        error, total, squares, count = sums.tolist()
        return 1 - error / spread if (spread := squares - total**2 / max(count, 1)) > 0 else 1.0

    def likely_mistakes(self, outputs: Sequence[Any], targets: Sequence[Tensor]) -> tuple[str, list[str]]:
        return "", ["the targets are in other units than in training"]
