"""Turning a decoded image into 8-bit pixels at the model's size.

These functions are copied into the `predict.py` that a run leaves beside its exported file, so none uses torch.

`steps` is the preprocessing as an exported file's metadata describes it. For example, `{"resize": [256, 256],
"center_crop": [224, 224], ...}` stretches an image to 256 x 256 pixels, of which the middle 224 x 224 are then used.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from paring.errors import ParingError


def unit_values(image: Image.Image, bit_depth: int | None) -> NDArray[np.float32]:
    """Scale an image of over 8 bits to 0..1. Values beyond `bit_depth` bits, as a hot pixel may have, become 1."""
    values = np.asarray(image)
    largest = 1.0 if image.mode == "F" else 65535  # "F" is Pillow's mode for floats, and the others hold integers
    if not (values.min() >= 0 and values.max() <= largest):
        raise ParingError(f"its values are outside 0 to {largest:g}, so their scale is unknown")
    white = largest if image.mode == "F" else 2 ** (bit_depth or 16) - 1
    return np.asarray(np.minimum(values / white, 1), np.float32)


def eight_bits(image: Image.Image, bit_depth: int | None) -> Image.Image:
    """Return the image with 8 bits for each channel. Transparent parts are shown against white."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips at 255, which turns such images white
        return Image.fromarray(np.round(255 * unit_values(image, bit_depth)).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def crop_start(margin: int, steps: Mapping[str, Any]) -> int:
    """Return where a centred crop starts, on a side that is `margin` pixels longer than the crop.

    An odd margin puts the start between two pixels. If `steps` has a "crop_offset", the start is then rounded down.
    Otherwise it is rounded as Python does, to the even one of the two.
    """
    return margin // 2 if "crop_offset" in steps else round(margin / 2)


def resized(image: Image.Image, steps: Mapping[str, Any]) -> NDArray[np.uint8]:
    """Return the pixels as [height, width, channels], scaled to the size from which the centre is then cropped.

    The key of `steps` that starts with "resize" holds that size, and its name says how to reach it:
    - "resize" stretches the image.
    - "resize_within_and_pad_..." fits it within that size, and pads it "with_mean" or "with_black".
    - "resize_to_cover" scales it to cover that size, and cuts off the rest.
    """
    mode = next(key for key in steps if key.startswith("resize"))
    size = steps[mode][::-1]  # as (width, height), like Pillow's sizes
    crop = steps["center_crop"][::-1]
    image = image.convert("L" if steps["color"] == "L" else "RGB")  # "L" is Pillow's mode for greys
    method = Image.Resampling[steps["interpolation"].upper()]
    ratios = np.divide(size, image.size).tolist()  # scaled by the least, the image fits; by the greatest, it covers
    pad_colour = tuple(round(255 * value) for value in steps["mean"]) if mode.endswith("mean") else 0
    if mode == "resize":
        image = image.resize(size, method)
    elif mode.startswith("resize_within"):
        is_centred = "pad_after" not in mode  # otherwise the image goes into the top left corner
        to_pixels = round if is_centred else int
        fitted = image.resize([max(to_pixels(length * min(ratios)), 1) for length in image.size], method)
        corner = []  # where the image goes along each axis, so that it is centred in the later crop
        for result_length, crop_length, length in zip(size, crop, fitted.size, strict=True):
            # This is where the image starts, counted from the crop's edge. It is negative if the image is longer.
            within_crop = (crop_length - length) // 2 if length < crop_length else -round((length - crop_length) / 2)
            corner.append(round((result_length - crop_length) / 2) + within_crop if is_centred else 0)
        left, top = corner
        image = Image.new(image.mode, size, pad_colour)
        image.paste(fitted, (left, top))
    else:
        # The image is scaled to cover `size`. This equals a resize to `scaled_length` whole pixels and then a cut to
        # `result_length`, but does not compute the part that is cut off. `length` is the original image's.
        spans = []  # the part of the original image that is kept, along each axis
        for length, result_length, crop_length in zip(image.size, size, crop, strict=True):
            # With `longer_side`, round to the nearest pixel. Otherwise round down, allowing for float error.
            scaled_length = max(int(length * max(ratios) + (0.5 if "longer_side" in steps else 1e-6)), result_length)
            start = crop_start(scaled_length - result_length, steps)
            if "crop_offset" in steps:  # make the later crop start where it would if nothing had been cut off here
                start = crop_start(scaled_length - crop_length, steps) - crop_start(result_length - crop_length, steps)
                start = min(start, scaled_length - result_length)
            to_original = length / scaled_length
            spans.append((start * to_original, min((start + result_length) * to_original, length)))
        (x_start, x_end), (y_start, y_end) = spans
        image = image.resize(size, method, (x_start, y_start, x_end, y_end))
    return np.asarray(image).reshape(size[1], size[0], -1)
