"""Scoring generated texts by chrF (Popović, 2015), as sacreBLEU computes it with its default settings."""

from collections.abc import Sequence
from dataclasses import dataclass

from sacrebleu.metrics import CHRF

from paring.tasks.generation.scorer import TextScorer

_CHRF = CHRF()
_COUNTS = 3 * _CHRF.order  # for each length of n-gram: how many the text has, the reference has, and both share


@dataclass(frozen=True)
class ChrfScorer(TextScorer):
    metric_name = "chrf"

    def counts(self, texts: Sequence[str], truths: Sequence[str]) -> list[float]:
        if not texts:
            return [0] * _COUNTS
        # sacreBLEU has no public method that gives these counts, which are needed since they add up over batches.
        by_text = _CHRF._extract_corpus_statistics(texts, [truths])
        return [sum(column) for column in zip(*by_text, strict=True)]

    def score(self, counts: list[float]) -> float:
        return float(_CHRF._compute_score_from_stats(list(map(round, counts))).score) / 100
