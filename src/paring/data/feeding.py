"""Keeping an accelerator busy: batches are prepared in other processes, and cross from pinned memory."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from paring.errors import ParingError
from paring.trees import map_tensors


def reading_threads(workers: int | None) -> int:
    """For `data.workers`, outside the training of an accelerator."""
    return workers if workers is not None else max(min(torch.get_num_threads(), 8), 2)


def sent(batch: Any, device: torch.device) -> Any:
    def send(_: object, x: Tensor) -> Tensor:
        pinned = x.pin_memory() if device.type == "cuda" and x.is_cpu else x
        return pinned.to(device, non_blocking=device.type == "cuda")

    return map_tensors(send, batch)


class _Prepared(Dataset[Any]):
    def __init__(self, prepare: Callable[[int], Any]) -> None:
        self.prepare = prepare

    def __getitem__(self, index: int) -> Any:
        try:
            return self.prepare(index)
        except ParingError as error:  # which the loader would raise again with a traceback in its message
            return error


def _leave_signals_to_the_trainer(_: int) -> None:
    """A scheduler signals every process of a job, and the training still needs a batch to reach its checkpoint."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def fed(prepare: Callable[[int], Any], indices: Sequence[int], device: torch.device, workers: int) -> Iterator[Any]:
    """`prepare` of each index, in order and on `device`. Workers share the data by forking, so they need Linux."""
    options: dict[str, Any] = {"multiprocessing_context": "fork", "worker_init_fn": _leave_signals_to_the_trainer}
    forks = workers > 0 and sys.platform == "linux"
    loader = DataLoader(
        _Prepared(prepare),
        batch_size=None,
        sampler=indices,
        collate_fn=lambda batch: batch,
        num_workers=workers if forks else 0,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or it would draw from the training's
        **(options if forks else {}),
    )
    for batch in loader:
        if isinstance(batch, ParingError):
            raise batch
        yield sent(batch, device)
