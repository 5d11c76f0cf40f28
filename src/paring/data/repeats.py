"""Finding held-out samples that are training samples too."""

import hashlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

SampleHashes = NDArray[np.int64]
"""The `sample_hash` of each sample. Equal samples have equal hashes."""
_NOTABLE_SHARE = 0.01  # a split gets a warning only if at least this share of its samples are repeats


def sample_hash(content: bytes) -> int:
    """Return a 64-bit hash, by which equal samples are found."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def repeat_notes(hashes: Mapping[str, ArrayLike]) -> list[str]:
    """Return a warning for each split that repeats samples of another. `hashes` has each sample's hash, by split."""
    notes = []
    for split, source in (("test", "train"), ("val", "train"), ("test", "val")):
        is_repeated = np.isin(hashes[split], hashes[source])
        if is_repeated.mean() >= _NOTABLE_SHARE:
            notes.append(
                f"{is_repeated.sum():,} of the {len(is_repeated):,} {split} samples are also in {source}, "
                f"so the {split} score will read too high."
            )
    return notes
