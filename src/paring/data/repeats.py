"""Finding held-out samples that are training samples too."""

import hashlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

_NOTABLE = 0.01  # of a split


def mark_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def repeat_notes(marks: Mapping[str, ArrayLike]) -> list[str]:
    """`marks` has `mark_of` each sample, by split."""
    notes = []
    for split, source in (("test", "train"), ("val", "train"), ("test", "val")):
        repeated = np.isin(marks[split], marks[source])
        if repeated.mean() >= _NOTABLE:
            notes.append(
                f"{repeated.sum():,} of the {len(repeated):,} {split} samples are also in {source}, "
                f"so the {split} score will read too high."
            )
    return notes
