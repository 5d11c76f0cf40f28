"""Scoring a language model on how well it predicts each next token of a window, which is a stretch of the text."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from paring.records.metrics import Metric
from paring.records.summaries import Figures
from paring.scoring.classes import ClassScorer
from paring.scoring.logits import logits_of, require_logits
from paring.scoring.scorer import Outputs, SplitTargets, as_statistics, evaluate

_WORST_LOSS = 100.0  # keeps the perplexity finite
PERPLEXITY = Metric("perplexity", higher_is_better=False, points=1.0)
DIVERGENCE = Metric("divergence", higher_is_better=False, points=1.0)


@dataclass
class ScoredWindow:
    """Holds the results of one window that has been scored already, each summed over the window's positions.

    It is passed as the model's output in place of the logits, which are either too many to keep, or stay inside a
    runtime that scores the window itself.
    """

    statistics: list[float]
    """Four sums: the loss, the number of tokens predicted rightly, the number of positions, and the KL divergence from
    the reference model, which is the uncompressed one."""
    comparison: list[float] | None
    """Three sums that compare with the reference model: the predictions that agree, the divergence, and the positions.

    It is None if this window was scored by the reference model itself.
    """
    vocabulary_size: int


def scored_windows(statistics: Tensor, comparisons: Tensor | None, vocabulary_size: int) -> list[ScoredWindow]:
    """Return a `ScoredWindow` for each window, from its row of `statistics` and its row of `comparisons`.

    Both are [windows, 3]. The reference model's own windows have no `comparisons`, and a divergence of zero.
    """
    if comparisons is None:
        return [ScoredWindow([*window_sums, 0.0], None, vocabulary_size) for window_sums in statistics.tolist()]
    return [
        ScoredWindow([*window_sums, divergence], [same, divergence, count], vocabulary_size)
        for window_sums, (same, divergence, count) in zip(statistics.tolist(), comparisons.tolist(), strict=True)
    ]


@dataclass(frozen=True)
class NextTokenScorer(ClassScorer):
    """Scores by perplexity, the exp of the mean loss.

    A target is [batch, length]. It holds the next token at each position, and -1 at the last position.
    """

    metric: Metric = PERPLEXITY
    likely_causes = ("the tokenizer is not the model's",)  # the user is told this if the dense model scores poorly

    def require_fit(self, output: Any) -> None:
        require_logits(output, "batch", "length", "tokens")

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        if isinstance(output, ScoredWindow):
            return as_statistics(*output.statistics)
        return super().statistics(output, target)

    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        """Compare the logits with the reference's, or return the comparison that a `ScoredWindow` window already holds.

        A window of the reference model itself holds none. It agrees at every position, with no divergence.
        """
        if isinstance(output, ScoredWindow):
            _, _, positions, _ = output.statistics
            sums = output.comparison or [positions, 0.0, positions]
            return as_statistics(*sums)
        return super().comparison(output, reference, target)

    def scores(self, statistics: Tensor) -> Figures:
        """Return the perplexity, the loss and the count, and the divergence if the statistics have one."""
        scores = super().scores(statistics[:3])
        del scores["accuracy"]
        if len(statistics) > 3:  # `ScoredWindow` windows add a fourth sum, the divergence
            scores["divergence"] = max(float(statistics[3]) / scores["count"], 0.0)
        return {"perplexity": math.exp(min(scores["loss"], _WORST_LOSS)), **scores}

    def skill(self, outputs: Outputs, targets: SplitTargets) -> float:
        """Return 1 minus the ratio of the model's loss to the loss of guessing every token with equal probability."""
        first = next(iter(outputs))
        vocabulary_size = first.vocabulary_size if isinstance(first, ScoredWindow) else logits_of(first).shape[-1]
        return 1 - evaluate(self, outputs, targets)["loss"] / math.log(vocabulary_size)
