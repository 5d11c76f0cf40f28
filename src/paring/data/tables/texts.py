"""Batches of texts. Those of like length go together, since padding costs as much time as words do."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paring.data.batches import WHOLE, Batch, Data, Shard
from paring.data.repeats import mark_of, repeat_notes
from paring.data.splits import complete_splits
from paring.data.tables.text_rows import Rows
from paring.data.tables.tokens import Encoder
from paring.errors import ParingError
from paring.system.seeding import generator_for

_SORTED_TOGETHER = 16  # batches


class TextData(Data):
    batch_size: int

    def __init__(
        self,
        rows: Rows,
        targets: Tensor | None,
        classes: Sequence[str],
        encoder: Encoder,
        *,
        batch_size: int,
        **shares: Any,
    ) -> None:
        labelled, targets = (
            targets is not None,
            torch.zeros(len(rows.texts), dtype=torch.long) if targets is None else targets,
        )
        self.texts, self.targets, self.encoder, self.batch_size = rows.texts, targets, encoder, batch_size
        self.classes, self.notes, self.shape, self.preprocessing = list(classes), rows.notes, (), encoder.describe()
        self.dynamic_axes, self.largest = [{1: "length"}] * len(encoder.names), {"length": encoder.max_length}
        self.splits = {name: torch.tensor(indices) for name, indices in rows.splits.items()}
        self.labels = "values" if targets.is_floating_point() else "class"
        strata = torch.zeros(len(targets), dtype=torch.long) if targets.is_floating_point() else targets
        self.cut = complete_splits(self.splits, strata, noun="rows", **shares)
        self.splits = {name: self.splits[name] for name in ("train", "val", "test")}
        self.class_counts = {n: strata[i].bincount(minlength=len(classes)).tolist() for n, i in self.splits.items()}
        if not labelled:
            self.unlabelled = {name: len(indices) for name, indices in self.splits.items()}
            self.class_counts = {name: [0] * len(classes) for name in self.splits}
        self.letters = torch.tensor([sum(map(len, text)) for text in rows.texts])
        marks = torch.tensor([mark_of(ascii(text).encode()) for text in rows.texts])
        self.notes += repeat_notes({name: marks[indices].numpy() for name, indices in self.splits.items()})
        digest = hashlib.sha256(ascii((self.classes, self.preprocessing["tokenizer"], encoder.max_length)).encode())
        for tensor in (marks, targets, *self.splits.values()):
            digest.update(tensor.numpy().tobytes() + b"|")
        self.fingerprint = digest.hexdigest()[:20]
        if cut := int((self._lengths(sample := self.splits["test"][:5000]) > encoder.max_length).sum()):
            share = f"{cut / len(sample):.1%} of the test texts"
            self.notes.append(f"{share} are cut short at {encoder.max_length} tokens; see data.max_length.")

    def _lengths(self, indices: Tensor) -> Tensor:
        return torch.tensor(self.encoder.lengths([self.texts[index] for index in indices.tolist()]))

    def _batch(self, indices: Tensor) -> Batch:
        return self.encoder([self.texts[index] for index in indices.tolist()]), self.targets[indices]

    def _alike(self, indices: Tensor, size: int) -> list[Tensor]:
        windows = indices.split(size * _SORTED_TOGETHER)
        return [part for window in windows for part in window[self.letters[window].argsort(stable=True)].split(size)]

    @cached_property
    def example(self) -> Any:
        """Its first text is padded, so that every check of an export has padding."""
        return self.encoder([(words,) * len(self.encoder.columns) for words in ("a", "a a a")])

    @property
    def typical(self) -> Any:
        sample = self.splits["test"][:1000]
        return self._batch(sample[self._lengths(sample).argsort(stable=True)[len(sample) // 2]][None])[0]

    @property
    def traced(self) -> Any:
        return self.example

    def save_beside(self, folder: Path) -> None:
        self.encoder.save(folder)

    def batch_count(self, split: str, world: int = 1) -> int:
        count, step = len(self.splits[split]), self.batch_size * world
        return max(count // step, 1) if split == "train" else -(-count // step)

    def _shuffled(self, *position: object) -> Tensor:
        return self.splits["train"][torch.randperm(len(self.splits["train"]), generator=generator_for(*position))]

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        size, count = self.batch_size * shard.world, self.batch_count("train", shard.world)
        steps = self._alike(self._shuffled(seed, "order", epoch)[: size * count], size)
        for index in torch.randperm(count, generator=generator_for(seed, "steps", epoch))[start:].tolist():
            yield self._batch(steps[index][shard.rank :: shard.world])

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        """A batch's texts are cut to its shortest, so that no range and no Hessian sees padding."""
        if views > 1:
            raise ParingError("calibration.views is for images, which are augmented")
        lengths, order = self._lengths(chosen := self._shuffled(seed, "calibration")[:samples]).sort(stable=True)
        parts = [*zip(chosen[order].split(self.batch_size), lengths.split(self.batch_size), strict=True)]
        for index in sorted(range(len(parts)), key=lambda index: abs(index - len(parts) // 2)):  # typical ones first
            part, sizes = parts[index]
            yield (
                self.encoder([self.texts[i] for i in part.tolist()], max(int(sizes[0]), self.encoder.shortest)),
                self.targets[part],
            )

    def evaluation(self, split: str) -> Iterator[Batch]:
        return map(self._batch, self._alike(self.splits[split], self.batch_size))
