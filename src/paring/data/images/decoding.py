"""Reading one image file as people keep them."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from paring.data.images.pixels import eight_bits
from paring.errors import ParingError

MAX_PIXELS = 64_000_000
MAX_BYTES = 512 * 2**20
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm",
            ".pbm", ".pnm", ".avif", ".heic", ".heif", ".jp2")  # fmt: skip
# What a file may turn out to be, whatever its name. Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")
_TOO_LARGE = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels or {MAX_BYTES >> 20} MB"
_FEWEST_LEVELS = 24  # of the 256 that an image is read into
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


def orientation_of(path: str) -> int:
    """Return the EXIF orientation. From 5 to 8, the stored rows are the displayed columns."""
    with open(path, "rb") as stream, _open(stream) as image:
        return int(image.getexif().get(_ORIENTATION, 1))


def is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits for each pixel, in one channel."""
    return image.mode.startswith(("I", "F"))


def _deep_range(path: str) -> tuple[int, int, int] | None:
    """The darkest and the brightest ordinary value of a 16-bit image, and its largest. None for any other image."""
    with open(path, "rb") as stream, _open(stream) as image:
        if image.mode.startswith("I"):
            low, high, peak = np.quantile(np.asarray(image), (0.001, 0.999, 1))
            return int(low), int(high), int(peak)
        if any(";16" in str(tile[3]) for tile in getattr(image, "tile", ())) and image.mode.startswith("RGB"):
            return 0, 65535 * (np.asarray(image)[..., :3].max() >= _FEWEST_LEVELS), 65535  # Pillow keeps the high byte
    return None


def bit_depth_of(paths: Sequence[str], *, strict: bool = True) -> int | None:
    """The bits that 16-bit files really use, as 12 of them do in many a camera's. None for all 16, or no such file.

    It is one number for all the images, since scaling each by itself would hide how bright it is. With
    `strict`, values that would fill few of 256 levels are refused.
    """
    ranges: list[tuple[int, int, int]] = []
    for path in paths:
        with suppress(Exception):  # an unreadable file is named where it is decoded
            ranges += filter(None, [_deep_range(path)])
    if not ranges:
        return None
    lows, highs, peaks = zip(*ranges, strict=True)
    usual = int(np.quantile(highs, 0.75))  # a few bright files must not decide for all
    depth = next((bits for bits in (8, 10, 12, 14) if max(peaks) < 2**bits), 16)
    if strict and depth > 8 and max(peaks) - min(lows) > 0 and (usual - min(lows)) * 256 < _FEWEST_LEVELS * 2**depth:
        raise ParingError(
            f"the 16-bit images reach {max(peaks):,}, but most of their values lie from {min(lows):,} to "
            f"{usual:,}, which would leave few grey levels. Say how many bits they use, as in data.bit_depth=12. "
            "Colour images must use all 16."
        )
    return None if depth == 16 else depth


def is_lossy(path: str) -> bool:
    with open(path, "rb") as stream, _open(stream) as image:
        lossy_webp = image.format == "WEBP" and b"VP8L" not in Path(path).read_bytes()  # the chunk of a lossless one
        return lossy_webp or image.format in ("JPEG", "MPO", "AVIF")


def upright(path: str) -> Image.Image:
    # From a stream, since Pillow does not turn a TIFF that it maps from a named file.
    with open(path, "rb") as stream, _open(stream) as opened:
        opened.load()
        return ImageOps.exif_transpose(opened)


def decode(path: str, bit_depth: int | None = None) -> Image.Image:
    """Return the upright image, with 8 bits for each channel."""
    return eight_bits(upright(path), bit_depth)
