"""Drawing a model's predicted masks and images, as single pictures or as a contact sheet."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from paring.data.images.decoding import image_size
from paring.system.files import replacing

_SHOWN = 6  # samples on a sheet
_SIDE = 160  # pixels, of each picture on it
_GAP = 4  # pixels between pictures
_MARGIN = 64  # pixels on the left, for the rows' names
# The red, green and blue of 256 indices, in one flat list. Class 0 is black, and 255, for ignored pixels, is grey.
PALETTE = [0, 0, 0]
# Each class's hue is 0.618 of a turn, the golden ratio, further around the colour wheel than the one before.
PALETTE += [round(255 * rgb) for index in range(254) for rgb in colorsys.hsv_to_rgb(0.618 * index % 1, 0.7, 0.95)]
PALETTE += [200, 200, 200]


def mask_image(mask: Tensor) -> Image.Image:
    """Return a mask as an image whose palette's indices are the classes. A negative label is an ignored pixel."""
    image = Image.fromarray(torch.where(mask < 0, 255, mask).byte().cpu().numpy())
    image.putpalette(PALETTE)
    return image


def _from_channels(pixels: Tensor) -> Image.Image:
    """Return [channels, height, width] values from 0 to 255 as an image.

    Three channels give an RGB image. With any other number, only the first is shown, in grey.
    """
    return Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels[0]).byte().numpy())


def picture_of(prediction: Tensor, source: str) -> Image.Image:
    """Return a predicted mask, or a predicted image with values from 0 to 1, as a picture.

    `source` is the path of the input. If that is an image file, the picture is scaled to its size.
    """
    if prediction.is_floating_point():
        picture = _from_channels((255 * prediction.clamp(0, 1)).round())
    else:
        picture = mask_image(prediction)
    if source.lower().endswith((".npy", ".npz")):  # an array, and not an image file
        return picture
    # `image_size` is (height, width), and Pillow takes (width, height).
    return picture.resize(image_size(source)[::-1])


def input_as_image(x: Tensor) -> Image.Image:
    """Return a model's input as an image, in which its least value is black and its greatest is white."""
    return _from_channels(255 * (x - x.min()) / (x.max() - x.min()).clamp_min(1e-12))


def sheet_of(images: Tensor, masks: Sequence[Tensor]) -> Image.Image:
    """Return a contact sheet with a few of the images in its top row, and their masks in the rows below.

    `masks` has three batches: the true masks, the dense model's, and the exported model's.
    """
    chosen = torch.linspace(0, len(images) - 1, min(_SHOWN, len(images))).long()  # evenly spaced over the batch
    rows = {"image": map(input_as_image, images[chosen])}
    for name, batch in zip(("true", "dense", "exported"), masks, strict=True):
        rows[name] = map(mask_image, batch[chosen])
    step = _SIDE + _GAP  # from one picture's edge to the next one's
    sheet = Image.new("RGB", (_MARGIN + step * len(chosen), step * len(rows)), "white")
    for row, (name, pictures) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((2, row * step + _SIDE // 2), name, "black", font_size=13)
        for column, picture in enumerate(pictures):
            cell = picture.convert("RGB").resize((_SIDE, _SIDE), Image.Resampling.NEAREST)
            sheet.paste(cell, (_MARGIN + column * step, row * step))
    return sheet


def write_png(path: Path, picture: Image.Image) -> None:
    with replacing(path) as stream:
        picture.save(stream, "PNG")
