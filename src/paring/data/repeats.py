"""Finding held-out samples that are training samples too."""

import hashlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

Marks = NDArray[np.int64]
"""`mark_of` each sample, which is equal for equal samples."""
_NOTABLE_SHARE = 0.01  # of a split's samples; fewer repeats get no note


def mark_of(content: bytes) -> int:
    """Return a 64-bit hash, by which equal samples are found."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def repeat_notes(marks: Mapping[str, ArrayLike]) -> list[str]:
    """Return a note for each split that repeats samples of another. `marks` has `mark_of` each sample, by split."""
    notes = []
    for split, source in (("test", "train"), ("val", "train"), ("test", "val")):
        repeated = np.isin(marks[split], marks[source])
        if repeated.mean() >= _NOTABLE_SHARE:
            notes.append(
                f"{repeated.sum():,} of the {len(repeated):,} {split} samples are also in {source}, "
                f"so the {split} score will read too high."
            )
    return notes
