"""A user's own loaders, made repeatable and resumable."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from paring import migrations
from paring.data.batches import WHOLE, Batch, Data, Shard, first_samples
from paring.data.drawing import evenly_drawn, part_of
from paring.data.repeats import repeat_notes, sample_hash
from paring.data.targets import as_target
from paring.errors import ParingError
from paring.graph.loaders import Reading, label_key_in, read_leading
from paring.graph.spool import Spool
from paring.graph.trees import first_tensor, in_float32, map_tensors, tensor_list
from paring.plugins.task import LabelForm
from paring.system.progress import Progress
from paring.system.seeding import derive_seed, generator_for, seed_everything

LOADERS = {"train": "train_dataloader", "val": "val_dataloader", "test": "test_dataloader"}
_WHOLE_PASS = "all-"  # starts a fingerprint of all the batches; a stored one without it is of the first ones only
_READ_TWICE = 64  # samples, by which a loader shows whether it repeats itself


def usual_reading(batch: Any) -> Batch:
    """Read `(inputs, labels)`, a dict with or without labels, or inputs alone. Collated inputs are the arguments."""
    if isinstance(batch, Mapping):
        inputs = dict(batch)
        labels = inputs.pop(label_key_in(batch), None)
        return inputs, labels
    if not isinstance(batch, list | tuple):
        return batch, None
    return read_leading(1, batch)


def has_loader(module: Any, split: str) -> bool:
    """Return whether a DataModule defines this split's loader, and does not only inherit Lightning's stub."""
    from lightning.pytorch import LightningDataModule

    name = LOADERS[split]
    return name in vars(module) or getattr(type(module), name, None) not in (None, getattr(LightningDataModule, name))


def set_up(module: Any) -> None:
    """Prepare a DataModule for every split. One that splits at random is seeded to split alike both times."""
    if hasattr(module, "prepare_data"):
        seed_everything("setup")
        module.prepare_data()
        module.setup("fit")
        seed_everything("setup")
        module.setup("test")


def is_indexed(loader: Any) -> TypeGuard[DataLoader[Any]]:
    """Return whether this is a DataLoader whose samples are read by their index."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def visits_each_once(loader: Any) -> bool:
    """Return whether this is a DataLoader that draws each sample of its data set once, in batches of one size."""
    if not is_indexed(loader) or not loader.batch_size:
        return False
    sampler: Any = loader.sampler
    plain = type(sampler) in (SequentialSampler, RandomSampler) and not getattr(sampler, "replacement", False)
    return plain and len(sampler) == len(sampler.data_source)


def _varying_axes(shapes: list[list[torch.Size]], counts: list[int]) -> tuple[list[dict[int, str]], dict[str, int]]:
    """Name each axis whose size differs among the batches, besides the batch axis, and give its largest size.

    `shapes` has each batch's input shapes, and `counts` its samples. Axes that always have one size share a name.
    """
    if len({tuple(map(len, batch)) for batch in shapes}) > 1:
        raise ParingError("the batches differ in the number of their inputs, or of those inputs' axes")
    # For each input and each of its axes, the size in every batch.
    series = [list(zip(*of_input, strict=True)) for of_input in zip(*shapes, strict=True)]
    varying = dict.fromkeys(sizes for axes in series for sizes in axes if len(set(sizes)) > 1)
    varying.pop(tuple(counts), None)
    names = {sizes: "length" if len(varying) == 1 else f"size{index}" for index, sizes in enumerate(varying)}
    named = [{axis: names[sizes] for axis, sizes in enumerate(axes) if sizes in names} for axes in series]
    return named, {name: max(sizes) for sizes, name in names.items()}


def _marks(inputs: Any, count: int) -> list[int]:
    """Return a hash of each of `count` samples. A tensor that does not start with the batch counts for all of them."""
    arrays = [tensor.numpy() for tensor in tensor_list(inputs)]
    by_sample = [array for array in arrays if array.shape[:1] == (count,)]
    shared = [array.tobytes() for array in arrays if array.shape[:1] != (count,)]
    shared_mark = sample_hash(b"".join(shared)) if shared else 0
    return [
        sample_hash(b"".join(array[index].tobytes() for array in by_sample)) ^ shared_mark for index in range(count)
    ]


