"""Images with a mask or a target image each. The two are stored as one array, so that they are cropped alike."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from paring.data.batches import Batch, ImageData
from paring.data.feeding import reading_threads
from paring.data.images.collection import Collection, mapped
from paring.data.images.decoding import bit_depth_of, decode, is_deep, upright
from paring.data.images.folder_images import require_readable
from paring.data.images.pixels import unit_values
from paring.data.images.preprocessing import Pixels, Preprocessing
from paring.data.pairs.mask_codes import find_code
from paring.data.pairs.mask_layouts import Pairs
from paring.data.pairs.masks import MaskCode
from paring.data.repeats import mark_of
from paring.errors import ParingError
from paring.system.progress import Progress
from paring.system.seeding import generator_for


@dataclass(frozen=True)
class PairReader:
    """Without a `code`, the target is an image of `channels`, from 0 to 1."""

    preprocessing: Preprocessing
    code: MaskCode | None
    channels: int = 1
    target_bits: int | None = None
    """Of grey targets with more than 8. Each is then stored in two bytes."""

    @property
    def stored_channels(self) -> int:
        return 2 if self.target_bits else self.channels

    def _two_bytes(self, path: str) -> Pixels:
        image, (height, width) = upright(path), self.preprocessing.stored
        values = unit_values(image, self.target_bits) if is_deep(image) else np.asarray(decode(path), np.float32) / 255
        method = Image.Resampling[self.preprocessing.interpolation.upper()]
        levels = (65535 * np.asarray(Image.fromarray(values).resize((width, height), method)).clip(0, 1)).round()
        return np.dstack(np.divmod(levels.astype(np.uint16), 256)).astype(np.uint8)

    def read(self, image: str, target: str) -> Pixels:
        """A mask's classes count from 1 here, so that a crop's padding is ignored."""
        path, (height, width) = image, self.preprocessing.stored
        try:
            pixels, size, path = (
                self.preprocessing.fit(picture := decode(image, self.preprocessing.bit_depth)),
                picture.size,
                target,
            )
            if (other := (upright if self.code else decode)(target)).size != size:
                raise ParingError(f"it is {other.width} by {other.height} pixels, but its image {size[0]} by {size[1]}")
            if self.target_bits:
                return np.concatenate([pixels, self._two_bytes(target)], 2)
            if self.code is None:
                return np.concatenate([pixels, replace(self.preprocessing, channels=self.channels).fit(other)], 2)
            mask = Image.fromarray((self.code.decode(other) + 1).astype(np.uint8))
        except Exception as error:  # Pillow's decoders raise all kinds of errors on damaged files
            raise ParingError(f"cannot use {path}: {error}") from error
        return np.dstack([pixels, np.asarray(mask.resize((width, height), Image.Resampling.NEAREST))])

    def batch(self, stored: Tensor) -> Batch:
        images, targets = stored.split([self.preprocessing.shape[0], self.stored_channels], 3)
        if self.target_bits:
            target = (256 * targets[:, None, ..., 0].float() + targets[:, None, ..., 1]) / 65535
        else:
            target = targets.permute(0, 3, 1, 2).contiguous() / 255 if self.code is None else targets[..., 0].long() - 1
        return self.preprocessing.normalised(images.contiguous()), target


class PairData(ImageData):
    def __init__(
        self,
        pairs: Pairs,
        wanted: Preprocessing,
        *,
        masks: bool,
        classes: Sequence[str] | None,
        ignore: int | str | None,
        memory_mb: float,
        shares: dict[str, Any],
        progress: Progress,
        **options: Any,
    ) -> None:
        sizes, workers = require_readable(pairs.images, skip=False)[0], reading_threads(options["workers"])
        native = next(iter(sizes)) if len(sizes) == 1 else None
        steps = replace(wanted, crop_mode="squash", crop_share=1.0, usual_size=max(wanted.usual_size, 256))
        steps = replace(steps, bit_depth=(steps.bit_depth or bit_depth_of(pairs.images) or 16) % 16 or None).resolved(
            native, 3
        )
        if masks:
            if pairs.known is not None and ignore == "auto" and len(classes or pairs.known[1]) == len(pairs.known[1]):
                code, names = pairs.known[0], list(classes or pairs.known[1])
            else:
                code, names = find_code(pairs.targets, classes, ignore, pairs.notes)
            self.reader, self.labels = PairReader(steps, code), "mask"
            self.task = {"masks": code.describe()}
        else:
            require_readable(pairs.targets, skip=False)
            modes = {upright(path).mode for path in pairs.targets}
            deep = {mode for mode in modes if mode.startswith(("I", "F"))}
            grey = modes - deep <= {"1", "L"}
            used = (bit_depth_of(pairs.targets, strict=False) or 16) if deep and grey else None
            bits = used and max(used, wanted.bit_depth or 0)
            names = ["grey"] if grey else ["red", "green", "blue"]
            self.reader, self.labels = PairReader(steps, None, len(names), bits), "values"
            self.task = {"metric": "psnr", "target_bits": bits} if bits else {"metric": "psnr"}
        if steps.size != native:
            pairs.notes.append(f"Images and targets are scaled to {steps.size}, and scored there; see data.image_size.")

        def read(index: int) -> Pixels:
            return self.reader.read(pairs.images[index], pairs.targets[index])

        count, shape = len(pairs.images), (*steps.stored, steps.shape[0] + self.reader.stored_channels)
        held = np.empty((count * (count * math.prod(shape) <= memory_mb * 2**20), *shape), np.uint8)
        digest, marks, present = hashlib.sha256(), [], torch.zeros(count, len(names), dtype=torch.bool)
        for index, pixels in enumerate(mapped(read, range(count), workers)):
            held[index : index + 1] = pixels
            digest.update(pixels.tobytes())
            marks.append(mark_of(pixels[..., : steps.shape[0]].tobytes()))
            if masks:
                present[index] = torch.from_numpy(
                    np.bincount(pixels[..., -1].ravel(), minlength=len(names) + 1)[1:] > 0
                )
            progress("Reading images", index + 1, count)
        splits, strata = {n: torch.tensor(i) for n, i in pairs.splits.items()}, torch.zeros(count, dtype=torch.long)
        images: Tensor | Callable[[int], Pixels] = torch.from_numpy(held) if len(held) else read
        collection = Collection(names, strata, splits, steps, digest.hexdigest(), images, pairs.notes, np.array(marks))
        collection.complete_splits(**shares)
        super().__init__(collection, **options)
        self.sizes = {name: len(splits[name]) for name in self.class_counts}
        if masks:
            self.class_counts = {name: present[splits[name]].sum(0).tolist() for name in self.class_counts}

    def _stored_batch(self, indices: Tensor, *position: object) -> Batch:
        options: dict[str, Any] = {"pad": self.pad, "flip": self.flip}
        return self.reader.preprocessing.cropped(self.collection.load(indices), generator_for(*position), **options), ()

    def _finished(self, stored: Batch) -> Batch:
        return self.reader.batch(stored[0])

    def evaluation(self, split: str) -> Iterator[Batch]:
        parts = self.collection.splits[split].split(self.batch_size)
        return mapped(lambda indices: self.reader.batch(self.collection.load(indices)), parts, self.workers)
