"""Turning the outputs into an answer. This code is copied into a run's `predict.py`, so it does not use torch."""

import numpy as np

from paring.inference.file import Prediction
from paring.inference.standalone import NamedArrays
from paring.system.files import PlainData


def answer(given: str, outputs: NamedArrays, about: PlainData) -> Prediction:
    """Return the labels whose probability is over one half, each with that probability, and the likeliest first.

    `given` is the user's input, `outputs` are the model's for a batch of that one sample, and `about` is the file's
    metadata.
    """
    scores = outputs.get("logits", next(iter(outputs.values())))[0].astype(np.float64)  # or else the first output
    # "probabilities" is set if the model ends in a sigmoid. Otherwise the sigmoid is applied here, written with tanh.
    chances = scores if about["task"].get("probabilities") else (1 + np.tanh(scores / 2)) / 2
    return {
        "labels": {
            about["classes"][index]: float(chances[index]) for index in (-scores).argsort() if chances[index] > 0.5
        }
    }
