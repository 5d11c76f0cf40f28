"""A run's `predict.py` holds a copy of this, so it does not use torch."""

from typing import Any


def answer(given: str, outputs: Any, about: dict[str, Any]) -> dict[str, Any]:
    """Return the text with which the runtime has continued a prompt, or else the logits of a graph."""
    if isinstance(outputs, str):
        return {"label": outputs}
    return {"value": next(iter(outputs.values()))[0].tolist()}
