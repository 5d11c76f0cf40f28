"""Starting fresh processes for a sweep's jobs and for DDP's other ranks.

Importing torch is slow. So on Linux a job can be forked from the "fork server", a process that has done the imports.
"""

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

_COMMAND = (sys.executable, "-P", "-m", "paring.run.launch")  # -P keeps the working folder off `sys.path`


def _environment(threads: int) -> dict[str, str]:
    """Return this process's environment, with the numerical libraries limited to `threads` threads."""
    return {**os.environ, **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))}


@cache
def _server(threads: int) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Start the fork server, and return a socket to it and its process.

    The server imports the libraries once, and then forks for each job. It exits when this process does.
    """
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

    status: int | None = None  # the exit status, once the job has ended

    def __init__(self, threads: int, output: IO[bytes] | None) -> None:
        """Ask the server to fork a job, which prints to `output`, or with None to this process's own streams."""
        connection, server = _server(threads)
        if server.poll() is not None:  # the server has died, so start another
            _server.cache_clear()
            connection, _ = _server(threads)
        job_stdin, to_job = os.pipe()
        self.status_reader, status_writer = os.pipe()
        stdout_and_stderr = [1, 2] if output is None else [output.fileno()] * 2
        # Only the descriptors matter, but they cannot be sent without a byte of data.
        socket.send_fds(connection, [b"j"], [job_stdin, *stdout_and_stderr, status_writer])
        os.close(job_stdin)
        os.close(status_writer)
        self.stdin = os.fdopen(to_job, "w", encoding="ascii")

    def wait(self, timeout: float | None = None) -> int:
        """Return the job's exit status, as `Popen.wait` does."""
        if self.status is None:
            if not select.select([self.status_reader], [], [], timeout)[0]:  # the pipe had nothing to read in time
                raise subprocess.TimeoutExpired("job", timeout or 0)
            with os.fdopen(self.status_reader) as stream:
                self.status = int(stream.read() or 1)  # a pipe that closes without a status counts as a failure
        return self.status


def _fork_watched_job(status_writer: int) -> None:
    """Fork the job's process, and return only in that process.

    The calling process stays behind as the job's watcher. It waits for the job to end, writes the job's exit status to
    the pipe `status_writer`, and exits.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # while this signal is ignored, a child's exit status is thrown away
    job_pid = os.fork()
    if job_pid == 0:
        return
    status = os.waitstatus_to_exitcode(os.waitpid(job_pid, 0)[1])
    os.write(status_writer, str(status).encode())
    os._exit(0)


def fork_for_each_job() -> None:
    """Run the fork server's loop. This returns only in a forked job, whose standard streams are then in place.

    For each request the server forks a watcher, which forks the job. So the server itself never waits for a job.
    """
    # Signals to the process group are meant for the jobs. Ignoring SIGCHLD lets the system clear away ended children.
    for name in ("SIGINT", "SIGTERM", "SIGUSR2", "SIGCHLD"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    gc.freeze()  # the collector then leaves the imported objects alone, so the jobs go on sharing their memory
    requests = socket.socket(fileno=os.dup(0))  # the server's standard input is the socket from `_server`
    # A request holds the job's three standard streams, and a pipe for its exit status. `recv_fds` returns these
    # descriptors as its second item, which is empty once the socket is closed.
    while streams := socket.recv_fds(requests, bufsize=1, maxfds=4)[1]:
        *standard_streams, status_writer = streams
        if os.fork() == 0:  # this is the watcher
            requests.close()
            _fork_watched_job(status_writer)  # only the job returns from this
            for descriptor, stream in enumerate(standard_streams):
                os.dup2(stream, descriptor)
            for stream in streams:
                os.close(stream)
            return
        for stream in streams:  # the server closes its own copies, and waits for the next request
            os.close(stream)
    os._exit(0)


def spawn(record: Record, folder: Path, *, log: Path | None = None, fork: bool = False, **extra: Any) -> Any:
    """Start a child process that makes a run in `folder`, and return it as a `Popen` or a `Forked`.

    `record` holds the run's settings. It is sent, with any `extra` values, through the child's standard input, since it
    may hold credentials. The child stops when that pipe is closed. With a `log`, the child prints to that file. With
    `fork`, and on Linux, it is forked from a server that has already done the slow imports.

    For a whole job, `extra` has `failure`, the file in which the child says why it failed, and may have `trial`, the
    limits of a search's trial. For a rank of DDP, it has the `rank`, and the folder `meeting` in which the ranks meet.
    """
    output = None
    if log:
        log.parent.mkdir(parents=True, exist_ok=True)
        output = log.open("ab")
    threads = record.config.threads or record.threads
    environment = _environment(threads)
    instructions = {"record": vars(record), "folder": str(folder), "path": sys.path, "cwd": os.getcwd(), **extra}
    child: Any
    if fork and sys.platform == "linux":
        child = Forked(threads, output)
        instructions["environment"] = environment
    else:
        child = subprocess.Popen(
            _COMMAND, stdin=subprocess.PIPE, stdout=output, stderr=output, text=True, env=environment
        )
    if output:
        output.close()
    child.stdin.write(json.dumps(instructions) + "\n")
    child.stdin.flush()
    return child
