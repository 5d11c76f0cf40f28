"""Labelled images, in memory or read on demand, and their division into splits."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paring.data.preprocessing import Pixels, Preprocessing
from paring.data.repeats import repeat_notes
from paring.errors import ParingError
from paring.seeding import generator_for

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_HELD_OUT = 5000


def mapped(work: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
    """`map`, in order, on threads (Pillow releases the GIL), and never far ahead of the consumer."""
    if workers < 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        pending = []
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * workers:
                yield pending.pop(0).result()
        for future in pending:
            yield future.result()


@dataclass
class Collection:
    """All the images of a data set. `splits` maps train, val and test to indices."""

    classes: list[str]
    labels: Tensor
    splits: dict[str, Tensor]
    preprocessing: Preprocessing
    digest: str
    images: Tensor | Callable[[int], Pixels]
    """uint8 [N, H, W, C], or a function that reads one of them."""
    notes: list[str] = field(default_factory=list)
    marks: NDArray[np.int64] | None = None
    """Equal for equal images."""

    def load(self, indices: Tensor) -> Tensor:
        if isinstance(self.images, Tensor):
            return self.images[indices]
        return torch.from_numpy(np.stack([self.images(index) for index in indices.tolist()]))

    def _hold_out(self, name: str, share: float, seed: int) -> None:
        """Move a seeded, stratified sample out of `train`, leaving each class at least one image."""
        train = self.splits["train"]
        train = train[torch.randperm(len(train), generator=generator_for(seed, name))]
        share = min(share, _MAX_HELD_OUT / len(train)) if name == "val" else share
        held, kept = [], []
        by_class = self.labels[train].sort(stable=True)
        for members in train[by_class.indices].split(
            by_class.values.unique_consecutive(return_counts=True)[1].tolist()
        ):
            count = min(max(round(share * len(members)), 1), len(members) - 1)
            held.append(members[:count])
            kept.append(members[count:])
        self.splits.update({name: torch.cat(held).sort().values, "train": torch.cat(kept).sort().values})
        if not len(self.splits[name]):
            raise ParingError(f"there are too few images to set a {name} split aside; each class needs three")

    def complete_splits(self, *, val_share: float, test_share: float, seed: int) -> None:
        if "test" not in self.splits and "val" in self.splits:
            self.splits["test"] = self.splits.pop("val")
            self.notes.append("With no test folder, the validation folder is the test split and decides nothing.")
        for name, share in (("test", test_share), ("val", val_share)):
            if name not in self.splits:
                self._hold_out(name, share, seed)
        # Shuffled once, so that the first N of the split are a fair sample.
        validation = self.splits["val"]
        self.splits["val"] = validation[torch.randperm(len(validation), generator=generator_for(seed, "order"))]
        if len(self.splits["train"]) < 2:
            raise ParingError("training needs at least two images")
        if self.marks is not None:
            self.notes += repeat_notes({name: self.marks[indices.numpy()] for name, indices in self.splits.items()})
