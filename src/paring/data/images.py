"""Reading one image file as people keep them."""

import os
import warnings
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from paring.errors import ParingError

MAX_PIXELS = 64_000_000
MAX_BYTES = 512 * 2**20
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm",
            ".pbm", ".pnm", ".avif", ".heic", ".heif", ".jp2")  # fmt: skip
# What a file may turn out to be, whatever its name. Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")
_TOO_LARGE = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels or {MAX_BYTES >> 20} MB"
_ORIENTATION = 0x0112

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the tighter limit


def _open(stream: BinaryIO) -> Image.Image:
    if os.fstat(stream.fileno()).st_size > MAX_BYTES:
        raise ParingError(_TOO_LARGE)
    Image.init()
    try:
        image = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError:
        raise ParingError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ParingError("it is not an image in a supported format") from None
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ParingError(_TOO_LARGE)
    return image


def image_size(path: str) -> tuple[int, int]:
    """(height, width) as displayed, from the header alone."""
    with open(path, "rb") as stream, _open(stream) as image:
        turned = (image.format == "TIFF" or "exif" in image.info) and image.getexif().get(_ORIENTATION, 1) >= 5
        return (image.width, image.height) if turned and image.format != "TIFF" else (image.height, image.width)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit values at 255, which turns such images white."""
    values = np.asarray(image)
    top = 1.0 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= top):
        raise ParingError(f"its values are outside 0 to {top:g}, so their scale is unknown")
    return Image.fromarray(np.round(values * (255 / top)).astype(np.uint8))


def upright(path: str) -> Image.Image:
    # From a stream, since Pillow does not turn a TIFF that it maps from a named file.
    with open(path, "rb") as stream, _open(stream) as opened:
        opened.load()
        return ImageOps.exif_transpose(opened)


def decode(path: str) -> Image.Image:
    """An upright 8-bit image. Transparent parts are shown against white."""
    image = upright(path)
    if image.mode.startswith(("I", "F")):
        return _eight_bit(image)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
