"""Turning the outputs into an answer. This code is copied into a run's `predict.py`, so it does not use torch."""

import numpy as np

from paring.inference.file import Prediction
from paring.inference.standalone import NamedArrays
from paring.system.files import PlainData


def answer(given: str, outputs: NamedArrays, about: PlainData) -> Prediction:
    """Return the likelier class with its probability, or a mask of 0 and 1 if there is an output for each pixel.

    `outputs` are those for a batch of one sample, the input `given`. `about` is the file's metadata.
    """
    scores = outputs.get("logits", next(iter(outputs.values())))[0].astype(np.float64)  # or else the first output
    # Unless the model gives probabilities already, apply the sigmoid, written with tanh so that it cannot overflow.
    chances = scores if about["task"].get("probabilities") else (1 + np.tanh(scores / 2)) / 2
    if chances.size > 1:
        return {"mask": (chances.squeeze() > 0.5).astype(int).tolist()}
    names = about["classes"] if len(about["classes"]) == 2 else ["0", "1"]
    chance = chances.item()
    # The output is the probability of the second class.
    return {"label": names[1] if chance > 0.5 else names[0], "probability": max(chance, 1 - chance)}
