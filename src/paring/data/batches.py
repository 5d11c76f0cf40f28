"""Batches for training, calibration and evaluation. Each is a function of a seed and a position."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor

from paring.data.sources import Collection, mapped
from paring.errors import ParingError
from paring.seeding import generator_for, kept_generators, seed_everything

Batch = tuple[Any, Any]
"""What the model is called with, and the target: a tensor, or `Targets`."""
Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    world: int = 1
    nodes: int = 1

    @property
    def per_node(self) -> int:
        return self.world // self.nodes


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
    """For regression, the names of the outputs."""
    shape: tuple[int, ...]
    preprocessing: dict[str, Any]
    fingerprint: str
    """Changes with the images, labels, splits or preprocessing, and not with where they are stored."""
    notes: list[str]
    class_counts: dict[str, list[int]]
    """For each split, the number of samples of each class."""
    unlabelled: Mapping[str, int] = MappingProxyType({})
    """The size of each split that has no labels."""
    sizes: Mapping[str, int] = MappingProxyType({})
    """Of each split, where its `class_counts` do not add up to it."""
    task: Mapping[str, Any] = MappingProxyType({"kind": "classification"})
    """What the targets are for, with any settings that follow from the data."""
    batch_size: int | None = None
    """None where the batches are the user's own."""
    val_is_cut: bool = False
    """Whether the validation samples came out of the training data."""

    def in_batches_of(self, size: int | None) -> Self:
        other = copy.copy(self)
        other.batch_size = self.batch_size and (size or self.batch_size)
        return other

    def size(self, split: str) -> int:
        return self.sizes.get(split) or self.unlabelled.get(split) or sum(self.class_counts[split])

    @property
    def has_classes(self) -> bool:
        return self.task["kind"] in ("classification", "segmentation")

    @property
    def typical(self) -> Any:
        """Inputs whose first sample is one to time, and to count MACs on."""
        return next(self.evaluation("val"))[0]

    @property
    def dynamic_axes(self) -> dict[str, dict[int, str]]:
        """Of the inputs, besides the batch."""
        return {}

    def save_beside(self, folder: Path) -> None:  # noqa: B027
        """Write what the exported file's user needs to prepare an input."""

    def require_labels(self, split: str, work: str, advice: str) -> None:
        if split in self.unlabelled:
            raise ParingError(f"{work} needs labels, but the {split} images are in no class folders; {advice}")

    @property
    def example(self) -> Any:
        """An input of the right form that holds no data."""
        return torch.zeros(2, *self.shape)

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

    def sharded_evaluation(
        self, split: str, shard: Shard, ignored: Transform = lambda target: torch.full_like(target, -1)
    ) -> Iterator[Batch]:
        """This rank's batches. A rank that runs short repeats one with an `ignored` target, to keep in step."""
        for index, batch in enumerate(self.evaluation(split)):
            if index % shard.world == shard.rank:
                yield batch
        if index % shard.world < shard.rank:
            yield batch[0], ignored(batch[1])


def first_samples(batches: Iterable[Batch], samples: int) -> Iterator[Batch]:
    """Only a lone tensor is cut short, since other inputs may have their batch on any axis."""
    for inputs, labels in batches:
        yield (
            (inputs[:samples], labels[:samples])
            if isinstance(inputs, Tensor) and isinstance(labels, Tensor)
            else (inputs, labels)
        )
        if (samples := samples - len(labels)) <= 0:
            return


class ImageData(Data):
    batch_size: int

    def __init__(
        self,
        collection: Collection,
        *,
        batch_size: int,
        pad: int | None = None,
        flip: bool = True,
        workers: int = 2,
        transforms: Sequence[Transform] = (),
    ) -> None:
        self.transforms = transforms
        self.collection, self.batch_size, self.pad, self.flip = collection, batch_size, pad, flip
        self.workers = 0 if isinstance(collection.images, Tensor) else workers
        self.classes, self.notes, self.val_is_cut = collection.classes, collection.notes, collection.val_is_cut
        self.shape, self.preprocessing = collection.preprocessing.shape, collection.preprocessing.describe()
        digest = hashlib.sha256(ascii((collection.digest, self.classes, self.preprocessing, pad, flip)).encode())
        for tensor in (collection.labels, *(collection.splits[name] for name in ("train", "val", "test"))):
            digest.update(tensor.numpy().tobytes() + b"|")
        self.fingerprint = digest.hexdigest()[:20]
        labels = {name: collection.labels[collection.splits[name]] for name in ("train", "val", "test")}
        self.class_counts = {n: y[y >= 0].bincount(minlength=len(self.classes)).tolist() for n, y in labels.items()}
        self.unlabelled = {name: len(y) for name, y in labels.items() if (y < 0).any()}
        if pad is not None and pad > max(*self.shape[1:], 64):
            raise ParingError(f"data.pad={pad} is wider than the images, so most crops would be blank")

    def batch_count(self, split: str, world: int = 1) -> int:
        count, step = len(self.collection.splits[split]), self.batch_size * world
        # Training drops a short last batch, whose statistics would unsettle the batch norms.
        return max(count // step, 1) if split == "train" else -(-count // step)

    def _cropped(self, indices: Tensor, *position: object) -> Callable[[], Batch]:
        """The part of the augmentation that any thread can do, and the rest, which draws from the global generators."""
        steps, labels = self.collection.preprocessing, self.collection.labels[indices]
        crops = steps.cropped(self.collection.load(indices), generator_for(*position), pad=self.pad, flip=self.flip)
        if not self.transforms:
            images = steps.normalised(crops)
            return lambda: (images, labels)

        def transformed() -> Batch:
            with kept_generators():
                seed_everything("transforms", *position)
                try:
                    images = [reduce(lambda x, step: step(x), self.transforms, x) for x in crops.permute(0, 3, 1, 2)]
                except (TypeError, ValueError, RuntimeError) as error:
                    raise ParingError(f"data.transforms must take uint8 tensors, and not normalise: {error}") from error
            for image in images:
                if not isinstance(image, Tensor) or image.shape != self.shape or image.dtype != torch.uint8:
                    raise ParingError(
                        f"data.transforms must give uint8 tensors of {self.shape}; Paring normalises them"
                    )
            return steps.normalised(torch.stack(images).permute(0, 2, 3, 1).contiguous()), labels

        return transformed

    def _shuffled(self, *position: object) -> Tensor:
        train = self.collection.splits["train"]
        return train[torch.randperm(len(train), generator=generator_for(*position))]

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        steps = self._shuffled(seed, "order", epoch).split(self.batch_size * shard.world)

        def load(index: int) -> Callable[[], Batch]:
            return self._cropped(steps[index][shard.rank :: shard.world], seed, epoch, index, shard.rank)

        return (rest() for rest in mapped(load, range(start, self.batch_count("train", shard.world)), self.workers))

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        chosen = self._shuffled(seed, "calibration")[:samples]
        parts = chosen.tensor_split(-(-len(chosen) // self.batch_size))
        for view in range(views):
            for index, part in enumerate(parts):
                yield self._cropped(part, seed, "calibration", view, index)()

    def evaluation(self, split: str) -> Iterator[Batch]:
        collection = self.collection

        def load(indices: Tensor) -> Batch:
            return collection.preprocessing.plain(collection.load(indices)), collection.labels[indices]

        return mapped(load, collection.splits[split].split(self.batch_size), self.workers)
