"""Reading one image file, in any of the formats, orientations and bit depths that people have."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from paring.data.images.pixels import eight_bits
from paring.errors import ParingError

Size = tuple[int, int]
"""An image's height and width."""
MAX_PIXELS = 64_000_000
MAX_BYTES = 512 * 2**20
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm",
            ".pbm", ".pnm", ".avif", ".heic", ".heif", ".jp2")  # fmt: skip
# The formats that are opened, whatever a file's name says. Pillow would run outside programs for some other formats.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF", "JPEG2000")
_TOO_LARGE = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels or {MAX_BYTES >> 20} MB"
_FEWEST_LEVELS = 24  # the fewest of the 256 grey levels that a 16-bit image must fill once it is scaled to 8 bits
_ORIENTATION = 0x0112  # EXIF's tag


@contextmanager
def _opened(path: str) -> Iterator[ImageFile]:
    """Open an image without decoding it. Refuse one that is too large, or in another format than `_FORMATS`."""
    with open(path, "rb") as stream:  # given a path, Pillow would memory-map a TIFF and not turn it upright
        if os.fstat(stream.fileno()).st_size > MAX_BYTES:
            raise ParingError(_TOO_LARGE)
        Image.init()  # this fills `Image.OPEN` with the formats that the installed Pillow can read
        try:
            image = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):  # the latter if warnings are errors
            raise ParingError(_TOO_LARGE) from None
        except UnidentifiedImageError:
            raise ParingError("it is not an image in a supported format") from None
        if image.width * image.height > MAX_PIXELS:
            raise ParingError(_TOO_LARGE)
        yield image


def image_size(path: str) -> Size:
    """Return the height and the width as displayed, from the header alone."""
    with _opened(path) as image:
        # The orientations from 5 to 8 swap the width and the height. For a TIFF, Pillow has swapped them already.
        # The orientation 1 means upright.
        is_sideways = image.format != "TIFF" and "exif" in image.info and image.getexif().get(_ORIENTATION, 1) >= 5
        return image.size if is_sideways else (image.height, image.width)  # Pillow's `size` is (width, height)


def orientation_of(path: str) -> int:
    """Return the EXIF orientation: 1 if upright, and 5 to 8 if the stored rows are the displayed columns."""
    with _opened(path) as image:
        return int(image.getexif().get(_ORIENTATION, 1))


def is_grey_over_8_bits(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))  # Pillow's modes for wide integers and for floats


def _range_if_16_bit(path: str) -> Iterable[int] | None:
    """Return the low, the high and the peak value of a 16-bit image, or None for any other image.

    The low and the high leave out the most extreme 0.1% of the pixels at each end, and the peak is the very largest.

    Pillow does not give the true values of a 16-bit colour image. So its low is taken as 0 and its peak as 65535. Its
    high is 65535 too, unless it is so dark that `bit_depth_of` should refuse it, and then it is 0.
    """
    with _opened(path) as image:
        if image.mode.startswith("I"):  # greys, as integers of over 8 bits
            return map(int, np.quantile(np.asarray(image), (0.001, 0.999, 1)))
        # Pillow decodes 16-bit colour to 8 bits, so only the raw mode in its tiles, such as RGB;16B, shows the depth.
        if ";16" in str(image.tile) and image.mode.startswith("RGB"):
            is_bright = np.asarray(image)[..., :3].max() >= _FEWEST_LEVELS  # Pillow keeps the high byte
            return 0, (65535 if is_bright else 0), 65535
    return None


def bit_depth_of(paths: Sequence[str], *, strict: bool = True) -> int:
    """Return how many bits the 16-bit files among `paths` really use, such as a camera's 12.

    Return 16 if there is no such file. It is one number for all the images, since scaling each by itself would hide how
    bright it is. With `strict`, refuse images whose values would fill few of the 256 grey levels.
    """
    ranges = []
    for path in paths:
        with suppress(Exception):  # an unreadable file is named where it is decoded
            if value_range := _range_if_16_bit(path):
                ranges.append(value_range)
    if not ranges:
        return 16
    lows, highs, peaks = zip(*ranges, strict=True)
    low = min(lows)
    peak = max(peaks)
    usual_high = int(np.quantile(highs, 0.75))  # a few bright files must not decide for all
    depth = next((bits for bits in (8, 10, 12, 14) if peak < 2**bits), 16)  # the fewest bits that hold the peak
    grey_levels = (usual_high - low) * 256 / 2**depth  # which the usual values would fill, once scaled to 8 bits
    # Images that all have one flat value, where `peak` equals `low`, are let through.
    if strict and depth > 8 and peak > low and grey_levels < _FEWEST_LEVELS:
        raise ParingError(
            f"the 16-bit images reach {peak:,}, but most of their values lie from {low:,} to "
            f"{usual_high:,}, which would leave few grey levels. Say how many bits they use, as in data.bit_depth=12. "
            "Colour images must use all 16."
        )
    return depth


def is_lossy(path: str) -> bool:
    """Return whether the file's compression changes the values of its pixels."""
    with _opened(path) as image:
        is_lossy_webp = image.format == "WEBP" and b"VP8L" not in Path(path).read_bytes()  # VP8L marks a lossless WebP
        return is_lossy_webp or image.format in ("JPEG", "MPO", "AVIF")


def upright(path: str) -> Image.Image:
    """Return the decoded image, turned as its EXIF orientation says."""
    with _opened(path) as image:
        image.load()  # Pillow decodes lazily, and the file is about to be closed
        return ImageOps.exif_transpose(image)


def decode(path: str, bit_depth: int | None = None) -> Image.Image:
    """Return the upright image with 8 bits for each channel. `bit_depth` is how many bits a 16-bit file uses."""
    return eight_bits(upright(path), bit_depth)
