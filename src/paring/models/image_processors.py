"""Finding the `Preprocessing` that does what a Hugging Face image processor does, by running it on test images.

Processors differ in what their settings are called and what they mean, so those settings are used only as hints.

A `Preprocessing`, called `steps` here, is Paring's description of how to scale, crop and normalise an image. A `mode`
is PIL's: "L" for grey, or "RGB".
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from paring.config.schema import ModelConfig
from paring.data.images.decoding import decode
from paring.data.images.preprocessing import Preprocessing
from paring.errors import ParingError, name_some
from paring.models import hugging_face

_TOLERATED_DIFFERENCE = 0.02  # the limit of the mean, as a share of the range from black to white
_BLUR = 4  # differences are averaged over squares of this many pixels, since libraries resample a little differently
_TEST_SIZES = ((300, 451), (449, 300), (333, 250), (250, 337))  # the (width, height) of each test image


def _processed(processor: Any, image: Image.Image) -> Tensor:
    """Return the processor's [channels, height, width] for an image, and refuse one that gives anything else."""
    outputs = dict(processor(image, return_tensors="pt"))
    pixels = outputs.pop("pixel_values", None)
    if outputs or not isinstance(pixels, Tensor) or pixels.dim() != 4:
        parts = f"also {name_some(outputs)}" if outputs else "something else"
        raise ParingError(f"{type(processor).__name__} gives {parts}, and Paring feeds a model one image tensor alone")
    return pixels[0].float()


def _size_and_normalisation(processor: Any, mode: str) -> Preprocessing:
    """Return the processor's output size, order of channels, mean and std, found by giving it images of one colour."""

    def middle(colour: str) -> Tensor:
        """Return each channel's value at the centre of the processor's result for an image of this colour."""
        pixels = _processed(processor, Image.new(mode, (256, 256), colour))
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].double()

    black = middle("black")
    span = middle("white") - black
    # A value x from 0 to 1 becomes (x - mean) / std, so black is -mean / std and the span is 1 / std.
    # `mean` and `std` are tuples with a rounded value for each channel. Adding 0.0 turns -0.0 into 0.0.
    mean, std = (tuple(round(value, 5) + 0.0 for value in exact.tolist()) for exact in (-black / span, 1 / span))
    channels, height, width = _processed(processor, Image.new(mode, _TEST_SIZES[0], "white")).shape
    is_bgr = channels == 3 and int(((middle("red") - black) / span).argmax()) == 2  # red comes out last
    return Preprocessing((height, width), channels, mean, std, bgr=is_bgr)


def distance(steps: Preprocessing, expected: Tensor, image: Image.Image, blur: int = 1) -> float:
    """Return how far the result of `steps` for `image` is from `expected`, the processor's result.

    It is the mean difference, as a share of the range from black to white. The difference is first averaged over
    squares of `blur` pixels.
    """
    if expected.shape != steps.shape:
        return float("inf")
    # `fit` scales the image, and `plain` crops and normalises it without any augmentation.
    ours = steps.plain(torch.tensor(steps.fit(image))[None])[0]
    difference = (ours - expected) * torch.tensor(steps.std)[:, None, None]
    return float(F.avg_pool2d(difference, min(blur, *difference.shape[1:])).abs().mean())


