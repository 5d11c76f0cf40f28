"""A run's `predict.py` holds a copy of this, so it does not use torch."""

from typing import Any

import numpy as np


def answer(given: str, outputs: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    """Return the labels whose probability is over one half, each with that probability."""
    scores = outputs.get("logits", next(iter(outputs.values())))[0].astype(np.float64)
    chances = scores if about["task"].get("probabilities") else (1 + np.tanh(scores / 2)) / 2
    return {"labels": {about["classes"][at]: float(chances[at]) for at in (-scores).argsort() if chances[at] > 0.5}}
