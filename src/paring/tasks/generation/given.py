"""Collecting the sources and references that a caller passes to `paring.compress`.

A source is what a text is generated from, such as a clip of speech or a sentence. Its reference is the right text.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from paring.data.splits import SplitIndices
from paring.errors import ParingError
from paring.sources.objects import Objects
from paring.tasks.generation.data import indices_needing_references

Sample = tuple[Any, str | None]
"""A source, and its reference if it has one."""


def references_in(batch: Mapping[str, Any], tokenizer: Any, count: int) -> list[str | None]:
    """Return the texts that a batch's `labels` spell, or `count` Nones if it has none. A label of -100 is padding."""
    if "labels" not in batch:
        return [None] * count
    labels = torch.atleast_2d(torch.as_tensor(batch["labels"]))
    return [tokenizer.decode(row[row >= 0], skip_special_tokens=True).strip() for row in labels]


def given_samples(
    objects: Objects, samples_in: Callable[[Any], Iterator[Sample]]
) -> tuple[list[Any], list[str] | None, SplitIndices]:
    """Return all the sources, their references or None, and the indices of each split.

    `samples_in` takes one item of the caller's data, which may be a sample or a batch, and yields its samples.
    """
    if objects.inputs or objects.labels or objects.scorer:
        raise ParingError("a model that generates text takes no `inputs`, `labels` or task of your own")
    sources: list[Any] = []
    references: list[Any] = []
    splits: SplitIndices = {}
    for split, items in objects.splits.items():
        if isinstance(items, str | os.PathLike | Mapping):
            raise ParingError(f"the {split} data must be a list of samples or a loader, not a {type(items).__name__}")
        for item in items:
            for source, reference in samples_in(item):
                splits.setdefault(split, []).append(len(sources))
                sources.append(source)
                references.append(reference)
        if split not in splits:
            raise ParingError(f"the {split} data is empty")
    if all(reference is None for reference in references):
        return sources, None, splits
    if any(references[index] is None for index in indices_needing_references(splits)):
        raise ParingError("some samples have a reference and others have none; give one for all, or for none")
    return sources, [reference or "" for reference in references], splits
