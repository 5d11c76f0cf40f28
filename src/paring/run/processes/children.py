"""Fresh processes for a sweep's jobs and for DDP's other ranks."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from paring.run.storage.records import Record


def spawn(record: Record, folder: Path, *, log: Path | None = None, **extra: Any) -> subprocess.Popen[str]:
    """The order goes through a pipe, since it may hold credentials. The child stops if the pipe closes.

    With a `log`, it prints there.
    """
    if log is not None:
        log.parent.mkdir(parents=True, exist_ok=True)
    output = None if log is None else log.open("ab")
    threads = str(record.config["threads"] or record.threads)
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "paring.run.launch"],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        text=True,
        env={
            **os.environ,
            "OMP_NUM_THREADS": threads,
            "MKL_NUM_THREADS": threads,
            "OPENBLAS_NUM_THREADS": threads,
        },
    )
    if output is not None:
        output.close()
    assert child.stdin is not None
    child.stdin.write(json.dumps({"record": asdict(record), "folder": str(folder), "path": sys.path, **extra}) + "\n")
    child.stdin.flush()
    return child
