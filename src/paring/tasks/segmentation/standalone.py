"""Turning the outputs into an answer. This code is copied into a run's `predict.py`, so it does not use torch."""

from typing import Any


def answer(given: str, outputs: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    """Return the class of each pixel."""
    scores = outputs.get("logits", next(iter(outputs.values())))
    return {"mask": scores[0].argmax(0).tolist()}
