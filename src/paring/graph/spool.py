"""A list of batches that overflows to disk, so that its memory does not grow with their number."""

import copy
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar, overload

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.graph.trees import map_tensors, tensor_list
from paring.system.allocator import limit_freed_memory

Item = TypeVar("Item")
MEMORY_BYTES = 256 * 2**20  # the most bytes of tensors that one spool keeps in memory


class _Stored(NamedTuple):
    """A batch whose tensors lie one after another in the file. `outline` has an empty tensor in place of each."""

    outline: Any
    offset: int  # where in the file the first tensor starts
    layouts: list[tuple[torch.Size, tuple[int, ...]]]  # the shape and the strides of each tensor


def _bytes_of(tensor: Tensor) -> Any:
    """Return a NumPy view of a CPU tensor's bytes, in the order of its memory. The tensor must have no gaps."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


class Spool(Sequence[Item]):
    """A sequence that keeps its first 256 MB of tensors in memory, and the rest in a nameless file in `folder`.

    With `in_memory=False`, all the tensors go to the file. The file disappears with the spool, or with the process.
    """

    whole: "Spool[Item]"
    """In a subset from `picked`, the spool that it came from, which would close the shared file if it were freed."""

    def __init__(self, items: Iterable[Item], folder: Path | None = None, *, in_memory: bool = True) -> None:
        self.folder = folder
        self.lock = threading.Lock()
        self.file: IO[bytes] | None = None
        self.items: list[Any] = []  # each is an item itself, or the `_Stored` record of one
        self.in_memory = in_memory
        self.size = 0  # the bytes of all the tensors so far
        for item in items:
            self.append(item)

    def append(self, item: Item) -> None:
        self.size += sum(tensor.nbytes for tensor in tensor_list(item))
        memory_limit = MEMORY_BYTES if self.in_memory else 0
        try:
            self.items.append(item if self.size <= memory_limit else self._write(item))
        except OSError as error:
            where = self.folder or tempfile.gettempdir()
            raise ParingError(f"cannot keep the samples in {where}: {error.strerror}; take fewer") from error

    def _write(self, item: Item) -> _Stored:
        """Append the item's tensors to the file, and return the record with which `_read` rebuilds the item."""
        limit_freed_memory()  # keeps the heap from growing with each batch that passes through
        if self.file is None:
            if self.folder:
                self.folder.mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            weakref.finalize(self, self.file.close)
        outline = map_tensors(lambda _, tensor: tensor.new_empty(0), item)
        stored = _Stored(outline, self.file.seek(0, os.SEEK_END), [])
        for tensor in tensor_list(item):
            on_cpu = tensor.detach().to("cpu", copy=True)  # a copy has no gaps in memory
            stored.layouts.append((on_cpu.shape, on_cpu.stride()))
            self.file.write(_bytes_of(on_cpu))
        return stored

    def _read(self, stored: _Stored) -> Any:
        """Rebuild an item from the file."""
        limit_freed_memory()
        file: Any = self.file
        layouts = iter(stored.layouts)

        def fill(_: object, blank: Tensor) -> Tensor:
            # Read the file's next tensor, with the type and the device of the empty one that stands for it.
            tensor = torch.empty_strided(*next(layouts), dtype=blank.dtype)
            file.readinto(_bytes_of(tensor))
            return tensor.to(blank.device)

        with self.lock:  # all threads share the file's position
            file.seek(stored.offset)
            return map_tensors(fill, stored.outline)

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> "Spool[Item]": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.picked(range(len(self))[index])
        item = self.items[index]
        return self._read(item) if isinstance(item, _Stored) else item

    def picked(self, indices: Iterable[int]) -> "Spool[Item]":
        """Return the items at these indices, without copying any."""
        subset = copy.copy(self)
        subset.items = [self.items[index] for index in indices]
        subset.whole = self
        return subset

    def __deepcopy__(self, memo: dict[int, Any]) -> "Spool[Item]":
        return self  # nothing changes the items, so copies can share them
