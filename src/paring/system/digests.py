"""Short digests of files, and names for what is kept in the cache."""

import hashlib
import json
from pathlib import Path

Digests = dict[str, str]
"""Digests of files or of code, each by the name of what it was taken from."""


def cache_key(*parts: object) -> str:
    """Return a short digest of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def file_digest(path: Path, digits: int = 20) -> str:
    """Return the first digits of a file's SHA-256."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:digits]
