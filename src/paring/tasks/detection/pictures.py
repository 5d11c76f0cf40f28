"""Drawing boxes on images."""

from collections.abc import Iterable, Sequence

from PIL import Image, ImageDraw
from torch import Tensor

from paring.data.images.decoding import decode
from paring.data.images.pictures import PALETTE, input_as_image
from paring.inference.file import Prediction
from paring.tasks.detection.data import Found

Column = tuple[Tensor, Found, Found]
"""An image, with the boxes of the dense model and those of the shipped one, which is the exported file."""
CONFIDENT = 0.25  # only boxes with at least this score are drawn, or count when two models' boxes are compared
# The layout of a sheet, in pixels.
_SIDE = 320  # the width and height of an image
_GAP = 4  # between images
_MARGIN = 64  # on the left, for the rows' names


def _with_boxes(
    image: Image.Image, boxes: Iterable[tuple[list[float], int, float]], classes: Sequence[str]
) -> Image.Image:
    """Return a copy of the image with the confident boxes on it. Each has corners in pixels, a label and a score."""
    image = image.convert("RGB")
    pen = ImageDraw.Draw(image)
    font_size = max(image.width // 40, 10)
    for (left, top, right, bottom), label, score in boxes:
        if score < CONFIDENT:
            continue
        # The palette is a flat list of red, green and blue values. The labels take its colours 1 to 254 in turn.
        colour_number = 1 + label % 254
        colour = tuple(PALETTE[3 * colour_number : 3 * colour_number + 3])
        pen.rectangle((left, top, max(right, left), max(bottom, top)), outline=colour, width=font_size // 5)
        caption = f"{classes[label]} {score:.2f}"
        pen.text((left + 2, top + 1), caption, colour, font_size=font_size, stroke_width=1, stroke_fill="black")
    return image


def side_by_side(columns: Sequence[Column], classes: Sequence[str]) -> Image.Image:
    """Return a sheet with each image in a column: its dense boxes above, and its shipped ones below."""
    step = _SIDE + _GAP
    sheet = Image.new("RGB", (_MARGIN + step * len(columns), 2 * step), "white")
    for row, name in enumerate(("dense", "shipped")):
        ImageDraw.Draw(sheet).text((2, row * step + _SIDE // 2), name, "black", font_size=13)
        for column, (image, *dense_and_shipped) in enumerate(columns):
            found = dense_and_shipped[row]
            corners = found["boxes"].double() * _SIDE  # from shares of the image's side to pixels
            boxes = zip(corners.tolist(), found["labels"].tolist(), found["scores"].tolist(), strict=True)
            cell = _with_boxes(input_as_image(image).resize((_SIDE, _SIDE)), boxes, classes)
            sheet.paste(cell, (_MARGIN + column * step, row * step))
    return sheet


def drawn_answer(answer: Prediction, classes: Sequence[str]) -> Image.Image:
    """Return the image of one of `paring predict`'s answers, with its boxes."""
    boxes = [(found["box"], classes.index(found["label"]), found["score"]) for found in answer["boxes"]]
    return _with_boxes(decode(answer["input"]), boxes, classes)
