"""Batches for a model that generates text from a source, such as a clip of speech or a sentence.

A batch's inputs are the source, and the decoder's tokens under the name `DECODER_INPUT`. There are two kinds of batch:

- For teacher forcing, the decoder's tokens are the dense model's text, and the target has the `next_tokens` after each.
- For scoring generated texts, the target has each sample's `name` and `truth`. The truth is the sample's reference,
  which is its right text, or else the dense model's text. Names and truths are rows of UTF-8 bytes, so that they can be
  cut into samples as any tensor can.

In a distributed run, `world` is the number of processes, and a `shard` tells which of them this one is.
"""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from paring.data.batches import WHOLE, IndexedData, Shard, fingerprint_of
from paring.data.repeats import sample_hash
from paring.data.splits import SplitIndices, complete_splits
from paring.data.tables.tokens import save_tokenizer
from paring.errors import ParingError
from paring.graph.inputs import Batch
from paring.graph.trees import NamedTensors, Targets
from paring.system.files import PlainData
from paring.system.seeding import generator_for
from paring.tasks.generation.answering import DECODER_INPUT, padded
from paring.tasks.generation.vocabulary import Vocabulary

_SORTED_TOGETHER = 16  # the samples of this many training batches at a time are sorted by length
ForcedTexts = Callable[[Sequence[Any]], list[list[int]]]
"""Takes sources, and returns the tokens of the text that teacher forcing feeds to the decoder for each."""


