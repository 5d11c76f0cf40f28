"""What a model is for, as training, scans and verification see it."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import repeat
from typing import Any, Protocol

from torch import Tensor, nn

from paring.graph.calls import call
from paring.records.metrics import Metric as Metric


class Scorer(Protocol):
    """A batch is (inputs, target), and an output is whatever the model or its exported file gives.

    A task whose outputs are no class scores also has `imitation(output, teacher)`: the loss against a teacher's output.
    One whose models need the target in their forward pass has the context manager `showing(model, target)`.
    """

    @property
    def metric(self) -> Metric: ...

    def require_fit(self, output: Any) -> None:
        """Refuse a model whose output cannot be one for this task."""

    def loss(self, output: Any, target: Tensor) -> Tensor:
        """The mean over the batch, for training."""

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        """Sums that add up over batches and ranks."""

    def scores(self, statistics: Tensor) -> dict[str, float]:
        """The metric under its name, the `loss`, and the `count` of what was scored."""

    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        """Three sums: the predictions that are the reference's, the divergence from it, and the count."""

    def ignored(self, target: Tensor) -> Tensor:
        """A target that counts for nothing, with which a rank that has run out of batches keeps in step."""

    def skill(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> float:
        """0 for outputs that ignore the input, and 1 for no mistake."""

    def likely_mistakes(self, outputs: Sequence[Any], targets: Sequence[Tensor]) -> tuple[str, list[str]]:
        """A steady mistake that these outputs make, if any, and the likely causes of a poor score."""


def batch_loss(task: Scorer, model: nn.Module, inputs: Any, target: Any) -> Tensor:
    """Run the model on a batch, and return its mean loss."""
    with task.showing(model, target) if hasattr(task, "showing") else nullcontext():
        return task.loss(call(model, inputs), target)


def evaluate(
    task: Scorer, outputs: Iterable[Any], targets: Iterable[Tensor], references: Iterable[Any] | None = None
) -> dict[str, float]:
    """The task's scores, one batch at a time. `references` add the `agreement` and the `divergence`."""
    totals: list[Any] = [0.0, 0.0]
    for output, target, reference in zip(
        outputs, targets, repeat(None) if references is None else references, strict=False
    ):
        totals[0] += task.statistics(output, target).cpu().double()
        if reference is not None:
            totals[1] += task.comparison(output, reference, target).cpu().double()
    scores = task.scores(totals[0])
    if references is not None:
        same, divergence, count = totals[1].tolist()
        scores = {"agreement": same / count, "divergence": max(divergence / count, 0.0), **scores}
    return scores
