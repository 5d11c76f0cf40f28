"""Turning the outputs into an answer. This code is copied into a run's `predict.py`, so it does not use torch."""

from typing import Any

import numpy as np


def answer(given: str, outputs: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    """Return the labels whose probability is over one half, each with that probability, and the likeliest first."""
    scores = outputs.get("logits", next(iter(outputs.values())))[0].astype(np.float64)
    # The formula with tanh is the sigmoid.
    chances = scores if about["task"].get("probabilities") else (1 + np.tanh(scores / 2)) / 2
    return {
        "labels": {
            about["classes"][index]: float(chances[index]) for index in (-scores).argsort() if chances[index] > 0.5
        }
    }
