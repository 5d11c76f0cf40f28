"""Turning the outputs into an answer. This code is copied into a run's `predict.py`, so it does not use torch."""

from typing import Any


def answer(given: str, outputs: Any, about: dict[str, Any]) -> dict[str, Any]:
    """Return the answer for one prompt.

    `outputs` is either the text with which the runtime has continued the prompt, or a graph's outputs by name. For a
    graph, the answer is the logits, which are the first output, without their batch axis. Every task's `answer` also
    takes the user's input as `given` and the file's metadata as `about`, but this one needs neither.
    """
    if isinstance(outputs, str):
        return {"label": outputs}
    return {"value": next(iter(outputs.values()))[0].tolist()}
