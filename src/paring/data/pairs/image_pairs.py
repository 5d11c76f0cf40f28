"""Images with a mask or a target image each. The two are stored as one array, so that they are cropped alike."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from paring.config.schema import DataConfig
from paring.data.batches import ImageData
from paring.data.feeding import reading_threads
from paring.data.images.collection import Collection, gather, mapped
from paring.data.images.decoding import bit_depth_of, decode, is_grey_over_8_bits, upright
from paring.data.images.folder_images import require_readable
from paring.data.images.pixels import unit_values
from paring.data.images.preprocessing import Pixels, Preprocessing
from paring.data.pairs.mask_codes import find_code
from paring.data.pairs.mask_layouts import Pairs
from paring.data.pairs.masks import Coding, MaskCode
from paring.data.pairs.pair_folders import list_pairs
from paring.data.splits import shares_in
from paring.errors import ParingError
from paring.graph.inputs import Batch
from paring.system.progress import Progress, counted

_LEAST_USUAL_SIZE = 256  # pixels; images of mixed sizes are scaled to at least this


@dataclass(frozen=True)
class PairReader:
    """Reads an image together with its target.

    With a `code`, the target is a mask, and the code says which class each of its pixel values or colours stands for.
    Without one, the target is an image that has `channels` channels, and values from 0 to 1.

    Both are scaled to the stored size, `preprocessing.stored`, which is the (height, width) before any crop.
    """

    preprocessing: Preprocessing
    code: MaskCode | None
    channels: int = 1
    target_bits: int | None = None
    """The bit depth of grey target images, if that is over 8. Each of their values is then stored in two bytes."""

    @property
    def stored_channels(self) -> int:
        """The number of bytes that each pixel of a target is stored in."""
        return 2 if self.target_bits else self.channels

    def _read_as_two_bytes(self, path: str) -> Pixels:
        """Return a grey target at the stored size, with the high and the low byte of each value as its channels."""
        image = upright(path)  # turned as its EXIF orientation says
        # Bring the values to between 0 and 1.
        values = (
            unit_values(image, self.target_bits)
            if is_grey_over_8_bits(image)
            else np.asarray(decode(path), np.float32) / 255
        )
        method = Image.Resampling[self.preprocessing.interpolation.upper()]
        scaled = Image.fromarray(values).resize(self.preprocessing.stored[::-1], method)  # Pillow takes the width first
        levels = (65535 * np.asarray(scaled).clip(0, 1)).round()
        return np.dstack(np.divmod(levels, 256)).astype(np.uint8)

    def _read_target(self, path: str, image: Image.Image) -> Pixels:
        """Return a target at the stored size. Refuse one that differs in size from its `image`."""
        target = upright(path) if self.code else decode(path)
        if target.size != image.size:
            raise ParingError(
                f"it is {target.width} by {target.height} pixels, but its image {image.width} by {image.height}"
            )
        if self.target_bits:
            return self._read_as_two_bytes(path)
        if self.code is None:  # the target is an image of 8 bits, and not a mask
            return replace(self.preprocessing, channels=self.channels).fit(target)
        # Adding 1 stores an ignored pixel, whose class is -1, as 0, which is also what a crop is padded with.
        mask = Image.fromarray((self.code.decode(target) + 1).astype(np.uint8))
        return np.asarray(mask.resize(self.preprocessing.stored[::-1], Image.Resampling.NEAREST))

    def read(self, image_path: str, target_path: str) -> Pixels:
        """Return the image's channels followed by the target's, as [H, W, C]. A mask's classes are stored plus 1."""
        current_path = image_path  # the file that an error names
        try:
            image = decode(image_path, self.preprocessing.bit_depth)
            pixels = self.preprocessing.fit(image)
            current_path = target_path
            return np.dstack([pixels, self._read_target(target_path, image)])
        except Exception as error:  # Pillow's decoders raise all kinds of errors on damaged files
            raise ParingError(f"cannot use {current_path}: {error}") from error

    def batch(self, stored: Tensor) -> Batch:
        """Take a stack of what `read` returns apart, into the model's inputs and their targets."""
        images, targets = stored.split([self.preprocessing.shape[0], self.stored_channels], dim=3)
        if self.target_bits:
            high_bytes, low_bytes = targets.unsqueeze(1).unbind(-1)  # each is [B, 1, H, W]
            target = (256 * high_bytes.float() + low_bytes) / 65535
        elif self.code is None:
            target = targets.permute(0, 3, 1, 2).contiguous() / 255
        else:
            target = targets[..., 0].long() - 1  # a mask, whose classes were stored plus 1
        return self.preprocessing.normalised(images.contiguous()), target


