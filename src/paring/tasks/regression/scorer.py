"""Scores a model that predicts a number or a tensor.

`statistics` gives sums for one batch, and `scores` computes the figures from their totals over all batches. `logits_of`
picks the main tensor out of a model's output, which here holds the predicted values.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.image import PeakSignalNoiseRatio
from torchmetrics.regression import MeanAbsoluteError, MeanSquaredError

from paring.records.metrics import Metric
from paring.records.summaries import Figures
from paring.scoring.closeness import closeness
from paring.scoring.logits import flat_pair, logits_of, require_floats
from paring.scoring.measures import Measure
from paring.scoring.scorer import Outputs, Scorer, SplitTargets

_BEST_PSNR = 200.0  # replaces the infinite PSNR of an exact match, which JSON cannot hold


def _paired(output: Any, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the predicted values and their targets, both flat, leaving out the positions whose target is NaN."""
    values, target = flat_pair(logits_of(output), target)
    is_known = ~target.isnan()
    return (values, target) if is_known.all() else (values[is_known], target[is_known])


@dataclass(frozen=True)
class RegressionScorer(Scorer):
    """Scores by `rmse`, `mae` or `psnr`. `peak` is the range of the targets, which PSNR needs.

    With `mae` the loss is the absolute error. With the other metrics it is the squared error.
    """

    metric_name: str
    peak: float
    # The user is told this if the dense model scores poorly.
    likely_causes = ("the targets are in other units than in training",)
    require_fit = staticmethod(require_floats)  # refuses a model whose output is not floating-point

    @cached_property
    def metric(self) -> Metric:
        # `points=1.0` counts a drop in the metric's own units, and not in percentage points.
        return Metric(self.metric_name, higher_is_better=self.metric_name == "psnr", points=1.0)

    @cached_property
    def measure(self) -> Measure:
        """Return the torchmetrics metric, wrapped so that its statistics can be summed over batches."""
        if self.metric_name == "psnr":
            return Measure(PeakSignalNoiseRatio(data_range=self.peak), "psnr")
        if self.metric_name == "mae":
            return Measure(MeanAbsoluteError(), "mae")
        return Measure(MeanSquaredError(squared=False), "rmse")

    def loss(self, output: Any, target: Tensor) -> Tensor:
        values, target = _paired(output, target)
        if not len(target):
            return 0 * values.sum()  # a loss of zero on which `backward` can still be called
        return F.l1_loss(values, target) if self.metric_name == "mae" else F.mse_loss(values, target)

    def imitation(self, output: Any, teacher: Any) -> Tensor:
        return self.loss(output, logits_of(teacher))  # for distillation, the teacher's output is the target

    def statistics(self, output: Any, target: Tensor) -> Any:
        values, target = _paired(output, target)
        return self.measure.statistics(float(self.loss(values, target)), len(target), values, target)

    def scores(self, statistics: Tensor) -> Figures:
        scores = self.measure.scores(statistics)
        if self.metric_name == "psnr":
            scores["psnr"] = min(scores["psnr"], _BEST_PSNR)
        return scores

    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        # This gives how many values are close to the reference's, their summed squared error, and their number.
        return closeness(logits_of(output), logits_of(reference))

    def ignored(self, target: Tensor) -> Tensor:
        """Return a target of the same shape in which no position is scored."""
        return torch.full_like(target, torch.nan)

    def skill(self, outputs: Outputs, targets: SplitTargets) -> float:
        """Return the share of the targets' variance that is explained."""
        # The four sums are named where they are unpacked, below.
        sums = torch.zeros(4, dtype=torch.float64)
        for values, target in map(_paired, outputs, targets):
            values = values.cpu().double()
            target = target.cpu().double()
            sums += torch.stack([(values - target).square(), target, target.square(), torch.ones_like(target)]).sum(1)
        squared_error, target_sum, target_squares, count = sums.tolist()
        spread = target_squares - target_sum**2 / max(count, 1)  # the sum of squares about the mean
        return 1 - squared_error / spread if spread > 0 else 1.0
