"""Windows of a text that is tokenized once, as the GPTQ paper has them."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.data.batches import WHOLE, Batch, Data, Shard
from paring.data.tokens import vocabulary_digest
from paring.errors import ParingError
from paring.files import read_text
from paring.seeding import generator_for


def windows_of(path: Path, tokenizer: Any, length: int, most: int | None = None) -> Tensor:
    """[windows, length]. The tokens after the last whole window are left out."""
    tokens = torch.tensor(tokenizer(read_text(path).replace("\r\n", "\n"), verbose=False)["input_ids"])
    if len(tokens) < length:
        raise ParingError(f"{path} has {len(tokens):,} tokens, fewer than data.sequence_length={length}")
    return tokens[: len(tokens) // length * length].reshape(-1, length)[:most].clone()


def batch_of(windows: Tensor) -> Batch:
    """The target of each position is the next token."""
    return {"input_ids": windows}, F.pad(windows[:, 1:], (0, 1), value=-1)


class TextWindows(Data):
    batch_size: int
    task = MappingProxyType({"kind": "causal_lm"})

    def __init__(self, settings: Mapping[str, Any], tokenizer: Any, length: int) -> None:
        self.tokenizer, self.batch_size = tokenizer, settings["batch_size"]
        self.classes, self.notes, self.shape = [], [], ()
        self.preprocessing = {"tokenizer": vocabulary_digest(tokenizer), "sequence_length": length}
        self.windows = {
            split: windows_of(Path(settings[split]), tokenizer, length, settings.get(f"{split}_windows"))
            for split in ("train", "val", "test")
            if settings[split] is not None
        }
        if "val" not in self.windows:
            if len(train := self.windows["train"]) < 2:
                raise ParingError("data.train has one window, so none is left for validation; give data.val")
            held = min(settings["val_windows"] or len(train), max(len(train) // 10, 1))
            self.windows |= {"train": train[:-held], "val": train[-held:]}
        self.sizes = {split: len(self.windows[split]) for split in ("train", "val", "test")}
        self.class_counts = {split: [] for split in self.sizes}
        marks = {s: [hashlib.sha256(row.tobytes()).digest() for row in self.windows[s].numpy()] for s in self.sizes}
        self.fingerprint = hashlib.sha256(ascii((marks, self.preprocessing)).encode()).hexdigest()[:20]
        if repeated := len(set(marks["train"]).intersection(marks["test"])):
            self.notes.append(f"data.train holds {repeated:,} of the test windows too, so the score reads too well.")
        if (wanted := settings["test_windows"] or 0) > self.sizes["test"]:
            self.notes.append(f"data.test_windows={wanted}, but the text has only {self.sizes['test']:,}.")

    @property
    def example(self) -> Any:
        return {"input_ids": torch.ones(2, 2, dtype=torch.long)}

    def batch_count(self, split: str, world: int = 1) -> int:
        count = self.sizes[split]
        return max(count // (self.batch_size * world), 1) if split == "train" else -(-count // world)

    def _shuffled(self, *position: object) -> Tensor:
        return torch.randperm(self.sizes["train"], generator=generator_for(*position))

    def training(self, seed: int, epoch: int, start: int = 0, shard: Shard = WHOLE) -> Iterator[Batch]:
        steps = self._shuffled(seed, "order", epoch).split(self.batch_size * shard.world)
        for step in steps[start : self.batch_count("train", shard.world)]:
            yield batch_of(self.windows["train"][step[shard.rank :: shard.world]])

    def calibration_windows(self, seed: int, samples: int) -> Tensor:
        return self.windows["train"][self._shuffled(seed, "calibration")[:samples]]

    def calibration(self, seed: int, samples: int, views: int = 1) -> Iterator[Batch]:
        return map(batch_of, self.calibration_windows(seed, samples).split(1))

    def evaluation(self, split: str) -> Iterator[Batch]:
        """One window at a time, since each has as many logits as its tokens times the vocabulary."""
        return map(batch_of, self.windows[split].split(1))
