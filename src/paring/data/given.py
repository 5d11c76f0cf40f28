"""Turning the data that is passed to `paring.compress` into three loaders.

There is one for each split: train, val and test. A split that the user does not pass is set aside from the training
data. A `Spool` is a list that moves to disk when it grows large.
"""

from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, StackDataset, TensorDataset

from paring.config.schema import DataConfig
from paring.data.drawing import chosen_rows, joined, part_of
from paring.data.loaders import LOADERS, has_loader, is_indexed, set_up, visits_each_once
from paring.data.splits import MOST_HELD_OUT, SplitIndices
from paring.errors import ParingError
from paring.graph.spool import Spool
from paring.graph.trees import first_tensor, tensor_list
from paring.system.seeding import generator_for, seed_everything

_KEYWORDS = {"train": "data", "val": "val", "test": "test"}  # the argument of `paring.compress` for each split
# A list with fewer batches than this is divided by sample even if whole batches are asked for. The samples that each
# split takes from its batches are then not joined into batches of the full size.
_FEW_BATCHES = 10
_MOST_BATCHES = 100_000  # at most this many batches are read from a stream, since it may have no end
LoaderOfSplit = dict[str, Any]
"""Each split's DataLoader, or its sequence of batches."""
Shares = Mapping[str, float]
"""The share of the training data that each missing split gets."""


@dataclass
class Loaders:
    """Stands in for a DataModule: it has a method such as `train_dataloader` for each of its `loaders`.

    `derived_splits` names the splits that were set aside from the training data.
    """

    loaders: LoaderOfSplit
    derived_splits: set[str]
    classes: Sequence[str] | None = None
    num_classes: int | None = None
    split_names = _KEYWORDS  # what messages call each split

    def __post_init__(self) -> None:
        for split, method_name in LOADERS.items():
            setattr(self, method_name, lambda split=split: self.loaders[split])  # the default binds this turn's split


def _members_of(data: Any, *sequence_types: type) -> Any:
    """Return a dict's values, or the items of a sequence that has one of these types, or else `[data]`."""
    if isinstance(data, Mapping):
        return data.values()
    return data if isinstance(data, sequence_types) else [data]


def _as_dataset(data: Any, name: str) -> Any:
    """Turn a tensor or an array, or a tuple or a dict of them, into a data set of their rows. Return all else as is."""
    columns = _members_of(data, tuple)
    if not columns or not all(isinstance(column, Tensor | np.ndarray) for column in columns):
        return data
    tensors: list[Any] = [torch.as_tensor(column).detach() for column in columns]
    # Refuse tensors of different lengths, and scalars, which have no rows.
    if len({tensor.shape[:1] for tensor in tensors}) > 1 or not tensors[0].dim():
        raise ParingError(f"the tensors of `{name}` must have one row for each sample; pass batches as a list")
    if isinstance(data, Mapping):
        return StackDataset(**dict(zip(data, tensors, strict=True)))
    return TensorDataset(*tensors)


def as_loader(data: Any, name: str, batch_size: int, *, shuffled: bool = True) -> Any:
    """Return the data as a DataLoader or a sequence of batches. `name` is the argument that it was passed as.

    A tuple or a dict of tensors is a data set, with one sample in each row of its tensors. Only the argument `data` is
    shuffled, and only if `shuffled` is true.
    """
    data = _as_dataset(data, name)
    # A Hugging Face data set is not one of torch's, and is recognised by its `column_names`.
    if isinstance(data, Dataset) or (hasattr(data, "__getitem__") and hasattr(data, "column_names")):
        shuffle = shuffled and name == "data" and not isinstance(data, IterableDataset)
        data = DataLoader(data, batch_size, shuffle)
    # Every sample of `val` and `test` is to be scored, so a loader that would drop its last batch is replaced.
    if name != "data" and visits_each_once(data) and data.drop_last:
        return part_of(data, range(len(data.dataset)))
    if isinstance(data, str | Mapping) or not isinstance(data, Iterable):
        raise ParingError(
            f"`{name}` must be a DataLoader, a Dataset, a DataModule, a tensor or a list of batches, but is a "
            f"{type(data).__name__}. The command line reads folders and files."
        )
    if is_indexed(data) or isinstance(data, list | tuple):  # these can be read again and again
        return data
    return _read_once(data, name)


def _read_once(batches: Iterable[Any], name: str) -> Sequence[Any]:
    """Store the batches of a stream, which may not give the same ones twice."""
    seed_everything("given", name)  # a seed from these words, so that a stream that shuffles does so alike in each run
    stored: Spool[Any] = Spool(())
    for batch in batches:
        stored.append(dict(batch) if isinstance(batch, Mapping) else batch)
        if len(stored) > _MOST_BATCHES:
            raise ParingError(f"`{name}` has over {_MOST_BATCHES:,} batches; take some with itertools.islice")
    return stored


