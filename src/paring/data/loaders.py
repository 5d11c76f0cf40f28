"""Reading batches from a user's own DataModule, in a way that is repeatable and can be resumed.

`seed_everything` seeds all the global random generators from whatever values it is given, so equal values give equal
draws. `map_tensors` and `tensor_list` reach the tensors in any nesting of tuples, lists and dicts.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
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
from paring.data.batches import WHOLE, Data, Shard, first_samples
from paring.data.drawing import evenly_drawn, part_of
from paring.data.repeats import repeat_notes, sample_hash
from paring.data.targets import as_target
from paring.errors import ParingError
from paring.graph.inputs import Batch
from paring.graph.loaders import Reading, label_key_in, read_leading
from paring.graph.spool import Spool
from paring.graph.trees import first_tensor, in_float32, map_tensors, tensor_list
from paring.plugins.task import LabelForm
from paring.system.progress import Progress
from paring.system.seeding import derive_seed, generator_for, seed_everything

LOADERS = {"train": "train_dataloader", "val": "val_dataloader", "test": "test_dataloader"}
# The prefix of a fingerprint that covers all the batches. A stored fingerprint without it covers only the first ones.
_WHOLE_PASS = "all-"
_READ_TWICE = 64  # samples that are read again, to see whether a loader gives the same ones each time


def usual_reading(batch: Any) -> Batch:
    """Return the inputs and the labels of a batch, with None for the labels if it has none.

    A batch may be `(inputs, labels)`, a dict with or without labels, or inputs alone. If the inputs are a list, its
    items are the model's arguments.
    """
    if isinstance(batch, Mapping):
        inputs = dict(batch)
        labels = inputs.pop(label_key_in(batch), None)  # under a key such as "labels"
        return inputs, labels
    if not isinstance(batch, list | tuple):
        return batch, None
    return read_leading(1, batch)  # the first item is the inputs, and the next one the labels


def has_loader(module: Any, split: str) -> bool:
    """Return whether a DataModule defines this split's loader, and does not only inherit Lightning's stub."""
    from lightning.pytorch import LightningDataModule

    name = LOADERS[split]
    # The method is set on the object itself, or else its class has one that is not Lightning's.
    return name in vars(module) or getattr(type(module), name, None) not in (None, getattr(LightningDataModule, name))


def set_up(module: Any) -> None:
    """Prepare a DataModule for every split.

    Both calls of `setup` get the same seed, so that a module which splits its data at random does so alike each time.
    """
    if hasattr(module, "prepare_data"):
        seed_everything("setup")
        module.prepare_data()
        module.setup("fit")
        seed_everything("setup")
        module.setup("test")


def is_indexed(loader: Any) -> bool:
    """Return whether this is a DataLoader whose samples are read by their index."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def visits_each_once(loader: Any) -> bool:
    """Return whether this is a DataLoader that draws each sample of its data set once, in batches of one size."""
    if not is_indexed(loader) or not loader.batch_size:
        return False
    sampler = loader.sampler
    is_plain = type(sampler) in (SequentialSampler, RandomSampler) and not getattr(sampler, "replacement", False)
    return is_plain and len(sampler) == len(sampler.data_source)


def _sample_hashes(inputs: Any, count: int) -> list[int]:
    """Return a hash of each of the `count` samples in a batch's inputs.

    A tensor whose first axis is not the batch belongs to all the samples, and goes into every hash.
    """
    arrays = [tensor.numpy() for tensor in tensor_list(inputs)]
    by_sample = [array for array in arrays if array.shape[:1] == (count,)]
    shared = [array.tobytes() for array in arrays if array.shape[:1] != (count,)]
    shared_hash = sample_hash(b"".join(shared)) if shared else 0
    return [
        sample_hash(b"".join(array[index].tobytes() for array in by_sample)) ^ shared_hash for index in range(count)
    ]


