"""How a run's `predict.py` makes the model's inputs from an argument, and how the run's README describes that.

A run is one compression job. Its folder gets a script, `predict.py`, which uses the exported file without Paring.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paring.data.images import pixels
from paring.errors import ParingError
from paring.inference import standalone
from paring.reports.templating import render
from paring.system.files import PlainData

Script = tuple[Callable[..., Any], ...]
"""Functions that are copied into `predict.py`. The script calls the last one, and the others are its helpers."""
TOKENIZERS = "tokenizers>=0.20,<1"  # version 1.0 has another interface for padding and truncation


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


def preparation_for(steps: PlainData) -> Preparation:
    """Return the preparation of images, of texts, or of arrays that are prepared already.

    `steps` is the run's stored preprocessing. It has the key "center_crop" for images, and "max_length" for texts.
    """
    description = render("paring.inference", "preparation.md.jinja", steps=steps).strip()
    if "center_crop" in steps:
        helpers = (ParingError, pixels.unit_values, pixels.eight_bits, pixels.crop_start, pixels.resized)
        return Preparation(
            "IMAGE_OR_FOLDER",
            description,
            functions=(*helpers, standalone.images),
            packages=("pillow",),
            imports="from PIL import Image, ImageOps\n",
        )
    if "max_length" in steps:
        # The shells bash and zsh read $'\t' as a tab.
        argument = "$'FIRST TEXT\\tSECOND TEXT'" if len(steps["text"]) == 2 else "TEXT"
        return Preparation(argument, description, functions=(standalone.texts,), packages=(TOKENIZERS,))
    return Preparation("SAMPLE.npy", description, functions=(standalone.arrays,))
