"""Batches for a model that generates text from a source, such as a clip of speech or a sentence.

A batch's inputs are the source, and the tokens for teacher forcing under the name `FORCED`. For teacher forcing,
its target has the `next_tokens` after those. Where generated texts are scored, it has each sample's `name` and `truth`,
which is the reference or else the dense model's text. Those are rows of UTF-8 bytes, so that they can be cut into
samples as any tensor can.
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
from paring.tasks.generation.answering import FORCED, padded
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


def as_bytes(texts: Sequence[str]) -> Tensor:
    return padded([list(text.encode(errors="replace")) for text in texts])


def as_texts(rows: Tensor) -> list[str]:
    """Undo `as_bytes`."""
    return [bytes(row[row >= 0].tolist()).decode() for row in rows.cpu()]


class SourcesAndTexts(IndexedData):
    """Gives batches of `sources`, which a subclass turns into the model's inputs. They may have `references`.

    `splits` has the indices of each split's sources, and `shares` are the keywords with which `complete_splits` sets
    the missing splits aside. `rules` are those of the model's decoding.
    """

    dense_texts: ForcedTexts | None = None
    """Gives the dense model's tokens. The task sets it once that model is there."""
    cache_folder: Path  # where those are kept
    judged_samples = 32
    most_checked = 128
    """The most samples that `validation_sample` gives. Each has a whole text's predictions."""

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
        one_class = torch.zeros(len(sources), dtype=torch.long)
        self.derived_splits = complete_splits(indices, one_class, noun="samples", **shares)
        hashes = torch.tensor([source.digest for source in sources])
        self._set_splits(indices, one_class, hashes.numpy())
        # No reference is needed for training, so a long source can be trained on in pieces.
        self.pieces = [piece for source in self._sources_in("train") for piece in self.pieces_of(source)]
        texts = sample_hash(ascii(references).encode())
        self.fingerprint = fingerprint_of([self.preprocessing, rules, texts], [hashes, *self.splits.values()])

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
        inputs[FORCED] = padded([text[:-1] for text in texts], padding=self.task["rules"]["ends"][0])
        target = {"next_tokens": padded([text[1:] for text in texts])}
        return inputs, Targets(target, len(sources), by_sample=True)

    def _started(self, sources: Sequence[Source]) -> NamedTensors:
        """Return the inputs from which the texts are generated. The decoder's input is only its first token."""
        return {**self.inputs_of(sources), FORCED: torch.full((len(sources), 1), self.task["rules"]["prompt"][0])}

    def _in_batches(self, sources: Sequence[Source], size: int) -> list[list[Source]]:
        """Return batches of sources of similar length."""
        by_length = sorted(sources, key=lambda source: source.length)
        return [by_length[start : start + size] for start in range(0, len(by_length), size)]

    def batch_count(self, split: str, world: int = 1) -> int:
        if split == "train":
            return max(len(self.pieces) // (self.batch_size * world), 1)
        return super().batch_count(split, world)

    def _shuffled_pieces(self, *position: object) -> list[Source]:
        order = torch.randperm(len(self.pieces), generator=generator_for(*position))
        return [self.pieces[index] for index in order.tolist()]

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        size = self.batch_size * shard.world  # a step has a batch for each process
        count = self.batch_count("train", shard.world)
        pieces = self._shuffled_pieces(seed, "order", epoch)[: size * count]
        steps = []
        for first in range(0, len(pieces), size * _SORTED_TOGETHER):
            steps += self._in_batches(pieces[first : first + size * _SORTED_TOGETHER], size)
        for index in torch.randperm(count, generator=generator_for(seed, "steps", epoch))[start:].tolist():
            yield self._forced_batch(steps[index][shard.rank :: shard.world])

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        """Yield batches without padded tokens, which would get into the calibrated ranges and Hessians."""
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
        beginnings = [self.pieces_of(source)[0] for source in sources]
        return map(self._forced_batch, self._in_batches(beginnings, self.batch_size))

    def validation_sample(self, samples: int) -> Iterator[Batch]:
        return self._forced_batches(self._sources_in("val")[: min(samples, self.most_checked)])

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
            yield self._started(sources), Targets(target, len(sources), by_sample=True)

    @property
    def typical(self) -> Any:
        """The inputs for the validation sample of median length, on which latency and MACs are measured."""
        by_length = sorted(self._sources_in("val"), key=lambda source: source.length)
        inputs, _ = self._forced_batch(self.pieces_of(by_length[len(by_length) // 2])[:1])
        return inputs

    @property
    def has_fixed_shapes(self) -> bool:
        return False

    def save_beside(self, folder: Path) -> None:
        save_tokenizer(self.vocabulary.tokenizer, folder)
