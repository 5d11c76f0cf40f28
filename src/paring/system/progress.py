"""Showing that long work is moving."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

Item = TypeVar("Item")
Progress = Callable[[str, int, int], None]
"""Called with a label, the number of steps that are done, and the total number of steps."""


class OccasionalLines:
    """Prints a line on standard error every few seconds, so that quick work stays silent."""

    seconds = 5.0

    def __init__(self) -> None:
        self.last = time.monotonic()

    def __call__(self, label: str, done: int, total: int) -> None:
        if time.monotonic() - self.last >= self.seconds:
            self.last = time.monotonic()
            print(f"{label}: {done}/{total}", file=sys.stderr, flush=True)


def counted(items: Collection[Item], label: str, progress: Progress | None = None) -> Iterator[Item]:
    """Yield the items, and report the progress after each."""
    progress = progress or OccasionalLines()
    if items:
        progress(label, 0, len(items))
    for done, item in enumerate(items, 1):
        yield item
        progress(label, done, len(items))