def _divided_indices(count: int, shares: Shares, seed: int, noun: str) -> SplitIndices:
    """Divide the indices below `count` at random among `train` and the splits of `shares`.

    The indices of `test` are sorted. Those of `val` stay shuffled, so that its first samples are a fair sample. `noun`
    is what an error calls the things that are counted.
    """
    order = torch.randperm(count, generator=generator_for(seed, "given")).tolist()
    splits = {}
    for split, share in shares.items():
        size = min(max(round(share * count), 1), MOST_HELD_OUT)  # at least one
        splits[split] = order[:size] if split == "val" else sorted(order[:size])
        order = order[size:]
    if not order:
        raise ParingError(f"`data` has {count} {noun}, too few to set any aside; give more, or pass val= and test=")
    return {"train": order, **splits}


def _divided_rows(batches: Sequence[Any], shares: Shares, seed: int) -> LoaderOfSplit:
    """Set samples aside from every batch, since the batches may be sorted by class."""
    sizes = [len(first_tensor(batch)) for batch in batches]
    splits = {}
    for split, indices in _divided_indices(sum(sizes), shares, seed, "samples").items():
        is_chosen = torch.zeros(sum(sizes), dtype=torch.bool)
        is_chosen[indices] = True
        pieces = chosen_rows(batches, is_chosen)
        splits[split] = Spool(joined(pieces, sizes[0]) if len(batches) >= _FEW_BATCHES else pieces)
    return splits


def _can_take_apart(batch: Any) -> bool:
    """Return whether a batch's tensors all have one row for each sample, and none of its members is a list."""
    members = _members_of(batch, list, tuple)
    sizes = {tensor.shape[:1] for tensor in tensor_list(batch)}  # a scalar, which has no rows, adds ()
    return len(sizes) == 1 and sizes != {()} and not any(isinstance(member, list) for member in members)


def _set_aside(loader: Any, shares: Shares, seed: int, whole_batches: bool) -> LoaderOfSplit:
    """Divide the training data into `train` and the splits of `shares`: by sample if possible, or else by batch.

    `loader` is a DataLoader or a sequence of batches. `whole_batches` is as in `loaders_for`.
    """
    if visits_each_once(loader):
        indices_by_split = _divided_indices(len(loader.dataset), shares, seed, "samples")
        return {
            split: part_of(loader, indices, training=split == "train") for split, indices in indices_by_split.items()
        }
    if isinstance(loader, DataLoader) and loader.batch_size and isinstance(loader.sampler, Sized):
        # Use only the samples that the loader's sampler draws. Each is used once, so that none is in two splits.
        seed_everything("sampler")
        drawn = sorted(set(map(int, loader.sampler)))
        return _set_aside(part_of(loader, drawn), shares, seed, whole_batches)
    batches = _read_once(loader, "data") if isinstance(loader, DataLoader) else loader
    keeps_batches_whole = whole_batches and len(batches) >= _FEW_BATCHES
    if not keeps_batches_whole and all(map(_can_take_apart, batches)):
        return _divided_rows(batches, shares, seed)
    indices_by_split = _divided_indices(len(batches), shares, seed, "batches")
    if isinstance(batches, Spool):
        return {split: batches.picked(indices) for split, indices in indices_by_split.items()}
    return {split: [batches[index] for index in indices] for split, indices in indices_by_split.items()}


def loaders_for(data: Any, val: Any, test: Any, settings: DataConfig, *, whole_batches: bool = False) -> Loaders:
    """Return the three splits. Those that are not given are set aside from `data`, by `settings`.

    With `whole_batches`, a long list of batches is divided without taking any of them apart.
    """
    sources = {"train": data, "val": val, "test": test}
    for split, source in sources.items():
        # A DataModule is replaced by its loaders.
        if any(hasattr(source, name) for name in LOADERS.values()):
            set_up(source)  # calls its `prepare_data` and `setup`
            wanted = [split]
            if split == "train":  # a DataModule that is passed as `data` also fills in the other splits
                wanted += [name for name in sources if sources[name] is None]
            sources |= {name: getattr(source, LOADERS[name])() for name in wanted if has_loader(source, name)}
    loaders = {
        split: as_loader(source, _KEYWORDS[split], settings.batch_size)
        for split, source in sources.items()
        if source is not None
    }
    for split in ("train", *loaders):  # "train" is checked even if it is missing
        if not len(loaders.get(split, ())):
            raise ParingError(f"`{_KEYWORDS[split]}` is empty")
    classes = getattr(data, "classes", None)
    if classes is None and hasattr(loaders["train"], "dataset"):
        classes = getattr(loaders["train"].dataset, "classes", None)
    shares = {split: settings[f"{split}_share"] for split in ("test", "val") if split not in loaders}
    if shares:
        loaders |= _set_aside(loaders["train"], shares, settings.split_seed, whole_batches)
    return Loaders(loaders, set(shares), classes, getattr(data, "num_classes", None))
