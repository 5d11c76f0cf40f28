"""Keeping the cache within its size limit. Trained baselines stay: only what is quick to make again is evicted."""

import re
import time
from contextlib import suppress
from pathlib import Path

_EVICTABLE = re.compile(
    r"images(-[0-9a-f]+)+\.npz"  # decoded images
    r"|dense-(text-)?[0-9a-f]{20}\.\w+"  # a dense model's export, or a text that a dense model has written
)
_IN_USE_SECONDS = 3600  # a dense export that is newer than this is kept, since another job may be about to open it
_UNUSED_SECONDS = 30 * 86400  # 30 days


def trim_cache(folder: Path, megabytes: float) -> None:
    """Remove what has not been used for a month, then the least recently used until the rest fits.

    A file's age is the time since it was last modified or touched.
    """
    entries = []
    for path in folder.glob("*"):
        if _EVICTABLE.fullmatch(path.name):
            with suppress(OSError):  # another job may have removed the file meanwhile
                status = path.stat()
                entries.append((time.time() - status.st_mtime, status.st_size, path))
    kept_bytes = 0
    for age, size, path in sorted(entries):  # from the most recently used
        is_over_budget = kept_bytes + size > megabytes * 2**20
        may_go = path.suffix == ".npz" or age > _IN_USE_SECONDS  # images may go at any age
        if (is_over_budget and may_go) or age > _UNUSED_SECONDS:
            with suppress(OSError):
                path.unlink()
        else:
            kept_bytes += size
