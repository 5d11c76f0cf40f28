"""Tuning how glibc's `malloc` treats freed memory. Only Paring's command line turns this on.

Every function here does nothing without glibc 2.33 or later.
"""

import ctypes
import sys
from contextlib import suppress

MAX_FREE_BYTES = 256 * 2**20  # `limit_freed_memory` acts once the heap has more free space than this
# The numbers of `mallopt`'s parameters, as in malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_USUAL_MMAP_MAX = 65536  # glibc's default
_libc: ctypes.CDLL | None = None  # it stays None unless `keep_freed_memory` has changed the settings


class _Usage(ctypes.Structure):
    """Mirrors `struct mallinfo2`, of which only the free bytes are read."""

    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


def keep_freed_memory() -> None:
    """Make the heap keep what is freed.

    By default glibc hands large blocks back at once, so that each step would have to get the pages for its activations
    from the system again.
    """
    global _libc
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # the system has no glibc, or one too old to have `mallinfo2`
            libc = ctypes.CDLL("libc.so.6")
            libc.mallinfo2.restype = _Usage
            libc.mallopt(_M_MMAP_MAX, 0)  # large blocks come from the heap too, and not from mappings of their own
            libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)  # the highest threshold, so that the heap hardly ever shrinks
            _libc = libc


def restore_after_limit() -> None:
    """Undo `limit_freed_memory`, in a process whose allocator Paring has set."""
    if _libc is not None:
        keep_freed_memory()


def limit_freed_memory() -> None:
    """If much of the heap is free, stop placing large blocks in it, until `keep_freed_memory` is called again.

    This is for loops that keep a small result from each batch. Those results land between the freed blocks, and leave
    each gap a few bytes too short for the next aligned tensor of the same size. The heap would then grow with every
    batch.
    """
    if _libc is not None and _libc.mallinfo2().free > MAX_FREE_BYTES:
        _libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)


def return_freed_memory() -> None:
    """Hand the heap's free gaps back to the system.

    This is for steps that replace a model's tensors with tensors of other sizes.
    """
    if _libc is not None:
        _libc.malloc_trim(0)  # 0 is the number of free bytes to keep at the top of the heap
