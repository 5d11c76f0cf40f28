"""What a sweep and a search share: running a job in a process of its own, under any of Hydra's launchers.

This file also divides the cores among the jobs, and removes credentials from the config that Hydra saves.
"""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from paring.errors import ParingError, first_line
from paring.records.searches import TIME_RAN_OUT
from paring.run.processes.children import spawn
from paring.run.processes.process import Interrupted, cores
from paring.run.storage.records import Record
from paring.run.storage.sharing import redacted_dump
from paring.system.files import read_text, write_text
from paring.system.manifest import Manifest

# A job that one of these signals has stopped exits with 128 plus the signal's number, as is usual in a shell.
_STOP_STATUSES = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_REQUEUE_SECONDS = 150  # how long a stopped job waits for the scheduler to requeue it


def jobs_at_once(launcher: Any) -> int:
    """Return how many jobs the launcher runs side by side.

    In joblib's `n_jobs`, -1 means one job for each core, -2 one fewer, and so on.
    """
    count = int(launcher.get("n_jobs", 1))
    return count if count > 0 else max(cores() + 1 + count, 1)


def share_of_cores(launcher: Any) -> int:
    """Return how many threads one job may use."""
    if "n_jobs" in launcher:  # joblib's launcher, whose jobs share this machine
        return max(cores() // jobs_at_once(launcher), 1)
    if "cpus_per_task" in launcher:  # submitit's launcher
        return int(launcher.cpus_per_task or 1)
    return int(os.environ.get("OMP_NUM_THREADS") or cores())


def run_apart(record: Record, folder: Path, deadline: float | None = None, **extra: Any) -> str | None:
    """Run a job in a process of its own. Return why it failed, or None if it succeeded.

    The job is stopped when `time.time()` reaches `deadline`. `spawn` passes the `extra` keywords on to the job.
    """
    under_submitit = "SUBMITIT_EXECUTOR" in os.environ
    with tempfile.TemporaryDirectory() as scratch:
        failure = Path(scratch, "failure.txt")  # if the job fails, it writes the reason here
        child = spawn(record, folder, fork=not under_submitit, failure=str(failure), **extra)
        try:
            status = child.wait(None if deadline is None else max(deadline - time.time(), 0))
            if status in _STOP_STATUSES and under_submitit:
                # If this returned, submitit would count the job as done. So wait for the scheduler's next signal, which
                # requeues the job or ends it.
                time.sleep(_REQUEUE_SECONDS)
        except subprocess.TimeoutExpired:
            return TIME_RAN_OUT  # the message that the time ran out
        finally:
            child.stdin.close()  # this tells a job that is still running to save its progress and stop
            child.wait()
        cause = read_text(failure) if failure.exists() else None
    if status in _STOP_STATUSES:
        raise Interrupted(status - 128)  # the signal's number
    if status < 0:  # a process that a signal has killed reports minus that signal's number
        return cause or f"it was killed by {signal.Signals(-status).name}"
    if status > 0:
        return cause or f"it exited with status {status}"
    return None


def launcher_failure(error: Exception) -> str | None:
    """Return a message for an error of the launcher itself, and None for any other."""
    is_from_launcher = type(error).__module__.startswith(("submitit", "joblib"))
    return f"the launcher failed: {first_line(error)}" if is_from_launcher else None


def remove_credentials(dump: Path) -> None:
    """Redact `dump`, the copy of the config that Hydra writes just before the first job.

    The file is first added to its folder's manifest, so from then on it counts as one that Paring wrote.
    """
    with suppress(OSError, yaml.YAMLError, ParingError):
        Manifest(dump.parent).adopt([dump.name])
        write_text(dump, yaml.safe_dump(redacted_dump(yaml.safe_load(read_text(dump)))))
