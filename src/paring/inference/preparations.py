"""How a run's `predict.py` makes the model's inputs from an argument, and how the run's README describes that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paring.data.images import pixels
from paring.errors import ParingError
from paring.inference import standalone
from paring.system.files import PlainData

Script = tuple[Callable[..., Any], ...]
"""Functions that are copied into `predict.py`. The script calls the last one, and the others are its helpers."""
_TOKENIZERS = '"tokenizers>=0.20,<1"'  # version 1.0 has another interface for padding and truncation


_RESIZING = {
    "resize": "Stretch it to {}",
    "resize_to_cover": "Scale it, keeping its proportions, until it just covers {}",
    "resize_within_and_pad_with_mean": "Scale it to fit within {}, and pad it evenly with the mean colour",
    "resize_within_and_pad_with_black": "Scale it to fit within {}, and pad it evenly with black",
    "resize_within_and_pad_after_with_mean": "Scale it to fit within {}, and pad its bottom and right with the mean",
}


@dataclass
class Preparation:
    """How one kind of input is prepared, in `predict.py` and by hand.

    `argument` is the placeholder for an input on the command line, and `description` tells how to prepare an input by
    hand.

    `functions` are copied into `predict.py`. The last of them takes an argument and the file's metadata, and yields a
    name and the input arrays for each sample. `packages` are the pip packages that these functions need, and `imports`
    are the lines that they need at the top of the script.
    """

    argument: str
    description: str
    functions: Script = ()
    packages: tuple[str, ...] = ()
    imports: str = ""


def _image_steps(steps: PlainData) -> str:
    """Return the steps of an image's preprocessing in words, as a numbered list."""
    mode = next(key for key in _RESIZING if key in steps)
    size, crop = ("{} x {} pixels (height x width)".format(*steps[key]) for key in (mode, "center_crop"))
    rounding = "down" if "crop_offset" in steps else "to the nearest even number if it ends in .5"
    lines = [
        f"Turn the image upright by its EXIF tag, and convert it to {steps['color'].replace('L', 'grey')}.",
        f"{_RESIZING[mode].format(size)}, with Pillow's {steps['interpolation']} filter.",
        f"Crop {crop} from the centre. The crop's offset is half the margin, rounded {rounding}.",
        f"Divide by 255, subtract the mean {steps['mean']} and divide by {steps['std']}, channel by channel.",
    ]
    return "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))


def preparation_for(steps: PlainData) -> Preparation:
    """Return the preparation of images, of texts, or of arrays that are prepared already."""
    if "center_crop" in steps:
        helpers = (ParingError, pixels.unit_values, pixels.eight_bits, pixels.crop_start, pixels.resized)
        imports = "from PIL import Image, ImageOps\n"
        return Preparation("IMAGE_OR_FOLDER", _image_steps(steps), (*helpers, standalone.images), ("pillow",), imports)
    if "max_length" in steps:
        side = steps.get("padding", "right")
        text = f"Encode the text with `tokenizer.json`, to at most {steps['max_length']} tokens. Pad on the {side}."
        if "prompt" in steps:
            text += f" Put {steps['prompt']!r} before each text."
        return Preparation("TEXT", text, (standalone.texts,), (_TOKENIZERS,))
    text = "The run was given prepared inputs. Prepare yours in the same way, and save each sample with NumPy."
    return Preparation("SAMPLE.npy", text, (standalone.arrays,))