class Source(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def length(self) -> int:
        """The number of its tokens or frames."""

    @property
    def digest(self) -> int:
        """A hash of its content."""


def indices_needing_references(splits: SplitIndices) -> list[int]:
    """Return the indices of the samples that may be scored.

    Those of "train" are among them if "val" or "test" is missing, since it may then be set aside from "train".
    """
    has_every_split = len(splits) >= 3
    scored_splits = [split for split in splits if split != "train"] if has_every_split else list(splits)
    return [index for split in scored_splits for index in splits[split]]


def as_bytes(texts: Sequence[str]) -> Tensor:
    """Return a row of UTF-8 bytes for each text, padded with -1."""
    return padded([list(text.encode(errors="replace")) for text in texts])


def as_texts(rows: Tensor) -> list[str]:
    """Undo `as_bytes`."""
    return [bytes(row[row >= 0].tolist()).decode() for row in rows.cpu()]


class SourcesAndTexts(IndexedData):
    """Gives batches of `sources`, which a subclass turns into the model's inputs. They may have `references`.

    `splits` has the indices of each split's sources, and `shares` are the keywords with which `complete_splits` sets
    the missing splits aside. `rules` are those of the model's decoding, which `rules.py` describes.
    """

    dense_texts: ForcedTexts | None = None
    """Gives the dense model's tokens. The task's handler sets this when it has loaded that model."""
    cache_folder: Path  # where the dense model's tokens are kept
    judged_samples = 32  # fewer samples than usual show what a change does, since each has a whole text's predictions
    most_validation_samples = 128
    """The most samples that `validation_sample` gives."""

    def __init__(
        self,
        sources: Sequence[Source],
        references: Sequence[str] | None,
        splits: SplitIndices,
        vocabulary: Vocabulary,
        rules: PlainData,
        *,
        batch_size: int,
        notes: Sequence[str] = (),
        **shares: Any,
    ) -> None:
        self.sources = sources
        self.references = references
        self.vocabulary = vocabulary
        self.batch_size = batch_size
        self.notes = list(notes)
        self.classes = []
        self.shape = ()
        self.labels = "any"
        self.model_is_trained = True
        self.preprocessing = vocabulary.describe()
        self.task = {"rules": rules, "unlabelled": references is None}
        self.live = {"vocabulary": vocabulary}
        indices = {name: torch.tensor(members) for name, members in splits.items()}
        one_class = torch.zeros(len(sources), dtype=torch.long)  # a text has no class, so all get the label 0
        self.derived_splits = complete_splits(indices, one_class, noun="samples", **shares)
        hashes = torch.tensor([source.digest for source in sources])
        self._set_splits(indices, one_class, hashes.numpy())
        # No reference is needed for training, so a long source can be trained on in pieces.
        self.pieces = [piece for source in self._sources_in("train") for piece in self.pieces_of(source)]
        references_hash = sample_hash(ascii(references).encode())
        self.fingerprint = fingerprint_of([self.preprocessing, rules, references_hash], [hashes, *self.splits.values()])

    @abstractmethod
    def inputs_of(self, sources: Sequence[Any]) -> NamedTensors:
        """Return the model's inputs for these sources, padded to the longest."""

    def pieces_of(self, source: Any) -> Sequence[Source]:
        """Return the source in pieces that the encoder can take whole."""
        return [source]

    def calibration_group(self, source: Any) -> object:
        """Return a value that the sources of one calibration batch must share."""
        return None

    def _sources_in(self, split: str) -> list[Source]:
        return [self.sources[index] for index in self.splits[split].tolist()]

    def _forced_batch(self, sources: Sequence[Source], *, unpadded: bool = False) -> Batch:
        """Return a batch for teacher forcing. With `unpadded`, each text is cut to the length of the shortest."""
        assert self.dense_texts is not None
        texts = self.dense_texts(sources)
        if unpadded:
            shortest = min(map(len, texts))
            texts = [text[:shortest] for text in texts]
        inputs = self.inputs_of(sources)
        end_token = self.task["rules"]["ends"][0]
        inputs[DECODER_INPUT] = padded([text[:-1] for text in texts], padding=end_token)
        target = {"next_tokens": padded([text[1:] for text in texts])}
        return inputs, Targets(target, len(sources), by_sample=True)

    def _generation_inputs(self, sources: Sequence[Source]) -> NamedTensors:
        """Return the inputs from which the texts are generated. The decoder's input is only its first token."""
        start_token = self.task["rules"]["prompt"][0]
        return {**self.inputs_of(sources), DECODER_INPUT: torch.full((len(sources), 1), start_token)}

    def _in_batches(self, sources: Sequence[Source], size: int) -> list[list[Source]]:
        """Return batches of sources of similar length."""
        by_length = sorted(sources, key=lambda source: source.length)
        return [by_length[start : start + size] for start in range(0, len(by_length), size)]

    def batch_count(self, split: str, world: int = 1) -> int:
        if split == "train":
            return max(len(self.pieces) // (self.batch_size * world), 1)
        return super().batch_count(split, world)

    def _shuffled_pieces(self, *seeds: object) -> list[Source]:
        order = torch.randperm(len(self.pieces), generator=generator_for(*seeds))
        return [self.pieces[index] for index in order.tolist()]

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        """Yield this process's batches of one shuffled epoch, from the batch `start` on."""
        step_size = self.batch_size * shard.world  # a step has a batch for each process
        step_count = self.batch_count("train", shard.world)
        pieces = self._shuffled_pieces(seed, "order", epoch)[: step_size * step_count]
        # Sorting within pools gives batches that need little padding, and that still differ from epoch to epoch.
        pool_size = step_size * _SORTED_TOGETHER
        steps = []
        for first in range(0, len(pieces), pool_size):
            steps += self._in_batches(pieces[first : first + pool_size], step_size)
        for index in torch.randperm(step_count, generator=generator_for(seed, "steps", epoch))[start:].tolist():
            yield self._forced_batch(steps[index][shard.rank :: shard.world])

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        """Yield batches without padding, since that would get into the calibrated ranges and Hessians."""
        if views > 1:
            raise ParingError("calibration.views is for images, which are augmented")
        assert self.dense_texts is not None
        chosen = sorted(self._shuffled_pieces(seed, "calibration")[:samples], key=lambda source: source.length)
        self.dense_texts(chosen)  # generates the missing texts in full batches, which is faster than in those below
        batches = []
        for _, group in itertools.groupby(chosen, self.calibration_group):
            batches += self._in_batches(list(group), self.batch_size)
        # The batches are shuffled, so that those which a method holds out or judges on are a fair sample.
        for index in torch.randperm(len(batches), generator=generator_for(seed, "batches")).tolist():
            yield self._forced_batch(batches[index], unpadded=True)

    def _forced_batches(self, sources: Sequence[Source]) -> Iterator[Batch]:
        first_pieces = [self.pieces_of(source)[0] for source in sources]
        return map(self._forced_batch, self._in_batches(first_pieces, self.batch_size))

    def validation_sample(self, samples: int) -> Iterator[Batch]:
        return self._forced_batches(self._sources_in("val")[: min(samples, self.most_validation_samples)])

    def evaluation_in_training(self, split: str) -> Iterator[Batch]:
        return self._forced_batches(self._sources_in(split))

    def evaluation(self, split: str) -> Iterator[Batch]:
        """Yield the batches on which generated texts are scored."""
        by_length = sorted(self.splits[split].tolist(), key=lambda index: self.sources[index].length)
        for start in range(0, len(by_length), self.batch_size):
            indices = by_length[start : start + self.batch_size]
            sources = [self.sources[index] for index in indices]
            if self.references is None:
                assert self.dense_texts is not None
                truths = list(map(self.vocabulary.text_of, self.dense_texts(sources)))
            else:
                truths = [self.references[index] for index in indices]
            target = {"truth": as_bytes(truths), "name": as_bytes([source.name for source in sources])}
            yield self._generation_inputs(sources), Targets(target, len(sources), by_sample=True)

    @property
    def typical(self) -> Any:
        """The inputs for the validation sample of median length, on which latency and MACs are measured."""
        by_length = sorted(self._sources_in("val"), key=lambda source: source.length)
        median = by_length[len(by_length) // 2]
        first_piece = self.pieces_of(median)[0]
        inputs, _ = self._forced_batch([first_piece])
        return inputs

    @property
    def has_fixed_shapes(self) -> bool:
        return False

    def save_beside(self, folder: Path) -> None:
        save_tokenizer(self.vocabulary.tokenizer, folder)
