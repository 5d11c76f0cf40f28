"""The loop that compresses a model block by block, and that also resumes a stopped run.

A block's outcome is what compression has made of it, such as its new weights. For each block in turn:

1. If an earlier run has stored the block's outcome, leave the block as that run made it.
2. Otherwise, let the methods act on the block, and store its outcome.
3. Go on from what is stored, so that a fresh run and a resumed one see the same values.

A small model is one block, and so is any model that trains. A language model that is compressed in one shot has a
block for each of its transformer blocks, and one for the layers outside them. Only one block is held in float32.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable


class WalkedBlock(ABC):
    """A part of a model that is compressed and stored as one."""

    @abstractmethod
    def is_stored(self) -> bool:
        """Return whether the block's outcome lies in the run's folder."""

    @abstractmethod
    def compress(self) -> None:
        """Let the methods act on the block, and store its outcome."""

    @abstractmethod
    def read_back(self) -> None:
        """Read the stored outcome, and prepare what the work after this block needs."""


def compress_in_turn(blocks: Iterable[WalkedBlock]) -> None:
    """Compress the blocks that are still to do."""
    for block in blocks:
        if not block.is_stored():
            block.compress()
        block.read_back()
