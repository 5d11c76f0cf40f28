"""Running one job in its folder. Run as a module, this is the child process that `children.spawn` starts.

A job is one training or one scan, and its `Record` holds its command, its overrides and its config. With the argument
`fork`, this module is instead the fork server: it does the slow imports once, and then forks a child for each job.
"""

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
from typing import Any, NoReturn

from paring.config.defaults import defaults_of
from paring.config.schema import world_size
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
from paring.system.files import write_text


def _own_cores(launch: Launch | None) -> int:
    """Return this rank's share of the machine's cores. Under Slurm, `cores` already gives one task's share."""
    if launch is None or "SLURM_CPUS_PER_TASK" in os.environ:
        return cores()
    return max(cores() // launch.per_node, 1)


def _require_same_export(record: Record, folder: RunFolder) -> None:
    """Refuse an override that would change a finished run's exported file, since that file is already written."""
    written = folder.read_summary()["config"]["export"]
    asked = json.loads(json.dumps(record.config.export))  # through JSON and back, to compare with the summary's
    for key in ("dynamic_axes", "weight_storage", "smallest"):
        if f"export.{key}" in map(key_of, record.overrides) and written.get(key, asked[key]) != asked[key]:
            raise ParingError(f"{folder.path} holds a finished run with another export.{key}; choose a new folder")


def run_job(
    record: Record,
    path: Path,
    *,
    finished_ok: bool = False,
    launch: Launch | None = None,
    trial: Any = None,
    source: Any = None,
) -> None:
    """Run one job in this process, in the folder `path`, or go on with it if it was stopped.

    - `finished_ok` says that the job is one of several, so it is no error if it has finished already.
    - `launch` is this process's place among the ranks of torchrun or srun.
    - `trial` is the `TrialOrder`, if the job is a search's trial.
    - `source` is the `Source` that opens the job's workload. By default the workload is built from the config.
    """
    folder = RunFolder(path)
    record.config = with_ranks(record.config, launch)
    if source and world_size(record.config.trainer) != 1:
        raise ParingError("paring.compress runs on one device; for several, use the command line with model=custom")
    if not record.config.resume and not folder.checkpoint.exists():
        require_files(record.config)
    record.run_id = record.run_id or agent_run_id()  # the run's id in Weights & Biases, if a sweep's agent gives one
    # The first that is set counts: the config's threads, an earlier start's, OMP_NUM_THREADS, or the number of cores.
    record.threads = (
        record.config.threads or record.threads or int(os.environ.get("OMP_NUM_THREADS") or _own_cores(launch))
    )
    with folder.claimed(record):  # locks the folder, and writes the record into it
        if folder.summary.exists():  # only a finished run has a summary
            if finished_ok:
                from paring.run.stages import require_same_data

                require_same_data(record, folder, source)
            elif not record.config.resume:
                raise ParingError(f"{path} holds this run, finished. Choose another hydra.run.dir to repeat it.")
            _require_same_export(record, folder)
            say(f"This run has finished already: see {folder.summary}")
            return
        try:
            # These load torch, which is slow, so they are imported only once there is work to do.
            from paring.run.scan import scan
            from paring.run.stages import train

            SIGNALS.check()  # raises `Interrupted` if a signal has come by now, as during those imports
            if record.command == "train":
                train(record, folder, source, launch, trial)
            else:
                scan(record, folder)
        except BaseException as error:  # whatever has stopped the job, it is raised again
            can_resume = folder.has_progress and not isinstance(error, HopelessError)
            if isinstance(error, Interrupted) or SIGNALS.pending or can_resume:
                say(f"Stopped. To go on: {resume_command(record, path)}")
            raise


def _stop_with_parent(*, at_once: bool) -> None:
    """Wait until the parent closes its end of the standard input, then stop this process.

    With `at_once` the process exits immediately. Otherwise it gets SIGTERM, so that it can save first.

    On Windows the pipe is polled, because a pending read would block any library that inspects the standard input while
    it loads, as NumPy's libraries do.
    """
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        with suppress(OSError):  # once the pipe is closed
            while _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0)):
                time.sleep(0.2)
    else:
        while os.read(0, 1):  # 0 is the standard input, and a read gives nothing once it is closed
            pass
    if at_once:
        os._exit(1)
    if hasattr(signal, "pthread_kill"):
        # This runs in a thread of its own, and it is the main thread that must be interrupted.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    else:  # on Windows, a signal from outside ends a process without running its handler
        signal.raise_signal(signal.SIGTERM)


def cause_of(error: Exception, record: Record) -> str:
    """Return why a job failed, in words that may be stored and shared."""
    cause = str(error) if isinstance(error, ParingError) else f"{type(error).__name__}: {error}"
    for text in private_texts(record.config):  # the config's values that a shared report hides
        cause = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", REDACTED, cause)
    return redact_text(cause)


def _assist_and_exit(record: Record, folder: Path, rank: int, meeting: Path) -> NoReturn:
    """Train as a rank other than 0, then end the process. The ranks find each other through the folder `meeting`."""
    from paring.run.stages import train_as_other_rank
    from paring.run.training.ranks import join_own_ranks

    try:
        status = exit_status(
            lambda: train_as_other_rank(record, RunFolder(folder), join_own_ranks(record, rank, meeting))
        )
    except Exception:  # whatever it is, it must be shown before the abrupt exit
        traceback.print_exc()
        status = 1
    sys.stderr.flush()
    os._exit(status)  # under NCCL, an orderly exit would wait for the other ranks


def _run_job_from_stdin() -> None:
    """Read the job that `spawn` has written to the standard input, as one line of JSON, and run it.

    If these instructions have a "rank", this process only joins another's training as that rank. Otherwise it runs
    the whole job, and writes the cause of any error to the file that they name as "failure".
    """
    line = sys.stdin.readline()
    if not line:  # the parent closed the pipe without sending a job
        sys.exit(1)
    instructions = json.loads(line)
    if "environment" in instructions:  # a forked child has the fork server's environment, so it is sent its own
        os.environ.clear()
        os.environ.update(instructions["environment"])
    os.chdir(instructions["cwd"])
    record = Record.from_stored(instructions["record"])
    folder = Path(instructions["folder"])
    sys.path[:] = instructions["path"]
    import_plugins(record.config.plugins)
    threading.Thread(target=_stop_with_parent, kwargs={"at_once": "rank" in instructions}, daemon=True).start()
    if hasattr(signal, "SIGUSR2"):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's warning signal is for the parent to handle
    if "rank" in instructions:
        _assist_and_exit(record, folder, instructions["rank"], Path(instructions["meeting"]))
    try:
        run_job(record, folder, finished_ok=True, trial=instructions.get("trial"))
    except Exception as error:  # the parent reports any failure, and it is raised again
        with suppress(ParingError):
            write_text(Path(instructions["failure"]), cause_of(error, record))
        raise


def _preload() -> None:
    """Do the slow imports once in the fork server, so that each forked job starts with them done."""
    prepare_process()
    # wandb is left out: its import makes a temporary folder, which the first job to end would remove.
    import torch._dynamo  # noqa: F401

    import paring.run.stages  # noqa: F401
    from paring.targets.backend import backend_of

    # No job's config is known yet, so the backend to warm up is that of the default target.
    backend_of(TARGETS[defaults_of("config")["target"]]).warm_up()


if __name__ == "__main__":
    if sys.argv[1:] == ["fork"]:
        with quiet_libraries():
            _preload()
        fork_for_each_job()  # returns only in a forked child, which then runs its job below
    sys.exit(exit_status(_run_job_from_stdin))
