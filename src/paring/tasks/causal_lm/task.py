"""Predicting each next token."""

from collections.abc import Mapping, Sequence
from typing import Any

from paring.scoring.next_tokens import DIVERGENCE, PERPLEXITY, NextTokenScorer


def build(settings: Mapping[str, Any], classes: Sequence[str], label_smoothing: float) -> NextTokenScorer:
    return NextTokenScorer((), label_smoothing, DIVERGENCE if settings["metric"] == DIVERGENCE.name else PERPLEXITY)
