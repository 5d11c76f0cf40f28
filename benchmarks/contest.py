"""Building contestants side by side, each in a process of its own, and then timing each with the GPU to itself.

Most of a GPU benchmark's time goes on compiling, which needs only the CPU.
"""

import json
import multiprocessing
import os
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from filelock import FileLock

from paring.run.processes.process import prepare_process

Figures = dict[str, float]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Turn:
    """What a contestant gets: a folder for all of them, and the means to wait for the GPU and to report."""

    name: str
    folder: Path
    small: bool
    """Whether to use toy sizes, to check the script."""
    all_built: Any
    has_waited: bool = False

    @property
    def gpu_lock(self) -> FileLock:
        return FileLock(self.folder / "gpu.lock", is_singleton=True)

    def wait_until_all_are_built(self) -> None:
        if not self.has_waited:
            self.has_waited = True
            torch.cuda.empty_cache()
            self.all_built.wait()

    def take(self) -> None:
        """Wait until no other contestant uses the GPU. It is then this one's until its process ends."""
        self.wait_until_all_are_built()
        self.lock = self.gpu_lock
        self.lock.acquire()

    def finish(self, figures: Figures) -> NoReturn:
        """Report the figures, and end the process at once, even from within a training."""
        (self.folder / f"{self.name}.json").write_text(json.dumps(figures))
        print(self.name, figures, flush=True)
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGKILL)
        os._exit(0)


def _compete(contestant: Callable[[Turn], None], turn: Turn) -> None:
    prepare_process()
    try:
        contestant(turn)
    finally:  # the others must not wait for one that has failed
        turn.wait_until_all_are_built()


def hold(contestants: Mapping[str, Callable[[Turn], None]], folder: Path, *, small: bool) -> dict[str, Figures]:
    """Return the figures of each contestant that has finished, by its name."""
    spawning = multiprocessing.get_context("spawn")
    all_built = spawning.Barrier(len(contestants))
    processes = [
        spawning.Process(target=_compete, args=(contestant, Turn(name, folder, small, all_built)))
        for name, contestant in contestants.items()
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    files = {name: folder / f"{name}.json" for name in contestants}
    return {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
