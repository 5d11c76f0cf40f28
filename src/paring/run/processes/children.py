"""Fresh processes for a sweep's jobs and for DDP's other ranks."""

import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import IO, Any

from paring.run.storage.records import Record

_COMMAND = (sys.executable, "-P", "-m", "paring.run.launch")


def _environment(threads: int) -> dict[str, str]:
    """Return this process's environment, with the numerical libraries limited to so many threads."""
    return {**os.environ, **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))}


@cache
def _server(threads: int) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Start the process that imports the libraries once, and forks for each job. It ends with this one."""
    ours, theirs = socket.socketpair()
    # Asking CUDA itself for its devices would make it unusable after a fork.
    environment = _environment(threads) | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    with theirs:
        server = subprocess.Popen(
            [*_COMMAND, "fork"], stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment
        )
    return ours, server


class Forked:
    """A job that the server has forked, with the parts of `Popen` that a sweep uses."""

    def __init__(self, threads: int, output: IO[bytes] | None) -> None:
        if _server(threads)[1].poll() is not None:
            _server.cache_clear()
        orders, to_job = os.pipe()
        self.ending, status = os.pipe()
        streams = [1, 2] if output is None else [output.fileno()] * 2
        socket.send_fds(_server(threads)[0], [b"j"], [orders, *streams, status])
        os.close(orders)
        os.close(status)
        self.stdin = os.fdopen(to_job, "w", encoding="ascii")
        self.status: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        """Return the job's exit status, as `Popen.wait` does."""
        if self.status is None:
            if not select.select([self.ending], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("job", timeout or 0)
            with os.fdopen(self.ending) as stream:
                self.status = int(stream.read() or 1)
        return self.status


def fork_for_each_job() -> None:
    """Be the server. This returns only in a job's process, with its standard streams in place."""
    # Signals to the process group are meant for the jobs.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()
    requests = socket.socket(fileno=os.dup(0))
    # A request holds the job's three standard streams, and a pipe for its exit status.
    while streams := socket.recv_fds(requests, 1, 4)[1]:
        if not os.fork():  # a process that waits for the job, and reports how it ended
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if job := os.fork():
                status = os.waitstatus_to_exitcode(os.waitpid(job, 0)[1])
                os.write(streams[3], str(status).encode())
                os._exit(0)
            for place, stream in enumerate(streams[:3]):
                os.dup2(stream, place)
            for stream in streams:
                os.close(stream)
            return
        for stream in streams:
            os.close(stream)
    os._exit(0)


def spawn(record: Record, folder: Path, *, log: Path | None = None, fork: bool = False, **extra: Any) -> Any:
    """Start a process for `record`, and return it. It stops if its standard input closes.

    The order goes through that pipe, since it may hold credentials. With a `log`, the process prints there. With
    `fork`, it starts on Linux from a process that has done the imports.
    """
    output = None
    if log is not None:
        log.parent.mkdir(parents=True, exist_ok=True)
        output = log.open("ab")
    threads = record.config.threads or record.threads
    environment = _environment(threads)
    order = {"record": vars(record), "folder": str(folder), "path": sys.path, "cwd": os.getcwd(), **extra}
    child: Any
    if fork and sys.platform == "linux":
        child = Forked(threads, output)
        order["environment"] = environment
    else:
        child = subprocess.Popen(
            _COMMAND, stdin=subprocess.PIPE, stdout=output, stderr=output, text=True, env=environment
        )
    if output is not None:
        output.close()
    child.stdin.write(json.dumps(order) + "\n")
    child.stdin.flush()
    return child
