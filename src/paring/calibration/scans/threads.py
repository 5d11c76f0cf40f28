"""Giving each of torch's threads whole batches, rather than a slice of every operator."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def _start_worker() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)


def across_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map `work` over the items in threads, without gradients.

    One thread computes each result, so it does not depend on how many there are.
    """
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=_start_worker) as pool:
            return list(pool.map(work, items))
    finally:
        torch.set_num_threads(threads)  # a worker's setting also reaches every thread that starts later
