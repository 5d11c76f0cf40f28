"""Batches for training, calibration and evaluation. Each is a function of a seed and a position."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paring.data.sources import Collection, mapped
from paring.errors import ParingError
from paring.seeding import generator_for

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    world: int = 1


WHOLE = Shard()


@dataclass
class Loader:
    """What Lightning needs of a loader. `batches` is called on the first `next`, once a resume is complete."""

    length: int
    batches: Callable[[], Iterable[Batch]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        yield from self.batches()


class Data(ABC):
    classes: list[str]
    shape: tuple[int, ...]
    preprocessing: dict[str, Any]
    fingerprint: str
    """Changes with the images, labels, splits or preprocessing, and not with where they are stored."""
    notes: list[str]
    class_counts: dict[str, list[int]]
    """For each split, the number of samples of each class."""

    def is_as_recorded(self, fingerprint: str, settings: Mapping[str, Any]) -> bool:
        """Whether a run that stored this fingerprint, and these data settings, had the same data."""
        return fingerprint == self.fingerprint

    @abstractmethod
    def batch_count(self, split: str, world: int = 1) -> int:
        """The number of batches that each rank gets."""

    @abstractmethod
    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        """One shuffled, augmented epoch, from batch `start` on."""

    @abstractmethod
    def evaluation(self, split: str) -> Iterator[Batch]:
        """Every image of `val` or `test` once, in a fixed order."""

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        """The same `samples` training images, in `views` different augmentations."""
        if views > 1:
            raise ParingError("calibration.views needs a built-in data set or a folder")
        return first_samples(self.training(seed, -1), samples)

    def sharded_evaluation(self, split: str, shard: Shard) -> Iterator[Batch]:
        """This rank's batches. A rank that runs short gets a filler labelled -1, to keep in step."""
        index = -1
        for index, batch in enumerate(self.evaluation(split)):
            if index % shard.world == shard.rank:
                yield batch
        if index % shard.world < shard.rank:
            yield torch.zeros(2, *self.shape), torch.full((2,), -1)


def first_samples(batches: Iterable[Batch], samples: int) -> Iterator[Batch]:
    for images, labels in batches:
        yield images[:samples], labels[:samples]
        if (samples := samples - len(labels)) <= 0:
            return


class ImageData(Data):
    def __init__(
        self,
        collection: Collection,
        *,
        batch_size: int,
        pad: int | None = None,
        flip: bool = True,
        workers: int = 2,
    ) -> None:
        self.collection, self.batch_size, self.pad, self.flip = collection, batch_size, pad, flip
        self.workers = 0 if isinstance(collection.images, Tensor) else workers
        self.classes, self.notes = collection.classes, collection.notes
        self.shape, self.preprocessing = collection.preprocessing.shape, collection.preprocessing.describe()
        digest = hashlib.sha256(ascii((collection.digest, self.classes, self.preprocessing, pad, flip)).encode())
        for tensor in (collection.labels, *(collection.splits[name] for name in ("train", "val", "test"))):
            digest.update(tensor.numpy().tobytes() + b"|")
        self.fingerprint = digest.hexdigest()[:20]
        self.class_counts = {
            name: collection.labels[collection.splits[name]].bincount(minlength=len(self.classes)).tolist()
            for name in ("train", "val", "test")
        }
        if pad is not None and pad > max(*self.shape[1:], 64):
            raise ParingError(f"data.pad={pad} is wider than the images, so most crops would be blank")

    def batch_count(self, split: str, world: int = 1) -> int:
        count, step = len(self.collection.splits[split]), self.batch_size * world
        # Training drops a short last batch, whose statistics would unsettle the batch norms.
        return max(count // step, 1) if split == "train" else -(-count // step)

    def _augmented(self, indices: Tensor, *position: object) -> Batch:
        images, generator = self.collection.load(indices), generator_for(*position)
        augmented = self.collection.preprocessing.augmented(images, generator, pad=self.pad, flip=self.flip)
        return augmented, self.collection.labels[indices]

    def _shuffled(self, *position: object) -> Tensor:
        train = self.collection.splits["train"]
        return train[torch.randperm(len(train), generator=generator_for(*position))]

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        steps = self._shuffled(seed, "order", epoch).split(self.batch_size * shard.world)

        def load(index: int) -> Batch:
            return self._augmented(steps[index][shard.rank :: shard.world], seed, epoch, index, shard.rank)

        return mapped(load, range(start, self.batch_count("train", shard.world)), self.workers)

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        chosen = self._shuffled(seed, "calibration")[:samples]
        parts = chosen.tensor_split(-(-len(chosen) // self.batch_size))
        for view in range(views):
            for index, part in enumerate(parts):
                yield self._augmented(part, seed, "calibration", view, index)

    def evaluation(self, split: str) -> Iterator[Batch]:
        collection = self.collection

        def load(indices: Tensor) -> Batch:
            return collection.preprocessing.plain(collection.load(indices)), collection.labels[indices]

        return mapped(load, collection.splits[split].split(self.batch_size), self.workers)
