"""Reading segmentation masks as people keep them: by palette, in greys or colours, or on a transparent layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from paring.errors import ParingError, name_some
from paring.system.files import PlainData

Values = NDArray[np.int64]
GREY = 0x010101
"""A grey level times this is its colour as 0xRRGGBB."""
TRANSPARENT = -1
"""The colour of a pixel that is wholly transparent."""


def colours_of(image: Image.Image, *, alpha: bool) -> Values:
    """Return each pixel's 0xRRGGBB. With `alpha`, one that is wholly transparent is `TRANSPARENT`."""
    red, green, blue, opacity = np.asarray(image.convert("RGBA"), np.int64).transpose(2, 0, 1)
    colours: Values = red << 16 | green << 8 | blue
    return np.where(opacity == 0, TRANSPARENT, colours) if alpha else colours


def values_of(image: Image.Image) -> Values:
    """Return each pixel's index in the palette, or its grey level."""
    if len(image.getbands()) > 1:
        return colours_of(image, alpha=False) // GREY
    return np.asarray(image.convert("L") if image.mode == "1" else image, np.int64)


def levels_of(image: Image.Image) -> Values:
    """Return `values_of`, except that a palette of greys stands for those greys, in whatever order it has them.

    In a palette of black and one colour, black is 0.
    """
    if image.mode != "P":
        return values_of(image)
    colours = colours_of(image, alpha=False)
    if not (colours % GREY).any():
        return colours // GREY
    indices = values_of(image)
    return (colours > 0).astype(np.int64) if indices.max() == 1 and not colours.min() else indices


@dataclass(frozen=True)
class MaskCode:
    """Says what a mask's values mean. `labels` has the class of each value or colour, or -1 to ignore it.

    Without any, there are two classes: a mask of 0 and 1 has them as they are, and any other is cut at half grey.
    """

    labels: Mapping[int, int]
    by_colour: bool = False

    def decode(self, image: Image.Image) -> Values:
        """Return each pixel's class, or -1 for one to ignore."""
        if not self.labels:
            levels = levels_of(image)
            return (levels > (127 if levels.max() > 1 else 0)).astype(np.int64)
        values = colours_of(image, alpha=TRANSPARENT in self.labels) if self.by_colour else values_of(image)
        found, places = np.unique(values, return_inverse=True)
        if unknown := [value for value in found.tolist() if value not in self.labels]:
            raise ParingError(f"it has the values {name_some(unknown)}, which are no class")
        return np.array([self.labels[value] for value in found.tolist()])[places].reshape(values.shape)

    def describe(self) -> PlainData:
        """Return the code as plain data, for an exported file's metadata."""
        return {"labels": [list(pair) for pair in self.labels.items()], "by_colour": self.by_colour}

    @classmethod
    def described(cls, description: Mapping[str, Any]) -> "MaskCode":
        """Return the code for which `describe` gives this description."""
        return cls(dict(description["labels"]), description["by_colour"])


Coding = tuple[MaskCode, list[str]]
"""The code of a data set's masks, and the names of its classes."""
