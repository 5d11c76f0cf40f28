"""Reading labelled images on several threads, holding them in memory if they fit, and dividing them into splits."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from paring.data.images.preprocessing import Pixels, Preprocessing
from paring.data.repeats import SampleHashes, sample_hash
from paring.data.splits import Splits, complete_splits
from paring.system.progress import Item

Result = TypeVar("Result")


def mapped(work: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """Yield `work(item)` for each item in order, computed on `workers` threads and only a few items ahead.

    Threads are enough for images, since Pillow releases the GIL. With 0 `workers`, the calling thread does the work.
    """
    if workers < 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        pending = []
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * workers:
                yield pending.pop(0).result()
        for future in pending:
            yield future.result()


def gather(
    images: Iterable[Pixels], most_images: int, preprocessing: Preprocessing, memory_mb: float, extra_channels: int = 0
) -> tuple[Pixels, SampleHashes, str]:
    """Return the images as one array, a hash of each image, and a digest of them all.

    There are at most `most_images`. If that many would not fit in `memory_mb`, the array is empty. Each image may be
    followed by `extra_channels`, such as its mask, which count for the digest but not for the image's hash.
    """
    channels = preprocessing.shape[0]
    # `stored` is the height and width before any crop.
    shape = (most_images, *preprocessing.stored, channels + extra_channels)
    fits_in_memory = math.prod(shape) <= memory_mb * 2**20
    array = np.empty(shape if fits_in_memory else (0, *shape[1:]), np.uint8)
    digest = hashlib.sha256()
    hashes = []
    for index, pixels in enumerate(images):
        if fits_in_memory:
            array[index] = pixels
        digest.update(pixels.tobytes())
        hashes.append(sample_hash(pixels[..., :channels].tobytes()))
    return array[: len(hashes)], np.array(hashes), digest.hexdigest()


@dataclass
class Collection:
    """All the images of a data set."""

    classes: list[str]
    labels: Tensor  # each image's class, or -1 if it has none
    splits: Splits  # the indices of each split's images
    preprocessing: Preprocessing
    digest: str  # one hash of all the images' pixels
    images: Tensor | Callable[[int], Pixels]
    """All the images as uint8 [N, H, W, C], or a function that reads the image with a given index."""
    notes: list[str] = field(default_factory=list)  # warnings for the user
    hashes: SampleHashes | None = None  # a hash of each image, by which those in two splits are found
    derived_splits: set[str] = field(default_factory=set)
    """The splits that were set aside from `train`."""

    def load(self, indices: Tensor) -> Tensor:
        """Return the images at these indices, as uint8 [N, H, W, C]."""
        if isinstance(self.images, Tensor):
            return self.images.index_select(0, indices)
        return torch.from_numpy(np.stack([self.images(index) for index in indices.tolist()]))

    def complete_splits(self, **shares: Any) -> None:
        """Make any missing validation or test split from the images of the others.

        `shares` are keywords for the function `splits.complete_splits`, which say how much is set aside.
        """
        if "test" not in self.splits and "val" in self.splits:
            self.notes.append("With no test folder, the validation folder is the test split and decides nothing.")
        self.derived_splits = complete_splits(self.splits, self.labels, noun="images", **shares)
