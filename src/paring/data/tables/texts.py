"""Batches of texts. Texts of similar length go in one batch, since padding costs as much time as words do."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paring.data.batches import WHOLE, IndexedData, Shard, fingerprint_of
from paring.data.repeats import sample_hash
from paring.data.splits import complete_splits
from paring.data.tables.text_rows import Rows
from paring.data.tables.tokens import Encoder, Text
from paring.errors import ParingError
from paring.graph.inputs import Batch
from paring.system.seeding import generator_for

_SORTED_TOGETHER = 16  # the texts of this many batches at a time are sorted by length
_CHECKED_FOR_CUTS = 5000  # the share of texts that are cut short is estimated from this many test texts
_CHECKED_FOR_MEDIAN = 1000  # the `typical` input is the text of median length among this many test texts


class TextData(IndexedData):
    """Gives batches of the texts in `rows`, which `encoder` turns into tokens.

    `targets` has a class index or a value for each text, or is None if they have no labels.
    `shares` are keywords for `complete_splits`, which sets aside a validation and a test split if they are missing.
    """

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
        self.texts = rows.texts
        self.notes = rows.notes
        self.classes = list(classes)
        self.encoder = encoder
        self.batch_size = batch_size
        self.shape = ()  # texts have no fixed shape
        self.preprocessing = encoder.describe()
        self.dynamic_axes = [{1: "length"}] * len(encoder.names)  # axis 1 of every input varies in size
        self.largest = {"length": encoder.max_length}
        zeros = torch.zeros(len(rows.texts), dtype=torch.long)
        self.targets = zeros if targets is None else targets
        self.labels = "values" if self.targets.is_floating_point() else "class"
        # The splits are drawn so that each class has its share in them. Texts with values all count as one class.
        strata = zeros if self.labels == "values" else self.targets
        splits = {name: torch.tensor(indices) for name, indices in rows.splits.items()}
        self.derived_splits = complete_splits(splits, strata, noun="rows", **shares)
        hashes = torch.tensor([sample_hash(ascii(text).encode()) for text in rows.texts])
        class_of_text = torch.full_like(zeros, -1) if targets is None else strata  # -1 stands for no label
        # This stores `self.splits`, counts their samples and classes, and warns of texts that are in two of them.
        self._set_splits(splits, class_of_text, hashes.numpy())
        # The number of letters in each text is a cheap stand-in for its number of tokens.
        self.letters = torch.tensor([sum(map(len, text)) for text in rows.texts])
        description = self.classes, self.preprocessing["tokenizer"], encoder.max_length
        self.fingerprint = fingerprint_of(description, [hashes, self.targets, *self.splits.values()])
        sample = self.splits["test"][:_CHECKED_FOR_CUTS]
        if cut_count := int((self._lengths(sample) > encoder.max_length).sum()):
            self.notes.append(
                f"{cut_count / len(sample):.1%} of the test texts are cut short at {encoder.max_length} tokens; "
                "see data.max_length."
            )

    def _texts_at(self, indices: Tensor) -> list[Text]:
        return [self.texts[index] for index in indices.tolist()]

    def _lengths(self, indices: Tensor) -> Tensor:
        """Return the number of tokens in each of these texts. One that is too long counts as `max_length + 1`."""
        return torch.tensor(self.encoder.lengths(self._texts_at(indices)))

    def _batch(self, indices: Tensor) -> Batch:
        return self.encoder(self._texts_at(indices)), self.targets[indices]

    def _batches_by_length(self, indices: Tensor, size: int) -> list[Tensor]:
        """Divide the indices into batches of `size`, so that the texts in a batch have similar numbers of letters.

        Only `_SORTED_TOGETHER` batches' worth are sorted at a time, so that shuffled indices stay mostly shuffled.
        """
        groups = indices.split(size * _SORTED_TOGETHER)
        return [batch for group in groups for batch in group[self.letters[group].argsort(stable=True)].split(size)]

    @cached_property
    def example(self) -> Any:
        """Two made-up texts, of which the first is padded, so that every check of an export has padding."""
        return self.encoder([(words,) * len(self.encoder.columns) for words in ("a", "a a a")])

    @property
    def typical(self) -> Any:
        """The inputs for one test text of median length, on which latency and MACs are measured."""
        sample = self.splits["test"][:_CHECKED_FOR_MEDIAN]
        median = self._lengths(sample).argsort(stable=True)[len(sample) // 2]
        inputs, _ = self._batch(sample[median].unsqueeze(0))
        return inputs

    @property
    def tracing_input(self) -> Any:
        return self.example

    def save_beside(self, folder: Path) -> None:
        self.encoder.save(folder)

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        # A step has a batch for each of the `shard.world` processes. Since the steps are sorted by length, they are
        # shuffled once more. A resumed epoch skips the first `start` of them.
        size = self.batch_size * shard.world
        count = self.batch_count("train", shard.world)
        # The slice drops the texts that would make a short last step.
        steps = self._batches_by_length(self._shuffled(seed, "order", epoch)[: size * count], size)
        for index in torch.randperm(count, generator=generator_for(seed, "steps", epoch))[start:].tolist():
            yield self._batch(steps[index][shard.rank :: shard.world])

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        """Yield batches in which every text is cut to the length of the batch's shortest.

        So there is no padding, which would get into the calibrated ranges and Hessians. The batches hold `samples`
        training texts in all. `views`, the number of augmentations of each, must be 1.
        """
        if views > 1:
            raise ParingError("calibration.views is for images, which are augmented")
        chosen = self._shuffled(seed, "calibration")[:samples]
        lengths, order = self._lengths(chosen).sort(stable=True)
        batches = chosen[order].split(self.batch_size)
        # Start with the batches of median length, so that the first ones are typical, and go outwards from there.
        for index in sorted(range(len(batches)), key=lambda index: abs(index - len(batches) // 2)):
            # The lengths are sorted, so a batch's first text is its shortest. The encoder has a minimum too.
            length = max(int(lengths[index * self.batch_size]), self.encoder.shortest)
            yield self.encoder(self._texts_at(batches[index]), length), self.targets[batches[index]]

    def evaluation(self, split: str) -> Iterator[Batch]:
        return map(self._batch, self._batches_by_length(self.splits[split], self.batch_size))
