"""Turning an image into the model's input, by fitting it to size, augmenting it and normalising it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from paring.data.images.decoding import MAX_PIXELS, Size, decode
from paring.data.images.pixels import crop_start, resized
from paring.errors import ParingError
from paring.system.files import PlainData

Pixels = NDArray[np.uint8]
# For each `crop_mode`, the key under which `describe` gives the stored size.
_RESIZING = {
    "center": "resize_to_cover",
    "squash": "resize",
    "border": "resize_within_and_pad_with_mean",
    "black": "resize_within_and_pad_with_black",
    "corner": "resize_within_and_pad_after_with_mean",
}
# ImageNet's mean and standard deviation, by the number of channels.
_STATISTICS = {3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 1: ((0.449,), (0.226,))}


@lru_cache(maxsize=16)
def _repeated(per_channel: tuple[float, ...], width: int, device: torch.device) -> Tensor:
    """Repeat the per-channel values for a row of `width` pixels. The cache saves sending them to a GPU in each step."""
    return torch.tensor(per_channel).repeat(width).to(device)


@dataclass(frozen=True)
class Preprocessing:
    """Scales an image to cover the `stored` size, crops `size` from the centre, divides by 255 and normalises.

    With a `size` of 224 x 224 and a `crop_share` of 0.875, the `stored` size is 256 x 256. Images are held at that size
    as bytes, and are cropped and normalised batch by batch.

    `size`, `channels`, `mean` and `std` may be None at first. `resolved` then fills them in from the data.
    """

    size: Size | None = None
    channels: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    crop_share: float = 1.0
    """The share of each side of the scaled image that the crop keeps."""
    interpolation: str = "bilinear"
    usual_size: int = 224
    """The side to use if `size` is None and the images have mixed sizes, or are over four times this large."""
    crop_mode: str = "center"
    """How an image is brought to the `stored` size. The first three modes are timm's.

    `center` scales it to cover that size, and `squash` stretches it. `border` fits it within that size and pads it with
    the mean colour. `black` pads with black instead, and `corner` pads with the mean only below and to the right.
    """
    bgr: bool = False
    """Whether the model takes blue as its first channel. `mean` and `std` are in the model's order."""
    rounds_down: bool = False
    """Whether a crop that would start between two pixels starts at the first, as in transformers' processors."""
    rounds_length: bool = False
    """Whether the scaled length of the longer side is rounded to the nearest pixel, instead of down."""
    bit_depth: int | None = None
    """How many bits the values in 16-bit files really use, if that is fewer than 16."""

    def resolved(self, native: Size | None, channels: int = 3) -> "Preprocessing":
        """Return a copy whose missing size, channels, mean and std are filled in from the data.

        `native` is the images' own size, or None if that varies, and `channels` is their number of channels.
        """
        if native is None or max(native) > 4 * self.usual_size:
            native = (self.usual_size, self.usual_size)
        channels = self.channels or channels
        usual_mean, usual_std = _STATISTICS[channels]
        mean = self.mean or usual_mean
        std = self.std or usual_std
        if len(mean) != channels or len(std) != channels:
            raise ParingError(f"data.mean and data.std need one value for each of the {channels} channels")
        return replace(self, size=self.size or native, channels=channels, mean=mean, std=std)

    def for_files(self, native: Size | None, bit_depth: int) -> "Preprocessing":
        """Return the `resolved` preprocessing for image files. Files of 16 bits really use only `bit_depth` of them."""
        return replace(self, bit_depth=None if bit_depth == 16 else bit_depth).resolved(native)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the model's input, as (channels, height, width). It is known only after `resolved`."""
        assert self.size is not None and self.channels is not None
        return (self.channels, *self.size)

    @property
    def stored(self) -> Size:
        """The height and the width to which an image is scaled, before it is cropped."""
        _, height, width = self.shape
        # The 1e-6 keeps a quotient such as 255.9999999 from being rounded down.
        return int(height / self.crop_share + 1e-6), int(width / self.crop_share + 1e-6)

    def read(self, path: str) -> Pixels:
        """Decode an image file, and `fit` it."""
        return self.fit(decode(path, self.bit_depth))

    def fit(self, image: Image.Image) -> Pixels:
        """Return the pixels as [H, W, C] at the stored size."""
        return resized(image, self.describe())

    def normalised(self, images: Tensor) -> Tensor:
        """Turn uint8 [B, H, W, C] into float [B, C, H, W], with the model's order of channels, mean and std."""
        if self.bgr:
            images = images.flip(3)
        width = images.shape[2]  # whole rows at once, since broadcasting over 3 channels is slow
        mean = _repeated(tuple(self.mean or ()), width, images.device)
        std = _repeated(tuple(self.std or ()), width, images.device)
        rows = images.flatten(2).float().div_(255)  # [B, H, W * C], from 0 to 1
        return rows.sub_(mean).div_(std).reshape(images.shape).permute(0, 3, 1, 2)

    def plain(self, images: Tensor) -> Tensor:
        """Crop the centre and normalise it, with no augmentation, from uint8 [B, H, W, C] to float [B, C, h, w]."""
        _, height, width = self.shape
        steps = self.describe()
        top = crop_start(images.shape[1] - height, steps)
        left = crop_start(images.shape[2] - width, steps)
        return self.normalised(images[:, top : top + height, left : left + width])

    def cropped(self, images: Tensor, generator: torch.Generator, *, pad: int | None, flip: bool) -> Tensor:
        """Crop and flip each image at random, after padding each side by `pad` pixels.

        If `pad` is None, images are padded by an eighth of their size, unless they are already larger than the crop.
        """
        _, height, width = self.shape
        if pad is None:
            pad = min(height, width) // 8 if self.stored == (height, width) else 0
        padded = F.pad(images, (0, 0, pad, pad, pad, pad))  # along W and H, but not along C
        # A view of every possible crop, as [B, top, left, h, w, C].
        crops = padded.unfold(1, height, 1).unfold(2, width, 1).movedim(3, -1)
        # The random numbers are drawn on the CPU, so that every device gets the same batches.
        # `corners` is [2, B]: a random top and a random left for each image.
        corners = torch.stack([torch.randint(count, (len(images),), generator=generator) for count in crops.shape[1:3]])
        top, left = corners.to(images.device, non_blocking=True)
        images = crops[torch.arange(len(images), device=images.device), top, left]
        if flip:
            to_flip = (torch.rand(len(images), generator=generator) < 0.5).nonzero()[:, 0]
            to_flip = to_flip.to(images.device, non_blocking=True)
            images.index_copy_(0, to_flip, images.index_select(0, to_flip).flip(2))
        return images

    def describe(self) -> PlainData:
        """Return the steps as plain data, in their order, as an exported file's metadata has them."""
        color = "RGB" if self.channels == 3 else "L"  # "L" is Pillow's name for shades of grey
        steps = {
            "color": "BGR" if self.bgr else color,
            "bit_depth": self.bit_depth or None,
            _RESIZING.get(self.crop_mode, _RESIZING["center"]): list(self.stored),
            "interpolation": self.interpolation,
            "center_crop": list(self.shape[1:]),
            "crop_offset": "floor" if self.rounds_down else None,
            "longer_side": "nearest" if self.rounds_length else None,
            "divide_by": 255,
            "mean": list(self.mean or ()),
            "std": list(self.std or ()),
        }
        return {key: value for key, value in steps.items() if value is not None}

    @classmethod
    def described(cls, description: Mapping[str, Any]) -> "Preprocessing":
        """Return the preprocessing for which `describe` gives this description, and refuse any other."""
        try:
            (mode,) = [mode for mode, key in _RESIZING.items() if key in description]  # a ValueError unless just one
            height, width = description["center_crop"]
            stored_height, stored_width = description[_RESIZING[mode]]
            preprocessing = cls(
                size=(height, width),
                channels=1 if description["color"] == "L" else 3,
                mean=tuple(description["mean"]),
                std=tuple(description["std"]),
                crop_share=min(height / stored_height, width / stored_width),
                interpolation=description["interpolation"],
                crop_mode=mode,
                rounds_down="crop_offset" in description,
                rounds_length="longer_side" in description,
                bgr=description["color"] == "BGR",
                bit_depth=description.get("bit_depth") and int(description["bit_depth"]),
            )
            if preprocessing.describe() == description and stored_height * stored_width <= MAX_PIXELS:
                return preprocessing.resolved(native=None)  # this checks the lengths of `mean` and `std`
        except (KeyError, TypeError, ValueError, ZeroDivisionError):
            pass  # a malformed description gets the same error as one that does not match
        raise ParingError(f"this is no preprocessing that Paring writes: {description}")
