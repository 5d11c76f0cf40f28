"""A user's own loaders, made repeatable and resumable."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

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
from paring.data.repeats import mark_of, repeat_notes
from paring.data.targets import as_target
from paring.errors import ParingError
from paring.graph.loaders import Reading
from paring.graph.spool import Spool
from paring.graph.trees import LABEL_KEYS, first_tensor, map_tensors, tensors_in
from paring.plugins.task import LabelForm
from paring.system.progress import Progress
from paring.system.seeding import derive_seed, generator_for, seed_everything

LOADERS = {"train": "train_dataloader", "val": "val_dataloader", "test": "test_dataloader"}
_WHOLE_PASS = "all-"
_READ_TWICE = 64  # samples, by which a loader shows whether it repeats itself


def usual_reading(batch: Any) -> Batch:
    """Read `(inputs, labels)`, a dict with or without labels, or inputs alone. Collated inputs are the arguments."""
    if isinstance(batch, Mapping):
        key = next((key for key in LABEL_KEYS if key in batch), None)
        return {name: value for name, value in batch.items() if name != key}, None if key is None else batch[key]
    if isinstance(batch, list | tuple):
        return tuple(batch[0]) if isinstance(batch[0], list) else batch[0], batch[1] if len(batch) > 1 else None
    return batch, None


def has_loader(module: Any, split: str) -> bool:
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


def visits_each_once(loader: Any) -> bool:
    """Return whether this is a DataLoader that draws each sample of its data set once, in batches of one size."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.batch_size:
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
    series = [[*zip(*tensor, strict=True)] for tensor in zip(*shapes, strict=True)]
    varying = [*dict.fromkeys(s for axes in series for s in axes if len(set(s)) > 1 and s != tuple(counts))]
    names = {sizes: "length" if len(varying) == 1 else f"size{index}" for index, sizes in enumerate(varying)}
    named = [{axis: names[sizes] for axis, sizes in enumerate(axes) if sizes in names} for axes in series]
    return named, {name: max(sizes) for sizes, name in names.items()}


