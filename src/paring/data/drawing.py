"""Taking a subset of the samples in a user's batches, spread over all the batches.

A batch is tensors in any nesting of tuples, lists and dicts. It can be taken apart if each tensor has one row for each
sample, which `has_rows` tests. `map_tensors` calls a function with each tensor's path in the nesting, and the tensor.
"""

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
    """Yield the batches, with neighbours concatenated if their samples have the same shapes, up to `most` samples."""
    pending: list[Any] = []
    joined_size = 0
    for batch in batches:
        size = len(first_tensor(batch))
        if pending and (_sample_shapes(pending[0]) != _sample_shapes(batch) or joined_size + size > most):
            yield _concatenated(pending)
            pending = []
            joined_size = 0
        pending.append(batch)
        joined_size += size
    if pending:
        yield _concatenated(pending)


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
            # The lambda is called at once, so it is safe for it to use the loop's variable.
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
        yield from joined(chosen_rows(batches, is_chosen), most=len(target))
    else:
        yield from _whole_batches(batches, samples / count)
