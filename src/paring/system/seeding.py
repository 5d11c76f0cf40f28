"""Seeding the random generators, and restoring their states.

A seed is derived from `parts`, which name a position in a run, such as (run seed, epoch, batch).
"""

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
    """Seed torch, NumPy and Python from `parts`. Unlike `torch.manual_seed`, this is cheap enough for every step."""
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
    """Restore the states of the random generators when the block ends, whatever was drawn or seeded in it."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    device_type, device_count = "cuda", 0  # with no devices, `fork_rng` restores only the CPU's generator
    if torch.backends.mps.is_available():
        device_type, device_count = "mps", 1
    elif torch.cuda.is_initialized():
        device_count = torch.cuda.device_count()
    try:
        with torch.random.fork_rng(range(device_count), device_type=device_type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
