"""Starting the job, or the sweep, that a command line asks for."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from paring.app.composing import Request, compose, hydra_for, prepared, record_of
from paring.app.process import SIGNALS, Interrupted, cores
from paring.app.records import Record, key_of
from paring.app.resuming import resume_command, resumed
from paring.app.run_folder import RunFolder
from paring.app.terminal import say
from paring.app.validation import require_files
from paring.errors import HopelessError, ParingError
from paring.tracking.wandb_run import agent_run_id


def run_job(record: Record, path: Path, *, in_sweep: bool = False) -> None:
    """Run one job in this process, or go on with it."""
    folder = RunFolder(path)
    if not record.config["resume"] and not folder.checkpoint.exists():
        require_files(record.config)
    record.run_id = record.run_id or agent_run_id()
    record.threads = record.config["threads"] or record.threads or int(os.environ.get("OMP_NUM_THREADS") or cores())
    with folder.claimed(record):
        if folder.summary.exists():
            if in_sweep:
                from paring.app.training import require_same_data

                require_same_data(record, folder)
            elif not record.config["resume"]:
                raise ParingError(f"{path} holds this run, finished. Choose another hydra.run.dir to repeat it.")
            say(f"This run has finished already: see {folder.summary}")
            return
        try:
            if record.command == "train":
                from paring.app.training import train as work
            else:
                from paring.app.sensitivity import scan as work
            SIGNALS.check()
            work(record, folder)
        except BaseException as error:
            hopeless = isinstance(error, HopelessError)
            if isinstance(error, Interrupted) or SIGNALS.pending or (folder.checkpoint.exists() and not hopeless):
                say(f"Stopped. To go on: {resume_command(record, path)}")
            raise


def launch(command: str, args: argparse.Namespace) -> None:
    overrides = [o for o in args.overrides if o.lstrip("+") not in ("experiment=null", "sweeps=null")]
    request = Request(command, overrides, args.config_dir, args.config_name)
    given = {key_of(override): override.partition("=")[2] for override in request.overrides}
    resuming = given.get("resume", "null") != "null"
    with hydra_for(request) as hydra:
        if args.cfg:
            hydra.show_cfg(
                request.config_name or "config", prepared(hydra, request.overrides), args.cfg, None, args.resolve
            )
            return
        multirun = args.multirun or "sweeps" in given
        # On resume the stored config decides, and the overrides are only compared with it.
        own = [o for o in request.overrides if not resuming or key_of(o).startswith(("hydra", "resume"))]
        composed = compose(hydra, replace(request, overrides=own), multirun=multirun)
        HydraConfig.instance().set_config(composed)
        if multirun or composed.hydra.mode == RunMode.MULTIRUN:
            if resuming:
                raise ParingError("resume= is for one run. To continue a sweep, repeat it with its hydra.sweep.dir.")
            from paring.app.sweeping import run_sweep

            folder = Path(str(composed.hydra.sweep.dir)).expanduser().absolute()
            run_sweep(hydra, request, folder, dict(composed.hydra.sweeper.get("params") or {}))
            return
        path = Path(str(composed.hydra.run.dir)).expanduser().absolute()
        if composed.get("resume") is not None:
            record, path = resumed(hydra, request, Path(str(composed.resume)).expanduser().absolute(), path)
        else:
            record = record_of(request, composed, composed.hydra)
    run_job(record, path)
