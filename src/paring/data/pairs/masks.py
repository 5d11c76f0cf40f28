"""Reading segmentation masks as people keep them: by palette, in greys or colours, or on a transparent layer."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from paring.errors import ParingError, name_some
from paring.system.files import PlainData

Values = NDArray[np.int64]  # one number for each pixel, as [height, width]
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
    """Return each pixel's index in the palette, or its grey level if the image has no palette."""
    if len(image.getbands()) > 1:  # greys that are stored with several channels, such as RGB
        return colours_of(image, alpha=False) // GREY
    # Pillow's mode "1" has one bit for each pixel, and converting it to "L" gives the levels 0 and 255.
    return np.asarray(image.convert("L") if image.mode == "1" else image, np.int64)


def levels_of(image: Image.Image) -> Values:
    """Return each pixel's grey level, as far as the image has one.

    This is `values_of`, with two exceptions for an image with a palette. If all its colours are greys, a pixel's level
    is its grey and not its index. If it has only black and one other colour, black is 0 and that colour is 1.
    """
    if image.mode != "P":  # it has no palette
        return values_of(image)
    colours = colours_of(image, alpha=False)
    is_grey = colours % GREY == 0  # red, green and blue are equal exactly if the colour is a multiple of 0x010101
    if is_grey.all():
        return colours // GREY
    indices = values_of(image)
    # The image has only black and one other colour if it uses only the indices 0 and 1, and its lowest colour is 0.
    if indices.max() == 1 and colours.min() == 0:
        return (colours > 0).astype(np.int64)
    return indices


@dataclass(frozen=True)
class MaskCode:
    """Says which class each pixel of a mask has.

    `labels` maps each value, or with `by_colour` each colour, to its class, or to -1 if it is ignored. If `labels` is
    empty, there are two classes: a mask of only 0 and 1 is taken as it is, and in any other mask the pixels that are
    brighter than middle grey are class 1.
    """

    labels: Mapping[int, int]
    by_colour: bool = False

    def decode(self, image: Image.Image) -> Values:
        """Return each pixel's class, or -1 for one to ignore."""
        if not self.labels:
            levels = levels_of(image)
            # Cut at middle grey, unless the mask has only 0 and 1.
            return (levels > (127 if levels.max() > 1 else 0)).astype(np.int64)
        values = colours_of(image, alpha=TRANSPARENT in self.labels) if self.by_colour else values_of(image)
        distinct, indices = np.unique(values, return_inverse=True)
        if unknown := [value for value in distinct.tolist() if value not in self.labels]:
            raise ParingError(f"it has the values {name_some(unknown)}, which are no class")
        # Look up each distinct value once, and spread the classes back over the pixels.
        return np.array([self.labels[value] for value in distinct.tolist()])[indices].reshape(values.shape)

    def describe(self) -> PlainData:
        """Return the code as plain data, for an exported file's metadata."""
        return {"labels": list(map(list, self.labels.items())), "by_colour": self.by_colour}

    @classmethod
    def described(cls, description: PlainData) -> "MaskCode":
        """Return the code for which `describe` gives this description."""
        return cls(dict(description["labels"]), description["by_colour"])


Coding = tuple[MaskCode, list[str]]
"""The code of a data set's masks, and the names of its classes."""
