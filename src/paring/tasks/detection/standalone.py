"""Turning the outputs into an answer. This code is copied into a run's `predict.py`, so it does not use torch."""

from typing import Any

import numpy as np
from PIL import Image, ImageOps


def answer(given: str, outputs: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
    """Return the boxes that score at least 0.25, as left, top, right and bottom in the original image's pixels.

    `given` is the path of the image, `outputs` are the file's outputs for it, and `about` is the file's metadata.
    """
    steps = about["preprocessing"]
    scale = np.ones(4)
    if "center_crop" in steps:  # the preprocessing brings the image to this size, so the boxes are scaled back
        with open(given, "rb") as stream:
            size = ImageOps.exif_transpose(Image.open(stream)).size
        # The original's size over the model input's, for each of left, top, right and bottom. `center_crop` is (height,
        # width), and `size` is (width, height).
        scale = np.tile(np.divide(size, steps["center_crop"][::-1]), 2)
        if "resize" not in steps:  # only that step stretches an image, so this one kept its proportions and was padded
            scale[:] = scale.max()
    # The outputs are for a batch of one image.
    found = zip(outputs["boxes"][0], outputs["scores"][0], outputs["labels"][0], strict=True)
    return {
        "boxes": [
            {"label": about["classes"][label], "score": float(score), "box": (box * scale).round(2).tolist()}
            for box, score, label in found
            if score >= 0.25
        ]
    }
