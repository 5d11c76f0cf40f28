"""The handler of the task `regression`, for models that predict a number, a tensor or an image."""

from collections.abc import Sequence
from typing import Any

import torch

from paring.config.schema import PluginConfig
from paring.errors import ParingError
from paring.inference.file import Prediction, ShippedFile
from paring.scoring.logits import logits_of
from paring.scoring.scorer import Scorer
from paring.tasks.regression.scorer import RegressionScorer
from paring.tasks.task import TaskHandler


class RegressionHandler(TaskHandler):
    def scorer(self, settings: PluginConfig, classes: Sequence[str], label_smoothing: float) -> Scorer:
        # A run and `paring eval` call this for the loss and the metric.
        return RegressionScorer(settings.metric, settings.peak)

    def answers(self, file: ShippedFile, names: Sequence[str], output: Any) -> list[Prediction]:
        """Turn the exported file's output for a batch into a prediction for each sample.

        `paring predict` calls this after it has run the file on a batch.
        """
        values = logits_of(output).float()  # the output's main tensor, which here holds the predicted values
        if not values.isfinite().all():
            raise ParingError("the model's output is not finite")
        # A sample's output with three axes is taken for an image of [channels, height, width].
        return [{"image": y} if y.dim() == 3 else {"value": y.squeeze().tolist()} for y in torch.atleast_1d(values)]
