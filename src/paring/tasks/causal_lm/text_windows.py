"""Tokenizing a text as a whole and cutting it into windows, as the GPTQ paper does.

A window is a fixed number of consecutive tokens, and is one sample. Windows do not overlap.
"""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.config.schema import DataConfig
from paring.data.batches import WHOLE, Data, Shard
from paring.data.tables.reading import SUFFIXES, read_table
from paring.data.tables.tokens import save_tokenizer, vocabulary_digest
from paring.errors import ParingError, name_some
from paring.graph.inputs import Batch
from paring.system.files import read_text
from paring.system.seeding import generator_for
from paring.tasks.causal_lm.chats import chats_in

_MOST_BYTES = 2**29  # the largest text file that is read
_PIECE = 1 << 16  # characters that are tokenized at once, and tokens that are hashed at once
_MARGIN = 1 << 10  # characters of context that are tokenized on each side of a piece
_PASSAGE = 32  # a passage is this many tokens in a row, which two texts hardly ever share by chance
_MOST_SET_ASIDE = 64  # by default, at most this many training windows are set aside for the test
_HASH_FACTOR = 0x1E3779B97F4A7C15  # a large odd multiplier for the polynomial hash, whose int64 sums wrap around
_USUAL_VAL_WINDOWS = 8  # the most that are set aside for validation, if the settings lack `val_windows`
Text = str | list[str]
"""A plain text, or a list of chats as the model's template writes them."""
Windows = dict[str, Tensor]
"""Each split's tokens, as [windows, length]."""


def read_texts(path: Path, tokenizer: Any) -> Text:
    """Return a file's text, or a list of its chats. A table's column `text` gives a paragraph for each row."""
    if path.suffix.lower() not in SUFFIXES:
        text = read_text(path, _MOST_BYTES)
        if re.match(r'(\s*\{".*\}\s*\n){2}', text):  # the first two lines each look like a JSON object
            raise ParingError(f"{path} holds JSON Lines; give it the ending .jsonl, so that its column `text` is read")
        return text.replace("\r\n", "\n")
    # The names help to find the header, and the table need not have them all.
    table = read_table(path, ["text", "prompt", "completion"])
    chats = chats_in(table, tokenizer)
    if chats is not None:
        return chats
    if not table.has("text"):
        raise ParingError(
            f"{path} needs a column `text` or `messages`, or `prompt` and `completion`, but has "
            f"{name_some(table.names)}; or give plain text, as .txt"
        )
    return "\n\n".join(table.column("text", "the column")).replace("\r\n", "\n")


