"""Batches for training, calibration and evaluation. Each is a function of a seed and a position.

A `position` is a few plain values that say where in a run a random draw is made, such as the seed, the epoch, the step
and the rank. They seed the draw, so a resumed run gets the same batches.
"""

import copy
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor

from paring.data.feeding import Workers, fits_on, reading_threads, sent
from paring.data.images.collection import Collection, mapped
from paring.data.repeats import SampleHashes, repeat_notes
from paring.data.splits import SPLITS, Splits, shuffled
from paring.errors import ParingError
from paring.graph.inputs import Batch
from paring.graph.trees import tensor_list
from paring.plugins.task import LabelForm
from paring.system.files import PlainData
from paring.system.seeding import generator_for, kept_generators, seed_everything

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Shard:
    """The part of each training step that one process takes.

    `world` is the number of processes, `rank` is this one's index among them, and `nodes` is the number of machines.
    """

    rank: int = 0
    world: int = 1
    nodes: int = 1

    @property
    def per_node(self) -> int:
        return self.world // self.nodes


WHOLE = Shard()  # the shard of a process that trains alone


@dataclass
class Loader:
    """Offers what Lightning needs of a loader: a length and an iterator.

    `batches` is not called until the first batch is asked for, by when a resumed run has restored its state.
    """

    length: int
    batches: Callable[[], Iterable[Batch]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        yield from self.batches()


class Data(ABC):
    """Gives the train, val and test splits of a run, as batches that depend only on a seed and a position.

    A batch is a pair of the model's inputs and their target. "The exported file" is the compressed model, as its
    runtime loads it.
    """

    classes: list[str]
    """The names of the classes, or for regression the names of the outputs."""
    shape: tuple[int, ...]
    """The shape of one sample's input, without the batch axis."""
    preprocessing: PlainData  # how a raw sample becomes an input, as the exported file's metadata describes it
    fingerprint: str
    """A digest that changes with the samples, labels, splits or preprocessing, but not with where they are stored."""
    notes: list[str]  # warnings for the user
    sizes: Mapping[str, int]
    """The number of samples in each split."""
    class_counts: dict[str, list[int]]
    """For each split, the number of samples of each class."""
    unlabelled: Mapping[str, int] = MappingProxyType({})
    """The size of each split that has no labels."""
    labels: LabelForm = "class"
    """The form of the targets, such as "class" for one class of each sample, or "flags" for any number of them."""
    task: Mapping[str, Any] = MappingProxyType({})
    """The task's settings that follow from the data or the model, as plain data that the exported file carries."""
    live: Mapping[str, Any] = MappingProxyType({})
    """The task's settings that are Python objects. They cannot be stored, so they exist only in this process."""
    batch_size: int | None = None
    """The number of samples in a batch, or None if the batches come from the user's own loaders."""
    derived_splits: Set[str] = frozenset()
    """The splits that were set aside from the training data."""
    dynamic_axes: Sequence[Mapping[int, str]] = ()
    """For each input tensor, the axes besides the batch whose size varies, and their names."""
    largest: Mapping[str, int] = MappingProxyType({})
    """The largest size of each of the `dynamic_axes`."""
    model_is_trained: bool = False
    """Whether the model comes trained for these classes. A task that builds its own models sets this."""
    judged_samples = 128
    """The number of samples on which the effect of a change to the model is measured.

    A subclass lowers it if each of its samples has many predictions, such as one for each token.
    """
    input_names: Sequence[str] | None = None
    """The names of the exported file's inputs, where they are not the usual ones."""
    precision: Callable[[], AbstractContextManager[None]] = nullcontext
    """Returns a context that applies the training's precision, for data that runs a model to get its targets."""

    @property
    def as_read(self) -> "Data":
        """The data with the labels that it was read with.

        That is this object, except in the subclass that replaces the labels by the dense model's outputs.
        """
        return self

    def in_batches_of(self, size: int | None) -> Self:
        """Return a copy with this batch size. The size stays as it is if the batches come from the user's loaders."""
        resized = copy.copy(self)
        if size and self.batch_size:
            resized.batch_size = size
        return resized

    def size(self, split: str) -> int:
        """Return the number of samples in a split."""
        return self.sizes[split]

    @property
    def has_classes(self) -> bool:
        return self.labels in ("class", "mask", "boxes", "flags")

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether the inputs and the targets of every full training batch have the same shapes."""
        return not any(self.dynamic_axes)

    @property
    def typical(self) -> Any:
        """A batch of inputs whose first sample is representative, so that latency and MACs are measured on it."""
        return next(self.evaluation("val"))[0]

    @property
    def tracing_input(self) -> Any:
        """The inputs on which the model is traced for its export."""
        return self.typical

    def usual_sizes(self) -> dict[str, int]:
        """Return the size of each of the `dynamic_axes` in the `typical` inputs."""
        # The zip is not strict, since `dynamic_axes` may be empty.
        pairs = zip(tensor_list(self.typical), self.dynamic_axes, strict=False)
        return {name: tensor.shape[axis] for tensor, axes in pairs for axis, name in axes.items()}

    def save_beside(self, folder: Path) -> None:  # noqa: B027
        """Write into `folder` whatever a user of the exported file needs to prepare an input, such as a tokenizer."""

    def require_labels(self, split: str, work: str, advice: str) -> None:
        """Raise if the split has no labels. The message says that `work` needs them, and ends with `advice`."""
        if split in self.unlabelled:
            raise ParingError(f"{work} needs labels, but the {split} samples have none; {advice}")

    @property
    def example(self) -> Any:
        """A batch of two inputs that has the right form but holds none of the user's data."""
        return torch.zeros(2, *self.shape)

    def is_as_recorded(self, fingerprint: str, settings: Mapping[str, Any]) -> bool:
        """Return whether a run that stored this fingerprint and these data settings had the same data.

        `settings` is for a subclass, which needs it to recompute a fingerprint of an older format.
        """
        return fingerprint == self.fingerprint

    @abstractmethod
    def batch_count(self, split: str, world: int = 1) -> int:
        """Return the number of batches that each of `world` ranks gets."""

    @abstractmethod
    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        """Yield one shuffled, augmented epoch, from batch `start` on."""

    def training_on(self, device: torch.device, seed: int, epoch: int, start: int, shard: Shard) -> Iterator[Batch]:
        """Yield the batches of `training`, sent to an accelerator without waiting for it."""
        return (sent(batch, device) for batch in self.training(seed, epoch, start, shard))

    def stop_feeding(self) -> None:  # noqa: B027
        """Release the processes and the device memory that `training_on` keeps from one epoch to the next."""

    @abstractmethod
    def evaluation(self, split: str) -> Iterator[Batch]:
        """Yield every sample of `val` or `test` once, in a fixed order."""

    @abstractmethod
    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        """Yield `samples` training samples `views` times over, with another augmentation each time."""

    def validation_sample(self, samples: int) -> Iterator[Batch]:
        """Yield `samples` samples that stand for the whole validation split, the same ones each time."""
        return first_samples(self.evaluation("val"), samples)

    def evaluation_in_training(self, split: str) -> Iterator[Batch]:
        """Yield the batches on which a training validates its model. Usually they are those of `evaluation`."""
        return self.evaluation(split)

    def sharded_evaluation(self, split: str, shard: Shard, ignored: Transform) -> Iterator[Batch]:
        """Yield this rank's share of a split's batches.

        All ranks must take as many steps, so a rank that is one batch short also gets the split's last batch. `ignored`
        changes the target of that batch so that it is not scored twice.
        """
        for index, (inputs, target) in enumerate(self.evaluation_in_training(split)):
            if index % shard.world == shard.rank:
                yield inputs, target
        if index % shard.world < shard.rank:  # the last batch went to an earlier rank
            yield inputs, ignored(target)


def first_samples(batches: Iterable[Batch], samples: int) -> Iterator[Batch]:
    """Yield batches until they hold `samples` samples.

    The last batch is cut to size only if its inputs and its labels are one tensor each, since other inputs may have
    their samples along any axis.
    """
    for inputs, labels in batches:
        if isinstance(inputs, Tensor) and isinstance(labels, Tensor):
            yield inputs[:samples], labels[:samples]
        else:
            yield inputs, labels
        samples -= len(labels)
        if samples <= 0:
            return


def fingerprint_of(description: object, tensors: Iterable[Tensor]) -> str:
    """Return a digest of some plain data and of the tensors' bytes."""
    digest = hashlib.sha256(ascii(description).encode())
    for tensor in tensors:
        digest.update(tensor.numpy().tobytes() + b"|")
    return digest.hexdigest()[:20]


class IndexedData(Data):
    """Data whose samples are read by their index, so that Paring chooses their order and the batch size."""

    batch_size: int
    splits: Splits
    """The indices of the samples in train, val and test, in that order."""

    def _set_splits(self, splits: Splits, labels: Tensor, hashes: SampleHashes | None) -> None:
        """Store the splits, count their samples and classes, and add a note if they share samples.

        `labels` has each sample's class, or -1 for a sample without a label.
        """
        self.splits = {name: splits[name] for name in SPLITS}
        self.sizes = {name: len(splits[name]) for name in SPLITS}
        labels_by_split = {name: labels[splits[name]] for name in SPLITS}
        self.class_counts = {
            name: split_labels[split_labels >= 0].bincount(minlength=len(self.classes)).tolist()
            for name, split_labels in labels_by_split.items()
        }
        self.unlabelled = {
            name: len(split_labels) for name, split_labels in labels_by_split.items() if (split_labels < 0).any()
        }
        if hashes is not None:
            self.notes += repeat_notes({name: hashes[splits[name].numpy()] for name in SPLITS})

    def batch_count(self, split: str, world: int = 1) -> int:
        steps = self.sizes[split] / (self.batch_size * world)
        # Training drops a short last batch, whose statistics would unsettle the batch norms.
        return max(math.floor(steps), 1) if split == "train" else math.ceil(steps)

    def _shuffled(self, *position: object) -> Tensor:
        """Return the indices of the training samples, in the random order that belongs to this position."""
        return shuffled(self.splits["train"], *position)


class ImageData(IndexedData):
    """Batches of a collection's images, which training crops and flips at random.

    `pad` is the number of pixels that are added on each side of an image before it is cropped, and `transforms` are the
    user's own augmentations. `workers` is the number of threads or processes that prepare batches, or None to choose
    it from the number of cores.
    """

    augments_on_device = True
    """Whether `_stored_batch` can run on the device that holds the images, without making the CPU wait for it."""
    _feed: "Workers | ImageData | None" = None
    """What gives `training_on` its batches: worker processes, or a copy whose images are on the device."""
    _feed_made_for: object = None
    """The device, seed, shard and batch size that `_feed` was made for."""

    def __init__(
        self,
        collection: Collection,
        *,
        batch_size: int,
        pad: int | None = None,
        flip: bool = True,
        workers: int | None = None,
        transforms: Sequence[Transform] = (),
    ) -> None:
        self.collection = collection
        self.batch_size = batch_size
        self.pad = pad
        self.flip = flip
        self.transforms = transforms
        self.feeding_process_count = workers
        # If the images are a tensor, they are all in memory, and there are no files to read.
        self.reading_thread_count = 0 if isinstance(collection.images, Tensor) else reading_threads(workers)
        self.classes = collection.classes
        self.notes = collection.notes
        self.derived_splits = collection.derived_splits
        self.shape = collection.preprocessing.shape
        self.preprocessing = collection.preprocessing.describe()
        self._set_splits(collection.splits, collection.labels, collection.hashes)
        description = collection.digest, self.classes, self.preprocessing, pad, flip
        self.fingerprint = fingerprint_of(description, [collection.labels, *self.splits.values()])
        if pad is not None and pad > max(*self.shape[1:], 64):  # up to 64 pixels are allowed for any image
            raise ParingError(f"data.pad={pad} is wider than the images, so most crops would be blank")

    def _stored_batch(self, indices: Tensor, *position: object) -> Batch:
        """Return random crops of these images, still as bytes, and their labels. This is safe to call on any thread.

        It is the first of three steps that make a training batch. The others are `_transformed` and `_finished`.
        """
        images = self.collection.load(indices)
        crops = self.collection.preprocessing.cropped(images, generator_for(*position), pad=self.pad, flip=self.flip)
        return crops, self.collection.labels[indices]

    def _transformed(self, stored: Batch, *position: object) -> Batch:
        """Apply the user's transforms to each image of a `_stored_batch`.

        Transforms draw from the global random generators, so only a process's main thread may call this.
        """
        if not self.transforms:
            return stored
        crops, labels = stored
        with kept_generators():  # which restores their state afterwards
            seed_everything("transforms", *position)
            images = []
            try:
                for image in crops.permute(0, 3, 1, 2):  # the crops have their channels last, and transforms first
                    for transform in self.transforms:
                        image = transform(image)
                    images.append(image)
            except (TypeError, ValueError, RuntimeError) as error:
                raise ParingError(f"data.transforms must take uint8 tensors, and not normalise: {error}") from error
        for image in images:
            if not isinstance(image, Tensor) or image.shape != self.shape or image.dtype != torch.uint8:
                raise ParingError(f"data.transforms must give uint8 tensors of {self.shape}; Paring normalises them")
        return torch.stack(images).permute(0, 2, 3, 1).contiguous(), labels

    def _finished(self, stored: Batch) -> Batch:
        """Turn a batch of bytes into the floats that the model takes, on the device where those bytes are."""
        crops, labels = stored
        return self.collection.preprocessing.normalised(crops), labels

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        load = self._epoch_loader(seed, epoch, shard)
        steps = range(start, self.batch_count("train", shard.world))
        # `mapped` is like `map`, but loads a few batches ahead on other threads.
        for step, stored in zip(steps, mapped(load, steps, self.reading_thread_count), strict=True):
            yield self._finished(self._transformed(stored, seed, epoch, step, shard.rank))

    def training_on(self, device: torch.device, seed: int, epoch: int, start: int, shard: Shard) -> Iterator[Batch]:
        """Yield the batches of `training` on the device.

        If all the images fit on the device, they are kept and augmented there. Otherwise worker processes augment them
        and send the bytes over. Whichever is chosen is kept for the following epochs.
        """
        settings = device, seed, shard, self.batch_size
        if self._feed is None or self._feed_made_for != settings:
            self.stop_feeding()
            self._feed_made_for = settings
            self._feed = self._new_feed(device, seed, shard)
        if isinstance(self._feed, Workers):
            return map(self._finished, self._feed.epoch(epoch, start))
        return self._feed.training(seed, epoch, start, shard)

    def stop_feeding(self) -> None:
        if isinstance(self._feed, Workers):
            self._feed.stop()
        self._feed = None

    def _new_feed(self, device: torch.device, seed: int, shard: Shard) -> "Workers | ImageData":
        """Return a copy whose images are on the device, or else processes that prepare this shard's batches."""
        images, labels = self.collection.images, self.collection.labels
        if self.augments_on_device and not self.transforms and isinstance(images, Tensor) and fits_on(device, images):
            moved = copy.copy(self)
            moved.collection = replace(self.collection, images=images.to(device), labels=labels.to(device))
            return moved
        # Making an epoch's loader shuffles all the samples, so the latest one is kept for that epoch's other batches.
        loader_of_epoch = lru_cache(maxsize=1)(partial(self._epoch_loader, seed, shard=shard))

        def prepare(epoch: int, index: int) -> Batch:
            return self._transformed(loader_of_epoch(epoch)(index), seed, epoch, index, shard.rank)

        return Workers(prepare, self.batch_count("train", shard.world), device, self.feeding_process_count)

    def _epoch_loader(self, seed: int, epoch: int, shard: Shard) -> Callable[[int], Batch]:
        """Return a function from the index of a step in this epoch to the shard's `_stored_batch`."""
        order = self._shuffled(seed, "order", epoch).to(self.collection.labels.device)
        steps = order.split(self.batch_size * shard.world)  # each step's samples, which the ranks take in turn
        return lambda index: self._stored_batch(steps[index][shard.rank :: shard.world], seed, epoch, index, shard.rank)

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        chosen = self._shuffled(seed, "calibration")[:samples]
        batches = chosen.tensor_split(math.ceil(len(chosen) / self.batch_size))  # of nearly equal sizes
        for view in range(views):
            for index, indices in enumerate(batches):
                position = seed, "calibration", view, index
                yield self._finished(self._transformed(self._stored_batch(indices, *position), *position))

    def _evaluation_batch(self, indices: Tensor) -> Batch:
        """Return these samples without augmentation."""
        return self.collection.preprocessing.plain(self.collection.load(indices)), self.collection.labels[indices]

    def evaluation(self, split: str) -> Iterator[Batch]:
        return mapped(self._evaluation_batch, self.splits[split].split(self.batch_size), self.reading_thread_count)
