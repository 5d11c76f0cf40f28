"""Keeping the cache within its budget. Trained baselines stay: only what is quick to make again is evicted."""

import re
import time
from contextlib import suppress
from pathlib import Path

_EVICTABLE = re.compile(r"images(-[0-9a-f]+)+\.npz|dense-(text-)?[0-9a-f]{20}\.\w+")
_IN_USE_SECONDS = 3600  # another job may be about to open a dense export
_UNUSED_SECONDS = 30 * 86400


def trim_cache(folder: Path, megabytes: float) -> None:
    """Remove what has not been used for a month, then the least recently used until the rest fits."""
    entries = []
    for path in filter(lambda path: _EVICTABLE.fullmatch(path.name), folder.glob("*")):
        with suppress(OSError):
            entries.append((time.time() - path.stat().st_mtime, path.stat().st_size, path))
    total = 0
    for age, size, path in sorted(entries):
        over = total + size > megabytes * 2**20 and (path.suffix == ".npz" or age > _IN_USE_SECONDS)
        if over or age > _UNUSED_SECONDS:
            with suppress(OSError):
                path.unlink()
        else:
            total += size
