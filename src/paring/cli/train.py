"""Starting the job, or the sweep, that a command line asks for.

Under torchrun or srun, several processes run the same command line, and each is called a rank. Rank 0 prepares the job
and sends its record, which holds the config, to the others. A `Request` is the parsed command line. Its `overrides` are
the KEY=VALUE words, and its `typed` maps each of their keys to its value, as text.
"""

import argparse
from dataclasses import replace

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from paring.config.schema import world_size
from paring.config.words import key_of, without
from paring.errors import ParingError
from paring.recipes.composition import Request, compose, folder_of, hydra_for, record_of, show_config
from paring.recipes.resumption import resumed, supply_again
from paring.recipes.steps import run_steps
from paring.run.launch import run_job
from paring.run.processes.launchers import Launch, find_launch
from paring.run.storage.commands import paths_to_repeat
from paring.system.files import absolute_path


def _wanted_ranks(request: Request) -> int:
    """Return the number of ranks, over all machines, that the command line asks for."""
    with hydra_for(request) as hydra:
        trainer = compose(hydra, replace(request, overrides=without(request.overrides, "resume"))).trainer
        return int(trainer.num_nodes * world_size(trainer))  # `world_size` counts one machine's ranks


def _train_as_other_rank(request: Request, place: Launch) -> None:
    """Train as a rank other than 0, with the record that rank 0 sends.

    That record holds no code to import and no credentials, so they are filled in from this rank's command line.
    """
    from paring.run.stages import train_as_launched_rank  # imported late, since it loads torch

    record = place.awaited_record()
    if record is None:  # rank 0 has ended without needing the other ranks
        return
    with hydra_for(request) as hydra:
        # `paths_to_repeat` finds those keys. `supply_again` sets them in place, and returns the overrides it lacks.
        if missing := supply_again(hydra, request, record.config, paths_to_repeat(record.config)):
            raise ParingError(f"rank 0 sends no code to import and no credentials; give each rank: {' '.join(missing)}")
    train_as_launched_rank(place, record)


def _require_effect(request: Request) -> None:
    """Refuse an override that this command would ignore."""
    for key, value in request.typed.items():
        if key.startswith("search."):
            raise ParingError(f"{key} is for `paring search`, and would have no effect on `paring {request.command}`")
        if request.command == "sensitivity" and key in ("resize", "shrink", "prune", "quant") and value != "none":
            raise ParingError(
                f"a scan is of the dense model, so {key}={value} would have no effect; see sensitivity.kinds"
            )


def train_command(command: str, args: argparse.Namespace) -> None:
    """Run `paring train` or `paring sensitivity`: as steps, as one rank among several, as a sweep or as one job."""
    # An override that chooses no experiment or no sweep is the same as none at all.
    overrides = [word for word in args.overrides if word.lstrip("+") not in ("experiment=null", "sweeps=null")]
    request = Request(command, overrides, args.config_dir, args.config_name)
    _require_effect(request)
    keys = request.typed.keys()
    if "steps" in keys:  # a chain of runs, of which each starts from the result of the one before
        has_other_mode = args.cfg or args.multirun or keys & {"sweeps", "resume"}
        # `find_launch` returns None for a process that runs alone.
        if command != "train" or has_other_mode or find_launch(wanted_ranks=lambda: 1):
            raise ParingError("steps= is for one run of `paring train`, with no sweep, resume=, --cfg or torchrun")
        run_steps(request)
        return
    if args.cfg:  # `--cfg` asks only to see the config
        show_config(request, args.cfg, resolve=args.resolve)
        return
    place = find_launch(lambda: 1 if args.multirun else _wanted_ranks(request))
    if place and place.rank:  # this process is one of several, and not rank 0
        _train_as_other_rank(request, place)
        return
    try:
        _run_job_or_sweep(request, place, multirun=args.multirun or "sweeps" in keys)
    finally:
        if place:
            # This lets the other ranks exit, if the job has not called them to train.
            place.announce(None)


def _run_job_or_sweep(request: Request, place: Launch | None, *, multirun: bool) -> None:
    """Compose the config, and run the job or the sweep that it describes.

    `place` is this process's place among the ranks of torchrun or srun, or None if it runs alone.
    """
    resuming = request.typed.get("resume", "null") != "null"
    with hydra_for(request) as hydra:
        # On resume the stored config decides, and the overrides are only compared with it.
        to_compose = [
            word for word in request.overrides if not resuming or key_of(word).startswith(("hydra", "resume"))
        ]
        composed = compose(hydra, replace(request, overrides=to_compose), multirun=multirun)
        HydraConfig.instance().set_config(composed)  # as @hydra.main does, so that ${hydra:...} can be resolved
        if multirun or composed.hydra.mode == RunMode.MULTIRUN:
            if place:
                raise ParingError("a sweep cannot run under torchrun or srun; send its jobs out with hydra/launcher")
            if resuming:
                raise ParingError("resume= is for one run. To continue a sweep, repeat it with its hydra.sweep.dir.")
            from paring.cli.sweep import run_sweep

            sweep_folder = absolute_path(composed.hydra.sweep.dir)
            run_sweep(hydra, request, sweep_folder, dict(composed.hydra.sweeper.get("params") or {}))
            return
        run_folder = folder_of(composed)
        if composed.get("resume") is not None:
            record, run_folder = resumed(hydra, request, absolute_path(composed.resume), run_folder)
        else:
            record = record_of(request, composed, composed.hydra)
    run_job(record, run_folder, launch=place)
