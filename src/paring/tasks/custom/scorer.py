"""`CustomTask`, the scorer that wraps a user's own loss and metric.

A scorer's `statistics` gives sums for one batch, and `scores` computes the figures from their totals over all batches.
A `Measure` does the same for a metric of torchmetrics. `Targets` wraps a batch's targets that are not one tensor.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
import torchmetrics
from torch import Tensor

from paring.errors import ParingError
from paring.graph.calls import flat_output
from paring.graph.trees import Targets, in_float32, on_device, tensor_list, tensors_in
from paring.records.metrics import Metric
from paring.records.summaries import Figures
from paring.scoring.closeness import closeness
from paring.scoring.measures import Measure
from paring.scoring.scorer import Outputs, Scorer, SplitTargets, as_statistics, mean_loss

_TAKEN_NAMES = re.compile(
    r"score|count|images"
    r"|(dense_)?agreement|divergence|(explained_)?error"  # the comparisons with another model
    r"|.*(sparsity|bytes|_ms|_layers)"  # such as `zipped_bytes` or `latency_ms`
    r"|macs|bits|drop.*"
    r"|n|m"  # as in the pattern n:m
)
"""Matches the names that a run's other figures have. A custom score may not take one of them."""
_ZERO_AT_CHANCE = re.compile(r"R2Score|ExplainedVariance|.*CorrCoef|.*CohenKappa")  # metrics that are 0 for guesses


def _flat_form(output: Any) -> Any:
    """Return the output as a tensor, a flat tuple or a flat dict.

    An exported file knows its outputs only as a list of names. This gives the user's code the same form whether the
    output comes from the model or from its file.
    """
    # A nested tensor is named by its path of keys and positions, such as "boxes.0".
    named = {".".join(map(str, path)): tensor for path, tensor in tensors_in(output).items()}
    # Check whether the outputs lack names of their own, and have only positions or an exported file's default names.
    if all(re.fullmatch(r"[\d.]*|output\d*", name) for name in named):
        return tuple(named.values()) if len(named) > 1 else next(iter(named.values()))
    return {re.sub(r"^output\.", "", name): tensor for name, tensor in named.items()}


def _as_given(target: Any) -> Any:
    """Return a target as the user's data gave it."""
    return target.value if isinstance(target, Targets) else target


class CustomTask(Scorer):
    """A loss and a metric of your own. The callable that `task._target_` names must return one of these.

    `loss(output, target)` gives a batch's mean loss. `metric` is a metric of torchmetrics, which is updated with
    `(decode(output), target)`. Without a metric, the loss is the score. An `output` is a tensor, a flat tuple of
    tensors or a flat dict, whether it comes from the model or from its file. A `target` is as the DataModule gives it.

    `name` is the name of the score. If the metric gives several results, it also picks one of them. `higher_is_better`
    is needed if the metric does not say which way is better. `points` is the number of points in one unit of the score.
    It defaults to 100 for a metric from 0 to 1, and to 1 for any other.
    """

    def __init__(
        self,
        loss: Callable[[Any, Any], Tensor],
        metric: torchmetrics.Metric | None = None,
        *,
        decode: Callable[[Any], Any] | None = None,
        name: str | None = None,
        higher_is_better: bool | None = None,
        points: float | None = None,
    ) -> None:
        metric_class = type(metric).__name__
        self.measure = None
        if metric is not None:
            if not isinstance(metric, torchmetrics.Metric):
                raise ParingError(f"metric must be a torchmetrics.Metric, but is a {metric_class}")
            if higher_is_better is None:
                higher_is_better = metric.higher_is_better
            if higher_is_better is None:
                raise ParingError(f"{metric_class} does not say which way is better; give higher_is_better=")
            if (metric.plot_lower_bound, metric.plot_upper_bound) == (0, 1):  # the metric is a share
                points = points or 100.0
            # By default, a class such as MeanSquaredError gives the name mean_squared_error.
            name = name or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", metric_class).lower()
            self.measure = Measure(metric, name)
        name = name or "loss"
        # With a metric, "loss" is taken too, since the loss is reported beside the score.
        is_taken = _TAKEN_NAMES.fullmatch(name) or (name == "loss" and metric is not None)
        if is_taken or not re.fullmatch(r"\w+", name, re.ASCII):
            raise ParingError(f"name={name!r} is taken by another figure, or is not made of letters, digits and _")
        self.metric = Metric(name, bool(higher_is_better), points or 1.0)
        self.own_loss = loss
        self.decode = decode or (lambda output: output)
        self.zero_at_chance = bool(_ZERO_AT_CHANCE.fullmatch(metric_class))

    @property
    def most_blocks(self) -> int:
        """The most blocks into which the samples are divided for the jackknife, which estimates the score's error.

        The jackknife computes the metric twice for each block. A metric whose states do not add up needs all its
        samples at once and is slow to compute, so it gets few blocks.
        """
        return 2000 if self.measure is None or self.measure.adds else 10

    def require_fit(self, output: Any) -> None:
        if not tensors_in(output):
            raise ParingError(f"the model must give tensors, but gives a {type(output).__name__}")

    def loss(self, output: Any, target: Any) -> Tensor:
        device = tensor_list(output)[0].device
        loss = self.own_loss(_flat_form(output), on_device(_as_given(target), device))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ParingError("the task's loss must give a tensor with one number: the mean over the batch")
        return loss.reshape(())

    def imitation(self, output: Any, teacher: Any) -> Tensor:
        """Return the mean over the outputs of the squared error, as a share of the teacher's variance.

        Distillation uses this as its loss.
        """
        pairs = zip(tensor_list(output), tensor_list(teacher), strict=True)
        # The lower limit on the variance keeps a constant output of the teacher from causing a division by zero.
        errors = [(x.float() - y).square().mean() / y.float().var(correction=0).clamp_min(1e-12) for x, y in pairs]
        return torch.stack(errors).mean()

    @torch.no_grad()
    def statistics(self, output: Any, target: Any) -> Any:
        output = in_float32(output)
        loss = float(self.loss(output, target))
        count = len(target)
        if self.measure is None:
            return as_statistics(loss * count, count)
        return self.measure.statistics(loss, count, self.decode(_flat_form(output)), _as_given(target))

    def scores(self, statistics: Any) -> Figures:
        if self.measure is not None:
            return self.measure.scores(statistics)
        scores = mean_loss(statistics)
        # Without a metric the loss is the score, so it also appears under the score's name.
        return {"loss": scores["loss"], self.metric.name: scores["loss"], **scores}

    def comparison(self, output: Any, reference: Any, target: Any) -> Tensor:
        # This gives how many values are close to the reference's, their summed squared error, and their number.
        return closeness(flat_output(in_float32(output)), flat_output(in_float32(reference)))

    def ignored(self, target: Any) -> Any:
        return Targets(_as_given(target), count=0)  # a batch of no samples adds nothing to the statistics

    def skill(self, outputs: Outputs, targets: SplitTargets) -> float:
        """Return the score if the metric is 0 at chance and 1 at best. Otherwise chance is unknown, so return 1."""
        return super().skill(outputs, targets) if self.zero_at_chance else 1.0
