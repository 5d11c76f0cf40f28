"""Running batches in parallel on the CPU, one in each thread, instead of letting torch split every operator."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_BATCHES_AT_ONCE = 32  # this limits how many outputs are held in memory


def _start_worker() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)


def across_threads(work: Callable[[int], Any], batches: range) -> Iterator[Any]:
    """Yield `work(number)` for each number in `batches`. The work runs in threads, without gradients.

    Each result is computed by a single thread, so it does not depend on the number of threads.
    """
    threads = torch.get_num_threads()
    for start in range(0, len(batches), _BATCHES_AT_ONCE):
        try:
            with ThreadPoolExecutor(threads, initializer=_start_worker) as pool:
                results = list(pool.map(work, batches[start : start + _BATCHES_AT_ONCE]))
        finally:
            torch.set_num_threads(threads)  # a worker's setting also reaches every thread that starts later
        yield from results
