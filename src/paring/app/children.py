"""Fresh processes for a sweep's jobs and for DDP's other ranks. Run as a module, this is such a process."""

import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from paring.app.cli import exit_status
from paring.app.records import Record
from paring.app.redaction import redact_text
from paring.errors import ParingError
from paring.files import write_text


def spawn(record: Record, folder: Path, **extra: Any) -> subprocess.Popen[str]:
    """The order goes through a pipe, since it may hold credentials. The child stops if the pipe closes."""
    threads = str(record.config["threads"] or record.threads)
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "paring.app.children"],
        stdin=subprocess.PIPE,
        text=True,
        env={
            **os.environ,
            "OMP_NUM_THREADS": threads,
            "MKL_NUM_THREADS": threads,
            "OPENBLAS_NUM_THREADS": threads,
        },
    )
    assert child.stdin is not None
    child.stdin.write(json.dumps({"record": asdict(record), "folder": str(folder), "path": sys.path, **extra}) + "\n")
    child.stdin.flush()
    return child


def _stop_with_parent(*, at_once: bool) -> None:
    while os.read(0, 1):
        pass
    if at_once:
        os._exit(1)
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    else:  # on Windows, a signal from outside ends a process without running its handler
        signal.raise_signal(signal.SIGTERM)


def _serve() -> None:
    order = json.loads(sys.stdin.readline())
    record, folder = Record.from_stored(order["record"]), Path(order["folder"])
    sys.path[:] = order["path"]
    threading.Thread(target=_stop_with_parent, kwargs={"at_once": "rank" in order}, daemon=True).start()
    if hasattr(signal, "SIGUSR2"):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's warning, on which the parent acts
    if "rank" in order:
        from paring.app.training import assist

        try:
            status = exit_status(lambda: assist(record, folder, order["rank"], Path(order["meeting"])))
        except Exception:
            traceback.print_exc()
            status = 1
        sys.stderr.flush()
        os._exit(status)  # under NCCL, an orderly exit would wait for the other ranks
    from paring.app.launching import run_job

    try:
        run_job(record, folder, in_sweep=True)
    except Exception as error:
        cause = str(error) if isinstance(error, ParingError) else f"{type(error).__name__}: {error}"
        with suppress(ParingError):
            write_text(Path(order["failure"]), redact_text(cause))
        raise


if __name__ == "__main__":
    sys.exit(exit_status(_serve))