def _tokens(text: str, tokenizer: Any) -> Iterator[Tensor]:
    """Yield the tokens of the whole text piece by piece, since a tokenizer needs much memory.

    It takes hundreds of bytes for each token. Each piece is tokenized with a margin of text on both sides, and only the
    tokens that start within the piece are yielded. A slow tokenizer does not say where its tokens start, so it gets the
    whole text at once.
    """
    if not tokenizer.is_fast:
        yield torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], dtype=torch.long)
        return
    for start in range(0, len(text), _PIECE):
        margin_start = max(start - _MARGIN, 0)
        end = start + _PIECE
        piece = text[margin_start : end + _MARGIN]
        encoded = tokenizer(piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        # The index in the whole text of each token's first character.
        places = torch.tensor([begin for begin, _ in encoded["offset_mapping"]], dtype=torch.long) + margin_start
        is_in_piece = places >= start
        if end < len(text):  # the last piece keeps all its tokens
            is_in_piece &= places < end
        yield torch.tensor(encoded["input_ids"], dtype=torch.long)[is_in_piece]


def _special_tokens(tokenizer: Any) -> tuple[Tensor, Tensor]:
    """Return the tokens that the tokenizer puts before a text, and those that it puts after it."""
    # Any text would do. Its own tokens are looked for among those that it gets with the special ones added.
    with_special = tokenizer("a", add_special_tokens=True)["input_ids"]
    plain = tokenizer("a", add_special_tokens=False)["input_ids"]
    text_start = next(
        index for index in range(len(with_special) + 1) if with_special[index : index + len(plain)] == plain
    )
    tokens = torch.tensor(with_special, dtype=torch.long)
    return tokens[:text_start], tokens[text_start + len(plain) :]


def cut_into_windows(tokens: Tensor, length: int) -> Tensor:
    """Return [windows, length], without the tokens after the last whole window."""
    return tokens[: len(tokens) // length * length].reshape(-1, length)


def windows_of(
    text: Text,
    name: object,
    tokenizer: Any,
    length: int,
    most: int | None = None,
    *,
    start_token: bool = True,
) -> Tensor:
    """Return a text or a list of chats as [windows, length], with no more than `most` windows.

    Tokens after the last whole window are left out. With `start_token`, each window begins with the special tokens that
    the tokenizer puts before a text. Otherwise only the first window does. `name` stands for the text in errors.
    """
    before, after = _special_tokens(tokenizer)
    prefix = before if start_token else before[:0]  # the tokens with which every window begins, which may be none
    room = length - len(prefix)  # how many tokens of the text fit in a window
    if room < 1:
        raise ParingError(f"data.sequence_length={length} leaves no room beside the start tokens")
    pieces = [] if start_token else [before]
    count = 0
    for piece in _tokens("".join(text) if isinstance(text, list) else text, tokenizer):
        pieces.append(piece)
        count += len(piece)
        if most is not None and count >= most * room:
            break
    tokens = torch.cat([*pieces, after])
    if len(tokens) < room:
        raise ParingError(f"{name} has {len(tokens):,} tokens, fewer than data.sequence_length={length}")
    windows = cut_into_windows(tokens, room)[:most]
    return torch.cat([prefix.expand(len(windows), -1), windows], 1)


def _passages(tokens: Tensor) -> Tensor:
    """Return a hash of the passage that starts at each position."""
    hashes = torch.zeros(max(len(tokens) - _PASSAGE + 1, 0), dtype=torch.long)
    for offset in range(_PASSAGE):
        hashes.mul_(_HASH_FACTOR).add_(tokens[offset : offset + len(hashes)])
    return hashes


def _shares_a_passage(windows: Tensor, others: Tensor) -> Tensor:
    """Return a mask of the `windows` that share a passage with `others`. A passage may span two or more windows.

    The caller has removed the start tokens from both.
    """
    known = _passages(others.flatten()).unique()
    shared = torch.zeros(len(windows), dtype=torch.bool)
    if not len(known):
        return shared
    stream = windows.flatten()
    for start in range(0, len(stream), _PIECE):
        hashes = _passages(stream[start : start + _PIECE + _PASSAGE - 1])
        # `unique` has sorted the known hashes, so a binary search finds each of these among them.
        is_known = known[torch.searchsorted(known, hashes).clamp_max(len(known) - 1)] == hashes
        places = start + is_known.nonzero() + torch.arange(_PASSAGE)  # the position of each token of each such passage
        shared[places // windows.shape[1]] = True
    return shared


def batch_of(windows: Tensor) -> Batch:
    """Return the windows as a batch, in which the target of each position is the next token, or -1 for none."""
    return {"input_ids": windows}, F.pad(windows[:, 1:], (0, 1), value=-1)


class TextWindows(Data):
    """A language model's data: the windows of the splits "train", "val" and "test", and batches of them.

    In a distributed run, `world` is the number of processes, and a `shard` tells which of them this one is.
    """

    batch_size: int
    labels = "any"  # the form of the targets, which are passed on as they are
    dtype: torch.dtype
    """The type in which the model came."""

    def __init__(self, windows: Windows, settings: DataConfig, tokenizer: Any, *, allow_overlap: bool = False) -> None:
        """Take the windows of each split. A split that `windows` lacks is set aside from the end of `train`.

        Training windows that share a passage with the test are left out, unless `allow_overlap` is set.
        """
        self.tokenizer = tokenizer
        self.batch_size = settings.batch_size
        self.windows = windows
        self.classes = []
        self.notes = []
        self.shape = ()
        self.derived_splits = {"test", "val"} - windows.keys()  # those that are set aside from `train` below
        length = windows["train"].shape[1]
        self.preprocessing = {"tokenizer": tokenizer and vocabulary_digest(tokenizer), "sequence_length": length}
        self.dynamic_axes = [{1: "length"}]  # axis 1 of the only input may vary, up to the size in `largest`
        self.largest = {"length": length}
        self._set_aside("test", settings.test_windows or _MOST_SET_ASIDE)
        if not allow_overlap:
            start_tokens = 0
            if tokenizer and settings.start_token:
                before, _ = _special_tokens(tokenizer)
                start_tokens = len(before)
            self._drop_test_text(start_tokens)
        self._set_aside("val", settings.get("val_windows", _USUAL_VAL_WINDOWS))
        self.sizes = {split: len(self.windows[split]) for split in ("train", "val", "test")}
        self.class_counts = {split: [] for split in self.sizes}
        hashes = {
            split: [hashlib.sha256(row.tobytes()).digest() for row in self.windows[split].numpy()]
            for split in self.sizes
        }
        # The fingerprint identifies the data. It covers every window's tokens, the vocabulary and the length.
        self.fingerprint = hashlib.sha256(ascii((hashes, self.preprocessing)).encode()).hexdigest()[:20]
        wanted = settings.test_windows or 0
        if wanted > self.sizes["test"]:
            self.notes.append(f"data.test_windows={wanted}, but the text has only {self.sizes['test']:,}.")

    def _drop_test_text(self, start_tokens: int) -> None:
        """Leave out the training windows that share a passage with the test windows.

        Every window begins with `start_tokens` special tokens, which are not compared.
        """
        train = self.windows["train"]
        overlaps = _shares_a_passage(train[:, start_tokens:], self.windows["test"][:, start_tokens:])
        if overlaps.all():
            raise ParingError("every window of data.train holds text of data.test; give two different texts")
        if overlaps.any():
            self.windows["train"] = train[~overlaps]
            self.notes.append(f"{int(overlaps.sum()):,} windows of data.train hold test text, and were left out.")

    def _set_aside(self, split: str, most: int | None) -> None:
        """If the split is missing, move the last tenth of the training windows to it, but no more than `most`."""
        if split in self.windows:
            return
        train = self.windows["train"]
        if len(train) < 2:
            purpose = "validation" if split == "val" else "the test"
            raise ParingError(f"data.train has one window, so none is left for {purpose}; give data.{split}")
        held = min(most or len(train), max(len(train) // 10, 1))
        self.windows |= {"train": train[:-held], split: train[-held:]}

    @property
    def example(self) -> Any:
        return {"input_ids": torch.ones(2, 2, dtype=torch.long)}  # an input of the right form, with no real text

    tracing_input = example

    def save_beside(self, folder: Path) -> None:
        if self.tokenizer is not None:
            save_tokenizer(self.tokenizer, folder)

    def batch_count(self, split: str, world: int = 1) -> int:
        count = self.sizes[split]
        if split == "train":  # an incomplete last batch is dropped, unless it is the only one
            return max(count // (self.batch_size * world), 1)
        return math.ceil(count / world)  # the other splits have one window in each batch

    def _shuffled(self, *seeds: object) -> Tensor:
        """Return the indices of the training windows in a random order, which is fixed by the `seeds`."""
        return torch.randperm(self.sizes["train"], generator=generator_for(*seeds))

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        """Yield this process's batches of one shuffled epoch, from the batch `start` on."""
        steps = self._shuffled(seed, "order", epoch).split(self.batch_size * shard.world)
        for step in steps[start : self.batch_count("train", shard.world)]:
            # A step has the indices of the windows for all the processes, which take them in turn.
            yield batch_of(self.windows["train"][step[shard.rank :: shard.world]])

    def calibration_windows(self, seed: int, samples: int) -> Tensor:
        return self.windows["train"][self._shuffled(seed, "calibration")[:samples]]

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        return map(batch_of, self.calibration_windows(seed, samples).split(1))

    def evaluation(self, split: str) -> Iterator[Batch]:
        """Return batches of one window each, since a window's logits are large: its length times the vocabulary."""
        return map(batch_of, self.windows[split].split(1))


def text_windows(texts: Mapping[str, Text], settings: DataConfig, tokenizer: Any, length: int) -> TextWindows:
    """Tokenize the text or the chats of each split. A chat that is also in another split is dropped from `train`."""
    has_chats = isinstance(texts["train"], list)
    if has_chats:
        held_out = {
            chat for split, text in texts.items() if split != "train" and isinstance(text, list) for chat in text
        }
        kept = [chat for chat in texts["train"] if chat not in held_out]
        if not kept:
            raise ParingError("every chat of data.train is also in data.test or data.val; give different files")
        texts = {**texts, "train": kept}
    settings = DataConfig({"start_token": True, **settings})  # the default, for settings that lack this key
    # All chats share the passages of their template, so a shared passage is no sign of test text.
    return TextWindows(windows_in(texts, settings, tokenizer, length), settings, tokenizer, allow_overlap=has_chats)


def windows_in(texts: Mapping[str, Text], settings: DataConfig, tokenizer: Any, length: int) -> Windows:
    """Return the windows of each split's text, up to the number that the settings ask for."""
    return {
        split: windows_of(
            text,
            settings.get(split) or split,  # errors name the split's file, if it has one
            tokenizer,
            length,
            most=settings.get(f"{split}_windows"),
            start_token=settings.start_token,
        )
        for split, text in texts.items()
    }