def _crops(steps: Preprocessing, processor: Any, mode: str) -> Iterator[Preprocessing]:
    """Yield variants of `steps` with the crops that the processor may use.

    The processor is given a square that brightens evenly from top to bottom. The slope of the result shows roughly what
    share of the image it keeps, and the variants have shares near that one.
    """
    assert steps.std
    ramp = Image.linear_gradient("L").convert(mode)
    _, height, width = steps.shape
    # Take the first channel's middle column. Multiplying by std brings it back to a scale of 1 from black to white.
    column = _processed(processor, ramp)[0, :, width // 2] * steps.std[0]
    upper_row, lower_row = height // 4, 3 * height // 4
    # Without a crop, the column would rise by 1 over the whole height. So its rise is the share that is kept.
    share = float(column[lower_row] - column[upper_row]) * height / (lower_row - upper_row)
    # The "stored" height is the one to which the image is scaled before it is cropped.
    stored_guess = round(height / min(max(share, 0.25), 1))  # the share is taken to be from a quarter to the whole
    margin = 2 + height // 100  # in pixels, on each side of the guess
    for stored in range(max(stored_guess - margin, height), stored_guess + margin + 1):
        for crop_mode in ("center", "squash"):
            yield replace(steps, crop_share=height / stored, crop_mode=crop_mode)
    yield replace(steps, crop_mode="black")  # no crop: the whole image, padded with black


def preprocessing_of(settings: ModelConfig) -> tuple[Preprocessing, Any]:
    """Return the preprocessing that comes nearest to the model's image processor, and that processor.

    If the model has no processor, return only the size that its configuration states, with None for the processor.
    A model that does not take images is refused.
    """
    config = hugging_face.configuration(settings)
    kind = hugging_face.modality(settings)
    if kind == "text":
        raise ParingError(f"model.name={settings.name} takes text, so it needs data=table")
    if kind == "audio":
        hugging_face.refuse_encoder_decoder(config, settings.name)
        raise ParingError(f"model.name={settings.name} takes audio, which model=hf has no data or task for")
    processor = hugging_face.image_processor(settings)
    if processor is None:
        size: Any = getattr(config, "image_size", None)
        if isinstance(size, int):
            size = (size, size)
        return Preprocessing(tuple(size) if size else None), None
    mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"
    with hugging_face.loading(settings):
        steps = _size_and_normalisation(processor, mode)
        random = np.random.default_rng(0)
        patches = Image.fromarray(random.integers(0, 256, (24, 24, 3), np.uint8)).convert(mode)
        images = [patches.resize(shape, Image.Resampling.NEAREST) for shape in _TEST_SIZES]
        expected = [_processed(processor, image) for image in images]
        if any(pixels.shape != steps.shape for pixels in expected):
            raise ParingError(
                f"{type(processor).__name__} gives each shape of image another size, and Paring takes images of one. "
                "Give a DataModule that calls the processor, with data=custom"
            )
        # The processor's `resample` is PIL's number for an interpolation, in which 0 is nearest-neighbour.
        stated_method = Image.Resampling(int(getattr(processor, "resample", None) or 0)).name.lower()

        def nearest(candidates: Iterator[Preprocessing]) -> Preprocessing:
            """Return the candidate with the least summed distance from the processor's results on the test images."""
            return min(candidates, key=lambda candidate: sum(map(partial(distance, candidate), expected, images)))

        # First find the crop. Then find the interpolation, and how the crop's start and the scaled length are rounded.
        steps = nearest(_crops(steps, processor, mode))
        variants = (
            replace(steps, interpolation=interpolation, rounds_down=rounds_down, rounds_length=rounds_length)
            for interpolation in (stated_method, "bilinear", "bicubic")
            for rounds_down in (False, True)
            for rounds_length in (False, True)
        )
        return nearest(variants), processor


def require_same_as(processor: Any, steps: Preprocessing, image: Image.Image) -> None:
    """Refuse steps that do not prepare this image as the processor does."""
    image = image.convert("L" if steps.channels == 1 else "RGB")
    expected = processor(image, return_tensors="pt")["pixel_values"][0].float()
    # "corner" pads below and to the right. The processor may pad an image only as far as the others in its batch.
    if steps.crop_mode == "corner":
        _, height, width = steps.shape
        expected = F.pad(expected, (0, width - expected.shape[2], 0, height - expected.shape[1]))
    difference = distance(steps, expected, image, blur=_BLUR)
    if difference > _TOLERATED_DIFFERENCE:
        raise ParingError(
            f"Paring cannot prepare an image as {type(processor).__name__} does: on one of yours it is "
            f"{difference:.1%} off. Give a DataModule that calls the processor, with data=custom"
        )


def detector_preprocessing(processor: Any, steps: Preprocessing, sample: Path) -> Preprocessing:
    """Return the preprocessing of a detector's image processor, by changing `steps`, Paring's usual one for detectors.

    If the processor's output size depends on the image, a square no larger than the usual size is used. If it fits
    images within a fixed size and pads them, the result does the same, which is checked on the image file `sample`.
    """
    if processor.do_normalize:
        steps = replace(steps, mean=tuple(processor.image_mean), std=tuple(processor.image_std))
    size = processor.size
    pad_size = getattr(processor, "pad_size", None) if getattr(processor, "do_pad", False) else None
    if size.get("height"):  # every image is resized to one fixed size
        return replace(steps, size=(size["height"], size["width"]))
    if not pad_size and not size.get("max_height"):  # the output's size depends on the image
        usual_side = steps.shape[1]
        side = min(size.get("shortest_edge") or usual_side, usual_side)
        return replace(steps, size=(side, side))
    padded = (pad_size["height"], pad_size["width"]) if pad_size else (size["max_height"], size["max_width"])
    steps = replace(steps, size=padded, crop_mode="corner")
    require_same_as(processor, steps, decode(str(sample)))
    return steps
