"""Keeping an accelerator busy: batches are prepared in other processes, and copied to it from pinned memory."""

import atexit
import itertools
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from paring.errors import ParingError
from paring.graph.trees import map_tensors

_GPU_SHARE_FOR_IMAGES = 0.1  # of a GPU's free memory; the default `data.memory_mb` fits on a card of 24 GB


def reading_threads(workers: int | None) -> int:
    """Return how many threads read images.

    That is `workers`. If it is None, the number of torch's own threads is used, but at least 2 and at most 8.

    The training batches of an accelerator do not use these threads, since `Workers` prepares them.
    """
    return workers if workers is not None else max(min(torch.get_num_threads(), 8), 2)


def sent(batch: Any, device: torch.device) -> Any:
    """Return the batch on the device. A copy to a GPU is made from pinned memory, so the CPU does not wait for it."""

    def send(_: object, x: Tensor) -> Tensor:
        pinned = x.pin_memory() if device.type == "cuda" and x.is_cpu else x
        return pinned.to(device, non_blocking=device.type == "cuda")

    return map_tensors(send, batch)


def fits_on(device: torch.device, images: Tensor) -> bool:
    """Return whether the images can stay on a GPU and leave it nearly all its memory for training."""
    if device.type != "cuda":
        return False
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return images.nbytes <= _GPU_SHARE_FOR_IMAGES * free_bytes


def _leave_signals_to_the_trainer(_worker_id: int) -> None:
    """Make a worker process ignore the signals that stop a job.

    A scheduler such as Slurm signals every process of a job. The training may still need another batch before it can
    save its checkpoint and stop, so the workers must stay alive.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


class Workers(Dataset[Any]):
    """Processes that prepare the batches of a whole training. They share the data by forking, so they need Linux.

    They start once, and prepare the next epoch's batches while the finished epoch is validated and saved. On other
    systems, the main process prepares the batches.

    `prepare` makes a batch from its epoch and its index in that epoch. `per_epoch` is the number of batches in an
    epoch, and `count` is the number of processes, which `data.workers` sets.

    The batches are numbered across the epochs. This object serves its own DataLoader both as the data set, which makes
    the batch of a number, and as the sampler, which counts up from `next_number` for ever.
    """

    def __init__(
        self, prepare: Callable[[int, int], Any], per_epoch: int, device: torch.device, count: int | None
    ) -> None:
        self.prepare = prepare
        self.per_epoch = per_epoch
        self.device = device
        if sys.platform != "linux":
            count = 0  # the DataLoader then works in the main process
        elif count is None:
            count = max(torch.get_num_threads() - 1, 1)  # one core is left for the main process
        self.loader: Iterable[Any] = DataLoader(
            self,
            batch_size=None,  # each item is a whole batch already
            sampler=self,
            collate_fn=lambda batch: batch,  # the default would turn tuples into lists
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or the loader would draw from the training's global generator
            num_workers=count,
            persistent_workers=count > 0,
            multiprocessing_context="fork" if count else None,
            worker_init_fn=_leave_signals_to_the_trainer,
        )
        self.next_number = -1  # no batch has been asked for yet
        atexit.register(self.stop)  # the workers ignore SIGTERM, so Python would wait for them for ever at exit

    def __getitem__(self, number: int) -> Any:  # this runs in a worker process
        try:
            return self.prepare(*divmod(number, self.per_epoch))  # the epoch, and the index within it
        except ParingError as error:
            # The method `epoch` raises it. Raised here, the DataLoader would add a traceback to its message.
            return error

    def __iter__(self) -> Iterator[int]:
        return itertools.count(self.next_number)

    def epoch(self, epoch: int, start: int) -> Iterator[Any]:
        """Yield the epoch's batches on the device, from the one with the index `start`."""
        for number in range(epoch * self.per_epoch + start, (epoch + 1) * self.per_epoch):
            if number != self.next_number:  # at the start, or after a jump, the workers must begin at this batch
                self.next_number = number
                self.batches = iter(self.loader)
            batch = next(self.batches)
            self.next_number += 1
            if isinstance(batch, ParingError):
                raise batch
            yield sent(batch, self.device)

    def stop(self) -> None:
        """End the processes, which torch does when the last reference to their loader is gone."""
        atexit.unregister(self.stop)
        self.loader = ()
        self.batches = iter(())
