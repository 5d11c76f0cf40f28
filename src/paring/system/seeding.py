"""Seeds derived from a position, such as (run seed, epoch, batch)."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """Return a 32-bit seed that depends on `parts` alone."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def generator_for(*parts: object) -> torch.Generator:
    """Return a CPU generator whose seed depends on `parts` alone."""
    return torch.Generator().manual_seed(derive_seed(*parts))


def seed_everything(*parts: object) -> None:
    """Seed torch, NumPy and Python. Cheap enough for every step, which `torch.manual_seed` is not."""
    seed = derive_seed(*parts)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


@contextmanager
def kept_generators() -> Iterator[None]:
    """Leave the caller's generators as they were, whatever is drawn or seeded within."""
    python = random.getstate()
    numpy = np.random.get_state()
    kind, count = "cuda", 0
    if torch.backends.mps.is_available():
        kind, count = "mps", 1
    elif torch.cuda.is_initialized():
        count = torch.cuda.device_count()
    try:
        with torch.random.fork_rng(range(count), device_type=kind):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
