"""Turning the outputs into an answer. This code is copied into a run's `predict.py`, so it does not use torch."""

from paring.inference.file import Prediction
from paring.inference.standalone import NamedArrays
from paring.system.files import PlainData


def answer(given: str, outputs: NamedArrays, about: PlainData) -> Prediction:
    """Return the class of each pixel, from scores of [1, classes, height, width].

    Every task's `answer` also takes the sample's name, `given`, and the file's metadata, `about`.
    """
    scores = outputs.get("logits", next(iter(outputs.values())))  # or else the first output
    return {"mask": scores[0].argmax(0).tolist()}
