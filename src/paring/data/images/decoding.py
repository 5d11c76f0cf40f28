"""Reading one image file as people keep them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from paring.data.images.pixels import eight_bits
from paring.errors import ParingError

Size = tuple[int, int]
"""An image's height and width."""
MAX_PIXELS = 64_000_000
MAX_BYTES = 512 * 2**20
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm",
            ".pbm", ".pnm", ".avif", ".heic", ".heif", ".jp2")  # fmt: skip
# What a file may turn out to be, whatever its name. Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")
_TOO_LARGE = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels or {MAX_BYTES >> 20} MB"
_FEWEST_LEVELS = 24  # of the 256 that an image is read into
_ORIENTATION = 0x0112  # EXIF's tag


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    """Open an image without decoding it. Refuse one that is too large, or in another format than `_FORMATS`."""
    with open(path, "rb") as stream:  # Pillow does not turn a TIFF that it maps from a named file
        if os.fstat(stream.fileno()).st_size > MAX_BYTES:
            raise ParingError(_TOO_LARGE)
        Image.init()
        try:
            image = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):  # where warnings are errors
            raise ParingError(_TOO_LARGE) from None
        except UnidentifiedImageError:
            raise ParingError("it is not an image in a supported format") from None
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise ParingError(_TOO_LARGE)
            yield image


def image_size(path: str) -> Size:
    """Return the height and the width as displayed, from the header alone."""
    with _opened(path) as image:
        turned = (image.format == "TIFF" or "exif" in image.info) and image.getexif().get(_ORIENTATION, 1) >= 5
        return (image.width, image.height) if turned and image.format != "TIFF" else (image.height, image.width)


def orientation_of(path: str) -> int:
    """Return the EXIF orientation. From 5 to 8, the stored rows are the displayed columns."""
    with _opened(path) as image:
        return int(image.getexif().get(_ORIENTATION, 1))


def is_deep(image: Image.Image) -> bool:
    """Return whether the image has one channel, of more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def _deep_range(path: str) -> tuple[int, int, int] | None:
    """Return a 16-bit image's darkest and brightest ordinary value and its largest, or None for another image."""
    with _opened(path) as image:
        if image.mode.startswith("I"):
            low, high, peak = np.quantile(np.asarray(image), (0.001, 0.999, 1))
            return int(low), int(high), int(peak)
        if any(";16" in str(tile[3]) for tile in getattr(image, "tile", ())) and image.mode.startswith("RGB"):
            is_bright = np.asarray(image)[..., :3].max() >= _FEWEST_LEVELS  # Pillow keeps the high byte
            return 0, 65535 if is_bright else 0, 65535
    return None


def unless_16(bits: int | None) -> int | None:
    """Return a bit depth as a preprocessing states it, where None stands for all 16 bits."""
    return None if bits == 16 else bits


def bit_depth_of(paths: Sequence[str], *, strict: bool = True) -> int | None:
    """Return the bits that 16-bit files really use, such as a camera's 12. Return None for all 16, or no such file.

    It is one number for all the images, since scaling each by itself would hide how bright it is. With
    `strict`, values that would fill few of 256 levels are refused.
    """
    ranges = []
    for path in paths:
        with suppress(Exception):  # an unreadable file is named where it is decoded
            if found := _deep_range(path):
                ranges.append(found)
    if not ranges:
        return None
    lows, highs, peaks = zip(*ranges, strict=True)
    low, peak = min(lows), max(peaks)
    usual = int(np.quantile(highs, 0.75))  # a few bright files must not decide for all
    depth = next((bits for bits in (8, 10, 12, 14) if peak < 2**bits), 16)
    if strict and depth > 8 and peak > low and (usual - low) * 256 < _FEWEST_LEVELS * 2**depth:
        raise ParingError(
            f"the 16-bit images reach {peak:,}, but most of their values lie from {low:,} to "
            f"{usual:,}, which would leave few grey levels. Say how many bits they use, as in data.bit_depth=12. "
            "Colour images must use all 16."
        )
    return unless_16(depth)


def is_lossy(path: str) -> bool:
    """Return whether the file's compression changes the values of its pixels."""
    with _opened(path) as image:
        lossy_webp = image.format == "WEBP" and b"VP8L" not in Path(path).read_bytes()  # the chunk of a lossless one
        return lossy_webp or image.format in ("JPEG", "MPO", "AVIF")


def upright(path: str) -> Image.Image:
    """Return the decoded image, turned as its EXIF orientation says."""
    with _opened(path) as opened:
        opened.load()
        return ImageOps.exif_transpose(opened)


def decode(path: str, bit_depth: int | None = None) -> Image.Image:
    """Return the upright image, with 8 bits for each channel."""
    return eight_bits(upright(path), bit_depth)
