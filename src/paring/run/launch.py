"""One job from its record to its folder. Run as a module, this is the process that `spawn` starts."""

import importlib.util
import json
import os
import re
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from paring.config.defaults import defaults_of
from paring.config.validation import import_plugins, require_files
from paring.config.words import key_of
from paring.errors import HopelessError, ParingError
from paring.plugins.registry import TARGETS
from paring.reports.redaction import REDACTED, redact_text
from paring.reports.terminal import say
from paring.reports.wandb_run import agent_run_id
from paring.run.processes.children import fork_for_each_job
from paring.run.processes.launchers import Launch, with_ranks
from paring.run.processes.process import SIGNALS, Interrupted, cores, exit_status, prepare_process, quiet_libraries
from paring.run.storage.commands import resume_command
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record
from paring.run.storage.sharing import private_texts
from paring.system.files import read_mapping, write_text


def _share(launch: Launch | None) -> int:
    """Of this machine's cores. Slurm tells each task its own."""
    return cores() if launch is None or "SLURM_CPUS_PER_TASK" in os.environ else max(cores() // launch.per_node, 1)


def _source(given: Any) -> Any:
    from paring.run.workload import from_config  # which loads torch

    return given or from_config


def _require_same_export(record: Record, folder: RunFolder) -> None:
    """The keys that shape the file may change until it is written."""
    written, asked = read_mapping(folder.summary)["config"]["export"], json.loads(json.dumps(record.config.export))
    for key in ("dynamic_axes", "weight_storage", "smallest"):
        if f"export.{key}" in map(key_of, record.overrides) and written.get(key, asked[key]) != asked[key]:
            raise ParingError(f"{folder.path} holds a finished run with another export.{key}; choose a new folder")


def run_job(
    record: Record,
    path: Path,
    *,
    in_sweep: bool = False,
    launch: Launch | None = None,
    trial: Any = None,
    source: Any = None,
) -> None:
    """Run one job in this process, or go on with it. `source` opens its workload; by default the config does."""
    folder, record.config = RunFolder(path), with_ranks(record.config, launch)
    if source and record.config.trainer.devices not in (1, *([index] for index in range(256))):
        raise ParingError("paring.compress runs on one device; for several, use the command line with model=custom")
    if not record.config.resume and not folder.checkpoint.exists():
        require_files(record.config)
    record.run_id = record.run_id or agent_run_id()
    record.threads = record.config.threads or record.threads or int(os.environ.get("OMP_NUM_THREADS") or _share(launch))
    with folder.claimed(record):
        if folder.summary.exists():
            if in_sweep:
                from paring.run.stages import require_same_data

                require_same_data(record, folder, _source(source))
            elif not record.config.resume:
                raise ParingError(f"{path} holds this run, finished. Choose another hydra.run.dir to repeat it.")
            _require_same_export(record, folder)
            say(f"This run has finished already: see {folder.summary}")
            return
        try:
            if record.command == "train":
                from paring.run.stages import train

                SIGNALS.check()
                train(record, folder, _source(source), launch, trial)
            else:
                from paring.run.scan import scan

                SIGNALS.check()
                scan(record, folder)
        except BaseException as error:
            hopeless = isinstance(error, HopelessError)
            if isinstance(error, Interrupted) or SIGNALS.pending or (folder.has_progress and not hopeless):
                say(f"Stopped. To go on: {resume_command(record, path)}")
            raise


def _stop_with_parent(*, at_once: bool) -> None:
    """The parent holds the other end of the standard input.

    On Windows a pending read of it would block every library that looks at it while loading, as NumPy's do.
    """
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        with suppress(OSError):  # once the pipe is closed
            while _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0)):
                time.sleep(0.2)
    else:
        while os.read(0, 1):
            pass
    if at_once:
        os._exit(1)
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    else:  # on Windows, a signal from outside ends a process without running its handler
        signal.raise_signal(signal.SIGTERM)


def cause_of(error: Exception, record: Record) -> str:
    """Return why a job failed, in words that may be stored and shared."""
    cause = str(error) if isinstance(error, ParingError) else f"{type(error).__name__}: {error}"
    for text in private_texts(record.config):
        cause = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", REDACTED, cause)
    return redact_text(cause)


def _serve() -> None:
    order = json.loads(sys.stdin.readline() or sys.exit(1))
    if "environment" in order:
        os.environ.clear()
        os.environ.update(order["environment"])
    os.chdir(order["cwd"])
    record, folder = Record.from_stored(order["record"]), Path(order["folder"])
    sys.path[:] = order["path"]
    import_plugins(record.config.plugins)
    threading.Thread(target=_stop_with_parent, kwargs={"at_once": "rank" in order}, daemon=True).start()
    if hasattr(signal, "SIGUSR2"):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's warning, on which the parent acts
    if "rank" in order:
        from paring.run.stages import assist

        try:
            status = exit_status(lambda: assist(record, folder, order["rank"], Path(order["meeting"])))
        except Exception:
            traceback.print_exc()
            status = 1
        sys.stderr.flush()
        os._exit(status)  # under NCCL, an orderly exit would wait for the other ranks

    try:
        run_job(record, folder, in_sweep=True, trial=order.get("trial"))
    except Exception as error:
        with suppress(ParingError):
            write_text(Path(order["failure"]), cause_of(error, record))
        raise


def _preload() -> None:
    """Do once what every job would do."""
    prepare_process()
    # Not wandb: its import makes a temporary folder, which the first job to end would remove.
    for name in ("paring.run.stages", "torch._dynamo"):
        importlib.import_module(name)
    from paring.targets.backend import backend_of

    backend_of(TARGETS[defaults_of("config")["target"]]).warm_up()


if __name__ == "__main__":
    if sys.argv[1:] == ["fork"]:
        with quiet_libraries():
            _preload()
        fork_for_each_job()
    sys.exit(exit_status(_serve))
