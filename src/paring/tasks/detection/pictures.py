"""Drawing boxes on images."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw

from paring.data.images.decoding import decode
from paring.data.images.pictures import PALETTE

# The layout of a sheet, in pixels.
_SIDE = 320  # of an image
_GAP = 4  # between images
_MARGIN = 64  # on the left, for the rows' names
Drawn = tuple[Sequence[float], int, str]
"""A box as shares of the image's sides, its class, and the words beside it."""


def with_boxes(image: Image.Image, boxes: Iterable[Drawn]) -> Image.Image:
    """Return a copy of the image with the boxes drawn on it, in a colour for each class."""
    image = image.convert("RGB")
    pen = ImageDraw.Draw(image)
    font_size = max(image.width // 40, 10)
    for shares, label, words in boxes:
        left, top, right, bottom = (share * side for share, side in zip(shares, image.size * 2, strict=True))
        colour = tuple(PALETTE[3 * (1 + label % 254) :][:3])
        pen.rectangle((left, top, max(right, left), max(bottom, top)), outline=colour, width=font_size // 5)
        pen.text((left + 2, top + 1), words, colour, font_size=font_size, stroke_width=1, stroke_fill="black")
    return image


def side_by_side(columns: Sequence[tuple[Image.Image, Sequence[Drawn], Sequence[Drawn]]]) -> Image.Image:
    """Return a sheet with each image in a column: its dense boxes above, and its shipped ones below."""
    step = _SIDE + _GAP
    sheet = Image.new("RGB", (_MARGIN + step * len(columns), 2 * step), "white")
    for row, name in enumerate(("dense", "shipped")):
        ImageDraw.Draw(sheet).text((2, row * step + _SIDE // 2), name, "black", font_size=13)
        for column, (image, *boxes) in enumerate(columns):
            sheet.paste(with_boxes(image.resize((_SIDE, _SIDE)), boxes[row]), (_MARGIN + column * step, row * step))
    return sheet


def drawn_answer(answer: Mapping[str, Any], classes: Sequence[str]) -> Image.Image:
    """Return the image of one of `paring predict`'s answers, with its boxes."""
    image = decode(answer["input"])
    boxes = []
    for found in answer["boxes"]:
        shares = [value / side for value, side in zip(found["box"], image.size * 2, strict=True)]
        boxes.append((shares, classes.index(found["label"]), f"{found['label']} {found['score']:.2f}"))
    return with_boxes(image, boxes)
