"""Taking some of the samples of a user's batches, from all over them."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from paring.data.batches import Batch
from paring.trees import map_tensors, tensors_in


def part_of(loader: DataLoader[Any], indices: list[int], *, training: bool) -> DataLoader[Any]:
    """Return a loader like this one, of the samples at these indices of its data set."""
    options = {key: getattr(loader, key) for key in ("collate_fn", "num_workers", "worker_init_fn")}
    drops = training and loader.drop_last and len(indices) >= (loader.batch_size or 1)
    return DataLoader(Subset(loader.dataset, indices), loader.batch_size, training, drop_last=drops, **options)


def rows_of(batch: Any, rows: Tensor) -> Any:
    return map_tensors(lambda _, tensor: tensor[rows], batch)


def _is_divisible(batch: Batch) -> bool:
    """Return whether every tensor has a row for each sample."""
    inputs, target = batch
    if not isinstance(target, Tensor):
        return False
    shapes = [tensor.shape for tensor in tensors_in(inputs).values()]
    return all(shape[:1] == (len(target),) for shape in shapes)


def _form_of(batch: Batch) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in tensors_in(batch).values()]


def _joined(parts: list[Batch]) -> Batch:
    tensors = [tensors_in(part) for part in parts]
    joined: Batch = map_tensors(lambda key, _: torch.cat([own[key] for own in tensors]), parts[0])
    return joined


def evenly_drawn(batches: Iterable[Batch], count: int, samples: int, generator: torch.Generator) -> Iterator[Batch]:
    """Yield about `samples` of the `count` samples, in batches of the given size. Each has the same chance.

    Batches that cannot be divided are taken whole, at even steps.
    """
    if samples >= count:
        yield from batches
        return
    is_chosen = torch.randperm(count, generator=generator) < samples
    start, owed, parts = 0, 0.0, list[Batch]()
    for batch in batches:
        size = len(batch[1])
        rows, start = is_chosen[start : start + size].nonzero()[:, 0], start + size
        if not _is_divisible(batch):
            owed += size * samples / count
            if owed > 0:
                owed -= size
                yield batch
        elif len(rows):
            if parts and (_form_of(parts[0]) != _form_of(batch) or sum(len(y) for _, y in parts) + len(rows) > size):
                yield _joined(parts)
                parts = []
            parts.append(rows_of(batch, rows))
    if parts:
        yield _joined(parts)
