"""Predicted masks and images as pictures."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from paring.data.images.decoding import image_size
from paring.system.files import replacing

_SHOWN = 6  # samples on a sheet
_SIDE = 160  # pixels, of each picture on it
_GAP = 4  # pixels between pictures
_MARGIN = 64  # pixels on the left, for the rows' names
PALETTE = [0, 0, 0]
PALETTE += [round(255 * part) for index in range(254) for part in colorsys.hsv_to_rgb(0.618 * index % 1, 0.7, 0.95)]
PALETTE += [200, 200, 200]
"""The first class is black, and what is ignored grey."""


def mask_image(mask: Tensor) -> Image.Image:
    """Return a mask as an image whose palette's indices are the classes."""
    image = Image.fromarray(torch.where(mask < 0, 255, mask).cpu().numpy().astype(np.uint8))
    image.putpalette(PALETTE)
    return image


def _from_channels(pixels: Tensor) -> Image.Image:
    """Return [channels, height, width] from 0 to 255 as an RGB image, or else its first channel in grey."""
    return Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) == 3 else pixels[0]).byte().numpy())


def picture_of(prediction: Tensor, source: str) -> Image.Image:
    """Return a predicted mask, or an image from 0 to 1, at the size of the `source` image that it is for."""
    if prediction.is_floating_point():
        picture = _from_channels((255 * prediction.clamp(0, 1)).round())
    else:
        picture = mask_image(prediction)
    return picture if source.lower().endswith((".npy", ".npz")) else picture.resize(image_size(source)[::-1])


def visible(x: Tensor) -> Image.Image:
    """Return a model's input as an image, stretched from black to white."""
    return _from_channels(255 * (x - x.min()) / (x.max() - x.min()).clamp_min(1e-12))


def sheet_of(images: Tensor, masks: Sequence[Tensor]) -> Image.Image:
    """Return a grid of a few images above their `masks`, which are the true, the dense and the exported ones."""
    chosen = torch.linspace(0, len(images) - 1, min(_SHOWN, len(images))).long()
    rows = {"image": map(visible, images[chosen])}
    for name, batch in zip(("true", "dense", "exported"), masks, strict=True):
        rows[name] = map(mask_image, batch[chosen])
    step = _SIDE + _GAP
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
