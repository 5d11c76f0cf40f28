"""Starting and joining the processes of a distributed (DDP) training, which are called ranks.

A `Shard` says which rank a process is, and how many there are, which is called the world. A `Record` holds the run's
config and its number of threads.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from paring.config.schema import world_size
from paring.data.batches import WHOLE, Shard
from paring.errors import ParingError
from paring.graph.devices import main_device
from paring.reports.terminal import fail
from paring.run.processes.children import spawn
from paring.run.processes.launchers import Launch
from paring.run.storage.records import Record
from paring.system.files import write_bytes

_GRACE_SECONDS = 60  # how long rank 0 may go on after another rank has failed, since it may be writing a checkpoint


@contextmanager
def _process_group(record: Record, shard: Shard, threads: int, **rendezvous: Any) -> Iterator[Shard]:
    """Join torch's process group on this rank's device, and leave it when the block ends.

    `rendezvous` holds the keyword of `init_process_group` that says how the ranks find each other.
    """
    settings = record.config.trainer
    threads_before = torch.get_num_threads()
    backend = "nccl" if main_device(settings).type == "cuda" else "gloo"
    if backend == "nccl":
        local_rank = shard.rank % shard.per_node
        torch.cuda.set_device(settings.devices[local_rank] if isinstance(settings.devices, list) else local_rank)
    torch.distributed.init_process_group(backend, rank=shard.rank, world_size=shard.world, **rendezvous)
    torch.set_num_threads(threads)
    try:
        yield shard
    except BaseException:  # whatever has stopped this rank, it is raised again
        if backend == "nccl":  # an orderly shutdown of NCCL would wait for ranks that may never come
            torch.distributed.distributed_c10d._abort_process_group()
        raise
    finally:
        torch.set_num_threads(threads_before)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def join_own_ranks(record: Record, rank: int, meeting: Path) -> AbstractContextManager[Shard]:
    """Return a context that joins the other ranks which Paring has started on this machine.

    They meet through a file in the folder `meeting`, so parallel jobs cannot clash over a port.
    """
    world = world_size(record.config.trainer)
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the ranks talk over the loopback interface
    (meeting / f"ready{rank}").touch()  # `ranks` waits for this file from each rank that it has started
    address = (meeting / "store").as_uri()
    return _process_group(record, Shard(rank, world), threads=max(record.threads // world, 1), init_method=address)


@contextmanager
def join_launched_ranks(launch: Launch, record: Record, checkpoint: Path) -> Iterator[Shard]:
    """Join the ranks that torchrun or srun has started.

    Rank 0 sends its `checkpoint` to the others, which write it to their own path, so they need no shared file system.
    """
    if launch.rank == 0:
        launch.announce(record)  # sends the record to the other ranks
    shard = Shard(launch.rank, launch.world, nodes=launch.world // launch.per_node)
    try:
        with _process_group(record, shard, record.threads, store=launch.store):
            content = [checkpoint.read_bytes() if shard.rank == 0 else b""]
            torch.distributed.broadcast_object_list(content)
            if shard.rank != 0:
                write_bytes(checkpoint, content.pop())
            yield shard
    except RuntimeError as error:
        # Gloo reports a lost connection as a plain `RuntimeError`.
        if not isinstance(error, torch.distributed.DistError) and "gloo" not in str(error):
            raise
        raise ParingError("another rank stopped; any message of its own is in its output") from error


def _watch(children: Sequence[subprocess.Popen[str]], training_ended: threading.Event) -> None:
    """End this process if another rank has failed and the training does not end soon afterwards.

    Without this watch, NCCL would keep this rank waiting for the dead one until its time-out of half an hour.
    """
    while not training_ended.wait(0.5):
        # `poll` gives None while a child runs, and then its exit code. So it is true only for a child that has failed.
        if any(child.poll() for child in children) and not training_ended.wait(_GRACE_SECONDS):
            # `fail` only prints. `sys.exit` would end no more than this thread.
            fail("another rank stopped, and this one is stuck waiting for it. The last checkpoint is whole.")
            os._exit(1)


@contextmanager
def ranks(record: Record, folder: Path) -> Iterator[Shard]:
    """Start the other ranks for one fit, yield rank 0's shard, and kill those ranks afterwards."""
    world = world_size(record.config.trainer)
    if world == 1:
        yield WHOLE  # the shard of a process that trains alone
        return
    with tempfile.TemporaryDirectory() as meeting:
        children = [spawn(record, folder, rank=rank, meeting=meeting) for rank in range(1, world)]
        training_ended = threading.Event()
        threading.Thread(target=_watch, args=(children, training_ended), daemon=True).start()
        try:
            while len(list(Path(meeting).glob("ready*"))) < world - 1:
                if any(child.poll() is not None for child in children):
                    raise ParingError("another rank failed to start; its message is above")
                time.sleep(0.05)
            with join_own_ranks(record, 0, Path(meeting)) as shard:
                yield shard
        except RuntimeError as error:
            # If another rank's failure caused this error, that rank may need a moment to exit.
            with suppress(subprocess.TimeoutExpired):
                children[0].wait(timeout=2)
            if any(child.poll() for child in children):
                raise ParingError("another rank stopped; any message of its own is above") from error
            raise
        finally:
            training_ended.set()
            for child in children:
                child.kill()
                child.communicate()  # waits for it to exit, and closes its pipes
