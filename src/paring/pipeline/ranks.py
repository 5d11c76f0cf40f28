"""Starting and joining the ranks of a DDP fit on one machine. This process stays rank 0."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from paring.data.batches import WHOLE, Shard
from paring.errors import ParingError
from paring.pipeline.trainer import main_device, world_size
from paring.runs.children import spawn
from paring.runs.records import Record
from paring.runs.terminal import fail

_GRACE_SECONDS = 60  # for a checkpoint that is being written


@contextmanager
def joined(record: Record, rank: int, meeting: Path) -> Iterator[Shard]:
    """Join the process group. The ranks meet through a file, so parallel jobs cannot clash over a port."""
    settings = record.config["trainer"]
    world, threads = world_size(settings), torch.get_num_threads()
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    (meeting / f"ready{rank}").touch()
    backend = "nccl" if main_device(settings).type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, (meeting / "store").as_uri(), rank=rank, world_size=world)
    torch.set_num_threads(max(record.threads // world, 1))
    try:
        yield Shard(rank, world)
    except BaseException:
        if backend == "nccl":  # whose orderly end waits for ranks that may never come
            torch.distributed.distributed_c10d._abort_process_group()
        raise
    finally:
        torch.set_num_threads(threads)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def _watch(children: Sequence[subprocess.Popen[str]], over: threading.Event) -> None:
    """NCCL leaves this rank in a collective until its time-out, half an hour after another rank has died."""
    while not over.wait(0.5):
        if any(child.poll() for child in children) and not over.wait(_GRACE_SECONDS):
            fail("another rank stopped, and this one is stuck waiting for it. The last checkpoint is whole.")
            os._exit(1)


@contextmanager
def ranks(record: Record, folder: Path) -> Iterator[Shard]:
    """Start the other ranks afresh for this fit, and leave none behind."""
    world = world_size(record.config["trainer"])
    if world == 1:
        yield WHOLE
        return
    with tempfile.TemporaryDirectory() as meeting:
        children = [spawn(record, folder, rank=rank, meeting=meeting) for rank in range(1, world)]
        over = threading.Event()
        threading.Thread(target=_watch, args=(children, over), daemon=True).start()
        try:
            while len(list(Path(meeting).glob("ready*"))) < world - 1:
                if any(child.poll() is not None for child in children):
                    raise ParingError("another rank failed to start; its message is above")
                time.sleep(0.05)
            with joined(record, 0, Path(meeting)) as shard:
                yield shard
        except RuntimeError as error:
            with suppress(subprocess.TimeoutExpired):
                children[0].wait(2)
            if any(child.poll() for child in children):
                raise ParingError("another rank stopped; any message of its own is above") from error
            raise
        finally:
            over.set()
            for child in children:
                child.kill()
                child.communicate()
