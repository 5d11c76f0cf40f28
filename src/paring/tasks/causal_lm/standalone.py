"""A run's `predict.py` holds a copy of this, so it does not use torch."""

from typing import Any


def answer(given: str, outputs: Any, about: dict[str, Any]) -> dict[str, Any]:
    """Return the answer for one prompt.

    `outputs` is either the text with which the runtime has continued the prompt, or a graph's outputs by name. In that
    case the answer is the logits, which are the first output.
    """
    if isinstance(outputs, str):
        return {"label": outputs}
    return {"value": next(iter(outputs.values()))[0].tolist()}