class LoaderData(Data):
    """Seeds every generator before each batch, and resumes by loading and dropping the batches already seen."""

    def __init__(
        self,
        module: Any,
        *,
        progress: Progress = lambda *_: None,
        labels: LabelForm = "class",
        reading: Reading = usual_reading,
    ) -> None:
        self.module = module
        self.reading = reading
        self.labels = labels
        self.read_as = labels  # a task may change `labels`, but not how the batches are read
        self.notes = []
        set_up(module)
        self.counts = {split: len(self._loader(split)) for split in LOADERS}
        self.preprocessing = {"defined_by": type(module).__name__}
        self.kept: dict[str, Spool[Batch]] = {}  # the held-out splits that would differ if they were read again
        found = self._survey(progress)
        highest = max(max(counts, default=0) for counts in found.values())
        if labels == "none":
            self.unlabelled = self.sizes
            self.outputs = 0
        are_indices = labels in ("class", "mask")
        count = getattr(module, "num_classes", None) or (highest + 1 if highest or are_indices else self.outputs)
        names = getattr(module, "classes", None)
        self.classes = [str(name) for name in (range(count) if names is None or not len(names) else names)]
        if are_indices:
            self._require_indices_from_zero(found, highest)
        self.class_counts = {
            split: [found[split][label] if are_indices else 0 for label in range(len(self.classes))]
            for split in LOADERS
        }

    def _require_indices_from_zero(self, found: Mapping[str, Counter[int]], highest: int) -> None:
        """Refuse a label beyond the last class, and note labels that seem to count from 1."""
        from_one = not any(counts[0] for counts in found.values())
        if highest >= len(self.classes):
            hint = " They count from 1, so subtract 1." if from_one else ""
            raise ParingError(f"a label is {highest}, but labels of {len(self.classes)} classes count from 0.{hint}")
        if from_one:
            self.notes.append("No sample has the label 0. If labels count from 1, subtract 1: outputs count from 0.")

    def _take_shapes_from(self, inputs: Any, target: Any) -> None:
        """Set the shape of a sample, the number of outputs, and the `example` of inputs other than one float tensor."""
        self.shape = tuple(first_tensor(inputs).shape[1:])
        self.outputs = target.shape[1] if isinstance(target, Tensor) and target.dim() > 1 else 1
        self.outline = None
        if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
            self.outline = map_tensors(lambda _, x: torch.full_like(x, 0 if x.is_floating_point() else 1), inputs)

    def _count_labels(self, target: Any, counts: Counter[int]) -> list[int]:
        """Add the samples of each class to `counts`, and return what stands for the target in the fingerprint."""
        if self.read_as == "class":
            classes: list[int] = target.tolist()
            counts.update(classes)
            return classes
        if isinstance(target, Tensor) and not target.is_floating_point():
            for mask in target:
                counts.update(mask[mask >= 0].unique().tolist())
        return [sample_hash(part.numpy().tobytes()) for part in tensor_list(target)]

    def _survey(self, progress: Progress) -> dict[str, Counter[int]]:
        """Read everything once, for the fingerprint, the shapes and repeated samples. Return the labels' counts."""
        digest = hashlib.sha256()
        hashes: dict[str, list[int]] = {split: [] for split in LOADERS}
        labels = {split: Counter[int]() for split in LOADERS}
        shapes, batch_sizes = [], []
        for split, count in self.counts.items():
            if not count:
                raise ParingError(f"{self._name_of(split)} is empty")
            for done, (x, y) in enumerate(self._batches(split, 0, 0), 1):
                if split == "test" and done == 1:
                    self._take_shapes_from(x, y)
                hashes[split] += _marks(x, len(y))
                shapes.append([tensor.shape for tensor in tensor_list(x)])
                batch_sizes.append(len(y))
                label_marks = self._count_labels(y, labels[split])
                digest.update(repr((split, hashes[split][-len(y) :], label_marks)).encode())
                progress(f"Reading {split}", done, count)
            if split != "train" and not self._repeats(split, hashes[split]):
                self.kept[split] = Spool(self._batches(split, 0, 0))
        for batch in self._unsampled():
            tensor_marks = [sample_hash(part.float().numpy().tobytes()) for part in tensor_list(batch)]
            digest.update(repr(tensor_marks).encode())
        self.fingerprint = _WHOLE_PASS + digest.hexdigest()[:20]
        self.dynamic_axes, self.largest = _varying_axes(shapes, batch_sizes)
        self.notes += repeat_notes(hashes)
        self.sizes = {split: len(found) for split, found in hashes.items()}
        return labels

    def _repeats(self, split: str, hashes: list[int]) -> bool:
        """Return whether a second pass gives the same samples, as it does not if they are augmented without a seed."""
        again = [mark for x, y in first_samples(self._batches(split, 0, 0), _READ_TWICE) for mark in _marks(x, len(y))]
        return again == hashes[: len(again)]

    def _name_of(self, split: str) -> str:
        """Return what a message calls the source of this split."""
        names = getattr(self.module, "split_names", {})
        return f"`{names[split]}`" if split in names else f"the DataModule's {LOADERS[split]}"

    def _unsampled(self) -> Iterable[Any]:
        """Return batches of the whole training set if one epoch may miss some of it, and otherwise none."""
        seed_everything("unsampled")
        loader = self._loader("train")
        if not is_indexed(loader) or not loader.batch_sampler:
            return ()
        if visits_each_once(loader) and not loader.drop_last:
            return ()
        return DataLoader(
            loader.dataset, loader.batch_size or 1, collate_fn=loader.collate_fn, num_workers=loader.num_workers
        )

    def is_as_recorded(self, fingerprint: str, settings: Mapping[str, Any]) -> bool:
        if fingerprint.startswith(_WHOLE_PASS):
            return fingerprint == self.fingerprint
        first_batches = [next(self._batches(split, 0, 0)) for split in LOADERS]
        return fingerprint == migrations.first_loader_fingerprint(settings, self.counts, first_batches)

    def _loader(self, split: str) -> Any:
        """Return the module's loader for this split, and refuse one that cannot be counted or scored in full."""
        name = LOADERS[split]
        if not has_loader(self.module, split):
            raise ParingError(f"the DataModule needs a {name}, since train, validation and test are kept apart")
        loader = getattr(self.module, name)()
        if not hasattr(loader, "__len__"):
            raise ParingError(f"the DataModule's {name} must have a length")
        if split != "train" and getattr(loader, "drop_last", False):
            raise ParingError(f"{self._name_of(split)} has drop_last=True, so some samples would not be scored")
        return loader

    def _batches(self, split: str, *position: object, part: Any = None) -> Iterator[Batch]:
        """Yield a split's inputs and targets, with every generator seeded by the position.

        `part` is a loader of some of the split's samples, to read in place of the whole.
        """
        seed_everything(split, *position)
        loader = self._loader(split) if part is None else part
        for owner in (loader, getattr(loader, "sampler", None)):
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(derive_seed(split, *position))
        if getattr(loader, "persistent_workers", False):
            loader._iterator = None  # workers that live on would carry their random state along
        batches = iter(loader)
        for index in range(len(loader)):
            seed_everything(split, *position, index)
            yield self._read(next(batches), split)

    def _read(self, batch: Any, split: str) -> Batch:
        """Take a loader's batch apart into inputs and a target, on the CPU and with floats as float32."""
        inputs, labels = self.reading(batch)
        if isinstance(inputs, Mapping):
            inputs = dict(inputs)
        inputs, labels = map_tensors(lambda _, x: x.detach().cpu(), (inputs, labels))
        if isinstance(inputs, Tensor) and self.reading is usual_reading and inputs.dtype not in (torch.long, torch.int):
            inputs = inputs.float()  # a lone tensor of bytes is an image
        return in_float32(inputs), as_target(labels, inputs, self.read_as, self._name_of(split))

    @property
    def example(self) -> Any:
        return super().example if self.outline is None else self.outline

    def batch_count(self, split: str, world: int = 1) -> int:
        return self.counts[split] // world if split == "train" else math.ceil(self.counts[split] / world)

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        steps = self.batch_count("train", shard.world)
        batches = self._batches("train", seed, epoch)
        return islice(batches, start * shard.world + shard.rank, steps * shard.world, shard.world)

    def evaluation(self, split: str) -> Iterator[Batch]:
        return iter(self.kept[split]) if split in self.kept else self._batches(split, 0, 0)

    def _drawn(self, split: str, samples: int, *position: object) -> Iterator[Batch]:
        """Yield samples from all over a split, which may be sorted by class."""
        loader = self._loader(split)
        generator = generator_for("drawn", split, *position)
        whole = self.evaluation(split) if split != "train" else self._batches(split, *position)
        if isinstance(getattr(loader, "sampler", None), RandomSampler | WeightedRandomSampler | SubsetRandomSampler):
            return first_samples(whole, samples)
        if visits_each_once(loader) and split not in self.kept:
            chosen = torch.randperm(len(loader.dataset), generator=generator)[:samples].tolist()
            return self._batches(split, *position, part=part_of(loader, chosen, training=False))
        return evenly_drawn(whole, self.sizes[split], samples, generator)

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        if views > 1:
            raise ParingError("calibration.views needs a built-in data set or a folder")
        return self._drawn("train", samples, seed, -1)

    def validation_sample(self, samples: int) -> Iterator[Batch]:
        is_shuffled = "val" in self.derived_splits and isinstance(self._loader("val"), DataLoader)
        if samples >= self.sizes["val"] or is_shuffled:
            return super().validation_sample(samples)
        return self._drawn("val", samples, 0, 0)
