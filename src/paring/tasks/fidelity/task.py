"""Compressing without labels."""

from collections.abc import Mapping, Sequence
from typing import Any

from paring.tasks.imitation.scorer import ImitationScorer


def build(settings: Mapping[str, Any], classes: Sequence[str], label_smoothing: float) -> ImitationScorer:
    return ImitationScorer(settings["metric"], settings.get("parts", ()), classes)