def _code_and_classes(pairs: Pairs, settings: DataConfig) -> Coding:
    """Return the masks' code and the classes' names.

    If the folder is laid out as a well-known data set is, `pairs.known` has that set's code and names. They are used if
    the settings agree with them. Otherwise the code is worked out from the masks.
    """
    classes = settings.classes
    if pairs.known and settings.ignore == "auto":
        code, names = pairs.known
        if not classes or len(classes) == len(names):
            return code, list(classes or names)
    return find_code(pairs.targets, classes, settings.ignore, pairs.notes)


def _channels_and_bits(targets: list[str], bit_depth: int | None) -> tuple[list[str], int | None]:
    """Return the names of the target images' channels, and their bit depth if they are grey with over 8 bits.

    That is the depth that the files are found to use, or the user's `bit_depth` if it is higher.
    """
    require_readable(targets, skip=False)
    # Pillow's modes "1" and "L" are greys of up to 8 bits, and those that start with "I" or "F" are greys of more bits.
    # Any other mode counts as colour.
    modes = {upright(path).mode for path in targets} - {"1", "L"}
    if not all(mode.startswith(("I", "F")) for mode in modes):
        return ["red", "green", "blue"], None
    if not modes:  # all are greys of up to 8 bits
        return ["grey"], None
    return ["grey"], max(bit_depth_of(targets, strict=False), bit_depth or 0)


class PairData(ImageData):
    """Batches of a folder's images, with their masks if `masks` is true, or else with their target images.

    `settings` is the config's `data` section, and `wanted` is the preprocessing that the user and the model ask for.
    """

    def __init__(self, settings: DataConfig, wanted: Preprocessing, progress: Progress, *, masks: bool) -> None:
        if settings.transforms or settings.skip_unreadable:
            raise ParingError("data.transforms and data.skip_unreadable are not for images with masks or targets")
        pairs = list_pairs(Path(settings.root))
        sizes, _ = require_readable(pairs.images, skip=False)
        native = next(iter(sizes)) if len(sizes) == 1 else None  # the size that all the images share, if any
        usual_size = max(wanted.usual_size, _LEAST_USUAL_SIZE)
        # Images are stretched to size, with nothing cropped off, so that all of each target is scored.
        stretching = replace(wanted, crop_mode="squash", crop_share=1.0, usual_size=usual_size)
        preprocessing = stretching.for_files(native, wanted.bit_depth or bit_depth_of(pairs.images))
        if masks:
            code, names = _code_and_classes(pairs, settings)
            self.reader = PairReader(preprocessing, code)
            self.labels = "mask"
            self.task = {"masks": code.describe()}
        else:
            names, bits = _channels_and_bits(pairs.targets, wanted.bit_depth)
            self.reader = PairReader(preprocessing, code=None, channels=len(names), target_bits=bits)
            self.labels = "values"
            self.task = {"metric": "psnr", "target_bits": bits} if bits else {"metric": "psnr"}
        if preprocessing.size != native:
            pairs.notes.append(
                f"Images and targets are scaled to {preprocessing.size}, and scored there; see data.image_size."
            )
        count = len(pairs.images)
        # For each mask, which stored values occur in it. The value 0 marks pixels to ignore, and the classes follow.
        has_value = np.zeros((count, 1 + len(names)), bool)

        def read(index: int) -> Pixels:
            """Read a pair, and note which values its mask has."""
            pixels = self.reader.read(pairs.images[index], pairs.targets[index])
            if masks:
                has_value[index, pixels[..., -1]] = True  # the mask is the last channel
            return pixels

        decoded = mapped(read, counted(range(count), "Reading images", progress), reading_threads(settings.workers))
        in_memory, hashes, digest = gather(
            decoded, count, preprocessing, settings.memory_mb, self.reader.stored_channels
        )
        # If the pairs do not fit in memory, `in_memory` is empty, and each pair is read again whenever it is needed.
        images = torch.from_numpy(in_memory) if len(in_memory) else read
        splits = {name: torch.tensor(indices) for name, indices in pairs.splits.items()}
        placeholder_labels = torch.zeros(count, dtype=torch.long)  # a pair has no one class
        collection = Collection(names, placeholder_labels, splits, preprocessing, digest, images, pairs.notes, hashes)
        collection.complete_splits(**shares_in(settings))
        super().__init__(collection, **settings.picked("batch_size", "pad", "flip", "workers"))
        if masks:
            # For each split, count the masks in which each class occurs.
            self.class_counts = {
                name: has_value[indices.numpy(), 1:].sum(0).tolist() for name, indices in self.splits.items()
            }

    def _finished(self, stored: Batch) -> Batch:
        """Turn a batch of cropped bytes into inputs and targets. Its labels are only placeholders."""
        crops, _ = stored
        return self.reader.batch(crops)

    def _evaluation_batch(self, indices: Tensor) -> Batch:
        return self.reader.batch(self.collection.load(indices))
