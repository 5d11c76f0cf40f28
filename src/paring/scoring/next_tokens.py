"""Predicting each next token."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.records.metrics import Metric
from paring.records.summaries import Figures
from paring.scoring.classes import ClassScorer
from paring.scoring.logits import logits_of
from paring.scoring.scorer import Outputs, evaluate

_WORST_LOSS = 100.0  # keeps the perplexity finite
PERPLEXITY = Metric("perplexity", higher_is_better=False, points=1.0)
DIVERGENCE = Metric("divergence", higher_is_better=False, points=1.0)


@dataclass
class Scored:
    """Stands for a window's logits, which are too many to keep, or which the runtime has scored itself."""

    statistics: list[float]
    """The summed loss, the right tokens, the positions, and the summed divergence from the dense model."""
    comparison: list[float] | None
    """The sums against the reference, or None if the window is its own reference."""
    tokens: int
    """The size of the vocabulary."""


def scored_windows(statistics: Tensor, comparisons: Tensor | None, tokens: int) -> list[Scored]:
    """Return one output for each row of `statistics` and of `comparisons`, which are both [windows, 3]."""
    if comparisons is None:
        return [Scored([*own, 0.0], None, tokens) for own in statistics.tolist()]
    pairs = zip(statistics.tolist(), comparisons.tolist(), strict=True)
    return [Scored([*own, compared[1]], compared, tokens) for own, compared in pairs]


@dataclass(frozen=True)
class NextTokenScorer(ClassScorer):
    """Scores by perplexity, the exp of the mean loss. A target is [batch, length]: the next token, and -1 last."""

    metric: Metric = PERPLEXITY
    likely_causes = ("the tokenizer is not the model's",)

    def require_fit(self, output: Any) -> None:
        shape = tuple(logits_of(output).shape)
        if len(shape) != 3:
            raise ParingError(f"a language model must give logits of [batch, length, tokens], but this gives {shape}")

    def statistics(self, output: Any, target: Tensor) -> Tensor:
        if isinstance(output, Scored):
            return torch.tensor(output.statistics, dtype=torch.float64)
        return super().statistics(output, target)

    def comparison(self, output: Any, reference: Any, target: Tensor) -> Tensor:
        if isinstance(output, Scored):
            positions = output.statistics[2]
            return torch.tensor(output.comparison or [positions, 0.0, positions], dtype=torch.float64)
        return super().comparison(output, reference, target)

    def scores(self, statistics: Tensor) -> Figures:
        scores = super().scores(statistics[:3])
        del scores["accuracy"]
        if len(statistics) > 3:
            scores["divergence"] = max(float(statistics[3] / statistics[2]), 0.0)
        return {"perplexity": math.exp(min(scores["loss"], _WORST_LOSS)), **scores}

    def skill(self, outputs: Outputs, targets: Iterable[Tensor]) -> float:
        """Return the share of a uniform guess's loss that the model avoids."""
        first = next(iter(outputs))
        tokens = first.tokens if isinstance(first, Scored) else logits_of(first).shape[-1]
        return 1 - evaluate(self, outputs, targets)["loss"] / math.log(tokens)
