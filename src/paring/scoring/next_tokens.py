"""Predicting each next token."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from paring.errors import ParingError
from paring.records.metrics import Metric
from paring.scoring.classes import ClassScorer
from paring.scoring.logits import logits_of
from paring.scoring.scorer import evaluate

_WORST_LOSS = 100.0
PERPLEXITY, DIVERGENCE = (Metric(name, higher_is_better=False, points=1.0) for name in ("perplexity", "divergence"))


@dataclass(frozen=True)
class NextTokenScorer(ClassScorer):
    """A target is [batch, length]: the next token, and -1 at the end. Perplexity is exp of their mean loss."""

    metric: Metric = PERPLEXITY

    def require_fit(self, output: Any) -> None:
        if len(shape := tuple(logits_of(output).shape)) != 3:
            raise ParingError(f"a language model must give logits of [batch, length, tokens], but this gives {shape}")

    def scores(self, statistics: Tensor) -> dict[str, float]:
        scores = super().scores(statistics)
        del scores["accuracy"]
        return {"perplexity": math.exp(min(scores["loss"], _WORST_LOSS)), **scores}

    def class_scores(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> dict[int, float]:
        return {}

    def skill(self, outputs: Iterable[Any], targets: Iterable[Tensor]) -> float:
        tokens = logits_of(next(iter(outputs))).shape[-1]
        return 1 - evaluate(self, outputs, targets)["loss"] / math.log(tokens)

    def suspicions(self, outputs: Sequence[Any], targets: Sequence[Tensor]) -> tuple[str, list[str]]:
        return "", ["the tokenizer is not the model's"]
