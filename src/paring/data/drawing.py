"""Taking a subset of the samples in a user's batches, spread over all the batches."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from paring.graph.inputs import Batch
from paring.graph.trees import first_tensor, has_rows, map_tensors, tensor_list, tensors_in


def part_of(loader: DataLoader[Any], indices: Sequence[int], *, training: bool = False) -> DataLoader[Any]:
    """Return a loader like this one, of the samples at these indices of its data set.

    For `training` it shuffles. It then also drops a last, short batch if `loader` does, unless that is its only batch.
    """
    return DataLoader(
        Subset(loader.dataset, indices),
        loader.batch_size,
        shuffle=training,
        drop_last=training and loader.drop_last and len(indices) >= (loader.batch_size or 1),
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
    )


def _sample_shapes(batch: Batch) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in tensor_list(batch)]


def _concatenated(batches: list[Any]) -> Any:
    """Join batches that are nested alike, by concatenating the tensors that have the same path in each."""
    tensors_by_batch = list(map(tensors_in, batches))
    return map_tensors(lambda path, _: torch.cat([tensors[path] for tensors in tensors_by_batch]), batches[0])


def joined(batches: Iterable[Any], most: int) -> Iterator[Any]:
    """Join neighbouring batches whose samples have the same shapes, up to `most` samples."""
    parts: list[Any] = []
    joined_size = 0
    for batch in batches:
        size = len(first_tensor(batch))
        if parts and (_sample_shapes(parts[0]) != _sample_shapes(batch) or joined_size + size > most):
            yield _concatenated(parts)
            parts = []
            joined_size = 0
        parts.append(batch)
        joined_size += size
    if parts:
        yield _concatenated(parts)


def _whole_batches(batches: Iterable[Batch], share: float) -> Iterator[Batch]:
    """Yield evenly spaced batches that together hold this share of the samples."""
    owed = 0.0  # the samples that are due so far, less those that were yielded
    for inputs, target in batches:
        owed += len(target) * share
        if owed > 0:
            owed -= len(target)
            yield inputs, target


def chosen_rows(batches: Iterable[Any], is_chosen: Tensor) -> Iterator[Any]:
    """Yield the chosen samples of each batch. A batch that cannot be taken apart is yielded whole, if it has any.

    `is_chosen` has a flag for every sample of all the batches.
    """
    start = 0
    for batch in batches:
        size = len(first_tensor(batch))
        rows = is_chosen[start : start + size].nonzero()[:, 0]
        start += size
        if len(rows):
            yield map_tensors(lambda _, x: x[rows], batch) if has_rows(batch, size) else batch  # noqa: B023


def evenly_drawn(batches: Iterator[Batch], count: int, samples: int, generator: torch.Generator) -> Iterator[Batch]:
    """Yield about `samples` of the `count` samples in `batches`. Every sample has the same chance to be drawn.

    The drawn samples are joined into batches no larger than the first. If batches cannot be taken apart, evenly spaced
    ones are yielded whole.
    """
    first = next(batches)
    _, target = first
    batches = chain([first], batches)
    if samples >= count:
        yield from batches
    elif isinstance(target, Tensor) and has_rows(first, len(target)):
        is_chosen = torch.randperm(count, generator=generator) < samples  # true in that many random places
        yield from joined(chosen_rows(batches, is_chosen), len(target))
    else:
        yield from _whole_batches(batches, samples / count)