def _marks(inputs: Any, count: int) -> list[int]:
    """One for each sample. A tensor that does not start with the batch counts for all of them."""
    arrays = [tensor.numpy() for tensor in tensors_in(inputs).values()]
    rows, others = ([a for a in arrays if (a.shape[:1] == (count,)) == wanted] for wanted in (True, False))
    marks = [mark_of(b"".join(array[index].tobytes() for array in rows)) for index in range(count)]
    return [mark ^ mark_of(b"".join(array.tobytes() for array in others)) for mark in marks] if others else marks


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
        self.module, self.progress, self.reading = module, progress, reading
        self.labels = self.read_as = labels
        self.notes = []
        set_up(module)
        self.counts = {split: len(self._loader(split)) for split in LOADERS}
        self.preprocessing = {"defined_by": type(module).__name__}
        self.outputs: int = 1
        self.kept: dict[str, Spool[Batch]] = {}
        found = self._survey()
        highest = max(max(counts, default=0) for counts in found.values())
        if labels == "none":
            self.unlabelled, self.outputs = self.sizes, 0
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
        from_one = not any(counts[0] for counts in found.values())
        if highest >= len(self.classes):
            hint = " They count from 1, so subtract 1." if from_one else ""
            raise ParingError(f"a label is {highest}, but labels of {len(self.classes)} classes count from 0.{hint}")
        if from_one:
            self.notes.append("No sample has the label 0. If labels count from 1, subtract 1: outputs count from 0.")

    def _survey(self) -> dict[str, Counter[int]]:
        """Read everything once, for the fingerprint, the labels' counts and repeated samples."""
        digest, marks, labels = hashlib.sha256(), dict[str, list[int]](), dict[str, Counter[int]]()
        shapes, counts = [], []
        for split in LOADERS:
            if not self.counts[split]:
                raise ParingError(f"{self._name_of(split)} is empty")
            marks[split], labels[split] = [], Counter()
            for done, (x, y) in enumerate(self._batches(split, 0, 0), 1):
                if (split, done) == ("test", 1):
                    self.shape = tuple(first_tensor(x).shape[1:])
                    blank = map_tensors(lambda _, t: torch.full_like(t, not t.is_floating_point()), x)
                    self.outputs = y.shape[1] if isinstance(y, Tensor) and y.dim() > 1 else 1
                    self.outline = None if isinstance(x, Tensor) and x.is_floating_point() else blank
                marks[split] += _marks(x, len(y))
                shapes.append([tensor.shape for tensor in tensors_in(x).values()])
                counts.append(len(y))
                if self.read_as == "class":
                    labels[split].update(described := y.tolist())
                else:
                    described = [mark_of(part.numpy().tobytes()) for part in tensors_in(y).values()]
                    masks = y if isinstance(y, Tensor) and not y.is_floating_point() else ()
                    labels[split].update(label for mask in masks for label in mask[mask >= 0].unique().tolist())
                digest.update(repr((split, marks[split][-len(y) :], described)).encode())
                self.progress(f"Reading {split}", done, self.counts[split])
            if split != "train" and not self._repeats(split, marks[split]):
                self.kept[split] = Spool(self._batches(split, 0, 0))
        for batch in self._unsampled():
            digest.update(
                repr([mark_of(part.float().numpy().tobytes()) for part in tensors_in(batch).values()]).encode()
            )
        self.fingerprint = _WHOLE_PASS + digest.hexdigest()[:20]
        self.dynamic_axes, self.largest = _varying_axes(shapes, counts)
        self.notes += repeat_notes(marks)
        self.sizes = {split: len(found) for split, found in marks.items()}
        return labels

    def _repeats(self, split: str, marks: list[int]) -> bool:
        """Return whether a second pass gives the same samples, as it does not if they are augmented without a seed."""
        again = [mark for x, y in first_samples(self._batches(split, 0, 0), _READ_TWICE) for mark in _marks(x, len(y))]
        return again == marks[: len(again)]

    def _name_of(self, split: str) -> str:
        names = getattr(self.module, "split_names", {})
        return f"`{names[split]}`" if split in names else f"the DataModule's {LOADERS[split]}"

    def _unsampled(self) -> Iterable[Any]:
        """The whole training set, where one epoch may miss some of it."""
        seed_everything("unsampled")
        loader = self._loader("train")
        if (
            not isinstance(loader, DataLoader)
            or isinstance(loader.dataset, IterableDataset)
            or not loader.batch_sampler
        ):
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
        """`part` is a loader of some of the split's samples, to read in place of the whole."""
        seed_everything(split, *position)
        loader = self._loader(split) if part is None else part
        for owner in (loader, getattr(loader, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                generator.manual_seed(derive_seed(split, *position))
        if getattr(loader, "persistent_workers", False):
            loader._iterator = None  # workers that live on would carry their random state along
        batches = iter(loader)
        for index in range(len(loader)):
            seed_everything(split, *position, index)
            inputs, labels = self.reading(next(batches))
            inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
            inputs, labels = map_tensors(lambda _, x: x.cpu(), (inputs, labels))
            if isinstance(inputs, Tensor) and self.reading is usual_reading:  # a lone tensor of bytes is an image
                inputs = inputs if inputs.dtype in (torch.long, torch.int) else inputs.float()
            inputs = map_tensors(lambda _, x: x.detach().float() if x.is_floating_point() else x, inputs)
            yield inputs, as_target(labels, inputs, self.read_as, self._name_of(split))

    @property
    def example(self) -> Any:
        return super().example if self.outline is None else self.outline

    def batch_count(self, split: str, world: int = 1) -> int:
        return self.counts[split] // world if split == "train" else -(-self.counts[split] // world)

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        for index, batch in enumerate(self._batches("train", seed, epoch)):
            if index % shard.world == shard.rank and start <= index // shard.world < self.batch_count(
                "train", shard.world
            ):
                yield batch

    def evaluation(self, split: str) -> Iterator[Batch]:
        return iter(self.kept[split]) if split in self.kept else self._batches(split, 0, 0)

    def _drawn(self, split: str, samples: int, *position: object) -> Iterator[Batch]:
        """Yield samples from all over a split, which may be sorted by class."""
        loader, generator = self._loader(split), generator_for("drawn", split, *position)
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
        is_shuffled = "val" in self.cut and isinstance(self._loader("val"), DataLoader)
        if samples >= self.sizes["val"] or is_shuffled:
            return super().validation_sample(samples)
        return self._drawn("val", samples, 0, 0)