class LoaderData(Data):
    """The batches of a DataModule's loaders. `reading` takes each batch apart into inputs and labels.

    To make the batches repeatable, every random generator is seeded before each one. A run resumes by loading and
    dropping the batches that it has already seen. The `fingerprint` is a digest of the data, which tells a resumed run
    whether the data has changed.

    `labels` is the form of the targets, such as "class", "mask", "values" or "none".
    """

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
        self.label_form_read = labels  # batches are read in this form, even if a task later changes `self.labels`
        self.notes = []
        set_up(module)
        self.batch_counts = {split: len(self._loader(split)) for split in LOADERS}
        self.preprocessing = {"defined_by": type(module).__name__}
        # The stored batches of each held-out split that would differ if it were read again.
        self.stored_batches: dict[str, Spool[Batch]] = {}
        label_counts = self._survey(progress)
        labels_seen = set(chain(*label_counts.values()))  # the labels that occur in any split
        highest_label = max(labels_seen, default=0)
        if labels == "none":
            self.unlabelled = self.sizes  # the size of each split that has no labels, which here is all of them
            self.output_count = 0
        are_indices = labels in ("class", "mask")
        num_classes = getattr(module, "num_classes", None)
        if not num_classes:
            # If the labels do not show the classes, as with values to predict, each output counts as a class.
            labels_show_classes = are_indices or highest_label != 0
            num_classes = highest_label + 1 if labels_show_classes else self.output_count
        names = getattr(module, "classes", None)
        if names is None or not len(names):  # they may be an array, which has no truth value
            names = range(num_classes)
        self.classes = list(map(str, names))
        if are_indices and highest_label >= len(self.classes):
            hint = "" if 0 in labels_seen else " They count from 1, so subtract 1."
            raise ParingError(
                f"a label is {highest_label}, but labels of {len(self.classes)} classes count from 0.{hint}"
            )
        if are_indices and 0 not in labels_seen:
            self.notes.append("No sample has the label 0. If labels count from 1, subtract 1: outputs count from 0.")
        self.class_counts = {
            split: [label_counts[split][label] if are_indices else 0 for label in range(len(self.classes))]
            for split in LOADERS
        }

    def _take_shapes_from(self, inputs: Any, target: Any) -> None:
        """Set the shape of a sample and the number of outputs from one batch.

        Unless the inputs are one float tensor, also keep a copy of them for `example`, with every float set to 0 and
        every other value to 1.
        """
        self.shape = tuple(first_tensor(inputs).shape[1:])
        self.output_count = target.shape[1] if isinstance(target, Tensor) and target.dim() > 1 else 1
        self.blank_inputs = None
        if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
            self.blank_inputs = map_tensors(lambda _, x: torch.full_like(x, 0 if x.is_floating_point() else 1), inputs)

    def _count_labels(self, target: Any, counts: Counter[int]) -> list[int]:
        """Add a batch's samples to the `counts` of their classes. A mask counts once for each class that it holds.

        Return the numbers that represent the target in the fingerprint: its classes, or else a hash of each tensor.
        """
        if self.label_form_read == "class":
            classes: list[int] = target.tolist()
            counts.update(classes)
            return classes
        if isinstance(target, Tensor) and not target.is_floating_point():
            for mask in target:
                counts.update(mask[mask >= 0].unique().tolist())  # a negative label marks what is ignored
        return [sample_hash(tensor.numpy().tobytes()) for tensor in tensor_list(target)]

    def _survey(self, progress: Progress) -> dict[str, Counter[int]]:
        """Read every split once, and return the number of samples with each label in each split.

        This also sets the fingerprint, the shapes and the sizes, notes samples that the splits share, and stores a
        held-out split that is not the same each time.
        """
        digest = hashlib.sha256()
        hashes = defaultdict(list)
        label_counts = {split: Counter[int]() for split in LOADERS}
        shapes, batch_sizes = [], []
        for split, count in self.batch_counts.items():
            if not count:
                raise ParingError(f"{self._name_of(split)} is empty")
            for done, (inputs, target) in enumerate(self.evaluation(split), 1):
                if split == "test" and done == 1:
                    self._take_shapes_from(inputs, target)
                hashes[split].extend(_sample_hashes(inputs, len(target)))
                shapes.append([tensor.shape for tensor in tensor_list(inputs)])
                batch_sizes.append(len(target))
                target_summary = self._count_labels(target, label_counts[split])
                # The last hashes of the split are this batch's.
                digest.update(repr((split, hashes[split][-len(target) :], target_summary)).encode())
                progress(f"Reading {split}", done, count)
            if split != "train" and not self._reads_alike_twice(split, hashes[split]):
                self.stored_batches[split] = Spool(self.evaluation(split))
        for batch in self._training_set_if_sampled():
            tensor_hashes = [sample_hash(tensor.float().numpy().tobytes()) for tensor in tensor_list(batch)]
            digest.update(repr(tensor_hashes).encode())
        self.fingerprint = _WHOLE_PASS + digest.hexdigest()[:20]
        self._find_dynamic_axes(shapes, batch_sizes)
        self.notes += repeat_notes(hashes)
        self.sizes = {split: len(of_split) for split, of_split in hashes.items()}
        return label_counts

    def _find_dynamic_axes(self, shapes: list[list[torch.Size]], batch_sizes: list[int]) -> None:
        """Set `dynamic_axes` and `largest`, from the axes whose size differs among the batches.

        `shapes` has the shapes of each batch's inputs, and `batch_sizes` the number of samples in each batch. Axes
        share a name if they are equal in size in every batch.
        """
        # For example, (2, 4) stands for a batch with two inputs, which have two and four axes.
        if len({tuple(map(len, batch)) for batch in shapes}) > 1:
            raise ParingError("the batches differ in the number of their inputs, or of those inputs' axes")
        # For each input and each of its axes, the size in every batch.
        sizes_by_input = [list(zip(*of_input, strict=True)) for of_input in zip(*shapes, strict=True)]
        # This dict is used as an ordered set.
        varying = dict.fromkeys(sizes for sizes in chain(*sizes_by_input) if len(set(sizes)) > 1)
        varying.pop(tuple(batch_sizes), None)  # an axis of these sizes is the batch axis
        names = {sizes: "length" if len(varying) == 1 else f"size{index}" for index, sizes in enumerate(varying)}
        self.dynamic_axes = [
            {axis: names[sizes] for axis, sizes in enumerate(axes) if sizes in names} for axes in sizes_by_input
        ]
        self.largest = {name: max(sizes) for sizes, name in names.items()}

    def _reads_alike_twice(self, split: str, hashes: list[int]) -> bool:
        """Return whether a second pass starts with the same samples. It does not if they are augmented unseeded."""
        batches = first_samples(self.evaluation(split), _READ_TWICE)
        again = [value for inputs, target in batches for value in _sample_hashes(inputs, len(target))]
        return again == hashes[: len(again)]

    def _name_of(self, split: str) -> str:
        """Return what a message calls the source of this split."""
        names = getattr(self.module, "split_names", {})
        return f"`{names[split]}`" if split in names else f"the DataModule's {LOADERS[split]}"

    def _training_set_if_sampled(self) -> Iterable[Any]:
        """Return batches of the whole training set for the fingerprint, or none if one epoch covers that set anyway.

        An epoch may miss samples if it draws them with a sampler, or drops its last batch.
        """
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
        # An older version of Paring stored this fingerprint, so it is computed as that version did.
        first_batches = [next(self.evaluation(split)) for split in LOADERS]
        return fingerprint == migrations.first_loader_fingerprint(settings, self.batch_counts, first_batches)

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

    def _batches(self, split: str, *position: object, subset: Any = None) -> Iterator[Batch]:
        """Yield a split's inputs and targets, with every random generator seeded from the values in `position`.

        In training, the position is the seed and the epoch. The survey and the evaluation always use 0 and 0. If
        `subset` is given, it is a loader of some of the split's samples, and is read in place of the whole split.
        """
        seed_everything(split, *position)
        loader = self._loader(split) if subset is None else subset
        # A loader or its sampler may have a generator of its own, which the global seed does not reach.
        for owner in (loader, getattr(loader, "sampler", None)):
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(derive_seed(split, *position))
        if getattr(loader, "persistent_workers", False):
            loader._iterator = None  # restart the workers, which would keep their random state of the last pass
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
        return in_float32(inputs), as_target(labels, inputs, self.label_form_read, self._name_of(split))

    @property
    def example(self) -> Any:
        return super().example if self.blank_inputs is None else self.blank_inputs

    def batch_count(self, split: str, world: int = 1) -> int:
        count = self.batch_counts[split]
        return count // world if split == "train" else math.ceil(count / world)

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        steps = self.batch_count("train", shard.world)
        batches = self._batches("train", seed, epoch)
        # The ranks take the batches in turns: with four of them, rank 1 gets the batches 1, 5, 9 and so on.
        return islice(batches, start * shard.world + shard.rank, steps * shard.world, shard.world)

    def evaluation(self, split: str) -> Iterator[Batch]:
        return iter(self.stored_batches[split]) if split in self.stored_batches else self._batches(split, 0, 0)

    def _drawn(self, split: str, samples: int, *position: object) -> Iterator[Batch]:
        """Yield about `samples` samples drawn from all over a split, since it may be sorted by class.

        The values in `position` seed the draw.
        """
        loader = self._loader(split)
        generator = generator_for("drawn", split, *position)
        all_batches = self.evaluation(split) if split != "train" else self._batches(split, *position)
        if isinstance(getattr(loader, "sampler", None), RandomSampler | WeightedRandomSampler | SubsetRandomSampler):
            return first_samples(all_batches, samples)  # the loader shuffles them itself
        if visits_each_once(loader) and split not in self.stored_batches:  # only the chosen samples need be loaded
            chosen = torch.randperm(len(loader.dataset), generator=generator)[:samples].tolist()
            return self._batches(split, *position, subset=part_of(loader, chosen))
        return evenly_drawn(all_batches, self.sizes[split], samples, generator)

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        if views > 1:
            raise ParingError("calibration.views needs a built-in data set or a folder")
        return self._drawn("train", samples, seed, -1)  # -1 is an epoch number that the training never uses

    def validation_sample(self, samples: int) -> Iterator[Batch]:
        # A validation loader that Paring set aside is in random order, so its first samples are a fair sample.
        is_shuffled = "val" in self.derived_splits and isinstance(self._loader("val"), DataLoader)
        if samples >= self.sizes["val"] or is_shuffled:
            return super().validation_sample(samples)
        return self._drawn("val", samples, 0, 0)  # with seed 0 and epoch 0, as in the evaluation
