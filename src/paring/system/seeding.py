"""Seeds derived from a position, such as (run seed, epoch, batch)."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def generator_for(*parts: object) -> torch.Generator:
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
    """Whatever is drawn or seeded within leaves the caller's generators as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    kind = "mps" if torch.backends.mps.is_available() else "cuda"
    count = 1 if kind == "mps" else torch.cuda.device_count() * torch.cuda.is_initialized()
    try:
        with torch.random.fork_rng(range(count), device_type=kind):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
