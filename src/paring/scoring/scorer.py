"""The base class of the scorers, through which training, scans and verification get a task's loss and metric.

A scan measures how sensitive each layer is to compression, and verification scores the exported file. The dense model
is the uncompressed one. An argument called `task` is the task's scorer.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from paring.errors import NothingScoredError
from paring.graph.calls import call
from paring.graph.trees import Targets
from paring.records.metrics import Metric as Metric
from paring.records.summaries import Figures

Outputs = Iterable[Any]
"""What a model or its file gives for each batch of a split, in turn."""
SplitTargets = Iterable[Tensor]
"""The target of each batch of a split, in turn."""
ByClass = dict[int, float]
"""A score for each class, by its label."""


class Scorer(ABC):
    """A task's loss and metric. A batch is (inputs, target), and an output is whatever the model or its file gives.

    A subclass may also define these, which callers look up by name:

    - `imitation(output, teacher)`: the loss against a teacher's output, if the outputs are not class scores.
    - `showing(model, target)`: a context manager that hands the target to a model whose forward pass needs it.
    - `gist(output)`: a tensor that sums up an output. Methods that measure how much an edit changes the output then
      compare these tensors. A detector's gist, for example, does not depend on the order of its boxes.
    - `examples(targets, dense_outputs, outputs)`: the samples to show on the page, if the answers are texts.
    - `most_blocks`: the most blocks of samples that the jackknife may leave out in turn (see `scoring.pairs`).
    - `imitates_evaluation`: true if the training targets are what the dense model outputs in evaluation mode. The model
      is then trained in evaluation mode too.
    """

    metric_name: str
    """The metric's name, if the metric is a share and higher is better. Any other scorer sets `metric` itself."""
    likely_causes: Sequence[str] = ()
    """The possible reasons that the user is told if the dense model scores poorly."""

    @cached_property
    def metric(self) -> Metric:
        return Metric(self.metric_name, higher_is_better=True)

    def require_fit(self, output: Any) -> None:  # noqa: B027
        """Refuse a model whose output does not have the form that this task needs."""

    @abstractmethod
    def loss(self, output: Any, target: Tensor) -> Tensor:
        """Return the mean loss over the batch, for training."""

    @abstractmethod
    def statistics(self, output: Any, target: Tensor) -> Tensor:
        """Return the sums over a batch from which `scores` is computed, such as the loss and the number of samples.

        They can be added over batches, and over the ranks of a distributed run.
        """

    @abstractmethod
    def scores(self, statistics: Tensor) -> Figures:
        """Return the metric under its name, the `loss`, and the `count` of what was scored."""

    @abstractmethod
    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        """Compare an output with a reference model's output for the same batch, and return three sums.

        They are the number of predictions that agree with the reference's, the summed divergence from the reference,
        and the number of predictions.
        """

    def ignored(self, target: Any) -> Any:
        """Return a target that adds nothing to the statistics.

        In a distributed run, a process that has run out of batches uses it to keep in step with the others.
        """
        if isinstance(target, Targets):  # this wraps any target that is not one tensor, and counts its samples
            return Targets(target.value, count=0)
        return torch.full_like(target, -1)  # the label -1 is never scored

    def class_scores(self, outputs: Outputs, targets: Sequence[Tensor]) -> ByClass:
        """Return each class's own score, if the task has such scores."""
        return {}

    def skill(self, outputs: Outputs, targets: SplitTargets) -> float:
        """Return a score that is 0 for outputs that ignore the input, and 1 for outputs with no mistake.

        By default it is the metric itself.
        """
        return evaluate(self, outputs, targets)[self.metric.name]

    def likely_mistakes(self, outputs: Sequence[Any], targets: Sequence[Tensor]) -> tuple[str, list[str]]:
        """Return a sentence on any systematic mistake in these outputs, and the likely causes of a poor score."""
        return "", list(self.likely_causes)


def as_statistics(*numbers: float | Tensor) -> Tensor:
    """Return these numbers as one tensor of float64, on the CPU."""
    return torch.tensor(numbers, dtype=torch.float64)


def mean_loss(statistics: Tensor) -> Figures:
    """Return the `loss` and the `count` that every task's scores have. Refuse data in which nothing was scored.

    The `statistics` start with the summed loss and the count.
    """
    total, count = statistics[:2].tolist()
    if count < 0.5:  # zero, allowing for the rounding of floats
        raise NothingScoredError("the data has no sample or position with a label")
    return {"loss": total / count, "count": count}


def batch_loss(task: Scorer, model: nn.Module, inputs: Any, target: Any) -> Tensor:
    """Run the model on a batch, and return its mean loss."""
    with task.showing(model, target) if hasattr(task, "showing") else nullcontext():
        return task.loss(call(model, inputs), target)


def evaluate(task: Scorer, outputs: Outputs, targets: SplitTargets, references: Outputs | None = None) -> Figures:
    """Return the task's scores, taking one batch at a time.

    Given a reference model's outputs as `references`, also return the `agreement` with them and the `divergence` from
    them.
    """
    statistics: Any = 0.0
    comparison: Any = 0.0
    each_reference = repeat(None) if references is None else references
    for output, target, reference in zip(outputs, targets, each_reference, strict=False):
        statistics += task.statistics(output, target).cpu().double()
        if reference is not None:
            comparison += task.comparison(output, reference, target).cpu().double()
    scores = task.scores(statistics)
    if references is None:
        return scores
    agreeing, divergence, count = comparison.tolist()
    return {"agreement": agreeing / count, "divergence": max(divergence / count, 0.0), **scores}
