"""Starting the job, or the sweep, that a command line asks for."""

import argparse
from dataclasses import replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from paring.config.words import key_of
from paring.errors import ParingError
from paring.recipes.composition import Request, compose, hydra_for, record_of, show_config
from paring.recipes.resumption import resumed, supply_again
from paring.recipes.steps import run_steps
from paring.run.launch import run_job
from paring.run.processes.launchers import Launch, find_launch
from paring.run.storage.commands import paths_to_repeat


def _wanted_ranks(request: Request) -> int:
    own = [o for o in request.overrides if key_of(o) != "resume"]
    with hydra_for(request) as hydra:
        trainer = compose(hydra, replace(request, overrides=own)).trainer
        return int(trainer.num_nodes * (trainer.devices if isinstance(trainer.devices, int) else len(trainer.devices)))


def _follow(request: Request, ranks: Launch) -> None:
    from paring.run.stages import follow

    if (record := ranks.awaited_record()) is None:
        return
    with hydra_for(request) as hydra:
        if missing := supply_again(hydra, request, record.config, paths_to_repeat(record.config)):
            raise ParingError(f"rank 0 sends no code to import and no credentials; give each rank: {' '.join(missing)}")
    follow(ranks, record)


def launch(command: str, args: argparse.Namespace) -> None:
    overrides = [o for o in args.overrides if o.lstrip("+") not in ("experiment=null", "sweeps=null")]
    for key in (key for key in map(key_of, overrides) if key.startswith("search.")):
        raise ParingError(f"{key} is for `paring search`, and would have no effect on `paring {command}`")
    for override in overrides if command == "sensitivity" else ():
        if key_of(override) in ("resize", "shrink", "prune", "quant") and not override.endswith("=none"):
            raise ParingError(
                f"a scan is of the dense model, so {override} would have no effect; see sensitivity.kinds"
            )
    request, keys = Request(command, overrides, args.config_dir, args.config_name), set(map(key_of, overrides))
    if "steps" in keys:
        if command != "train" or args.cfg or args.multirun or keys & {"sweeps", "resume"} or find_launch(lambda: 1):
            raise ParingError("steps= is for one run of `paring train`, with no sweep, resume=, --cfg or torchrun")
        run_steps(request)
        return
    ranks = None if args.cfg else find_launch(lambda: 1 if args.multirun else _wanted_ranks(request))
    if ranks is not None and ranks.rank:
        _follow(request, ranks)
        return
    try:
        _start(request, args, ranks)
    finally:
        if ranks is not None:
            ranks.announce(None)


def _start(request: Request, args: argparse.Namespace, ranks: Launch | None) -> None:
    given = {key_of(override): override.partition("=")[2] for override in request.overrides}
    resuming = given.get("resume", "null") != "null"
    with hydra_for(request) as hydra:
        if args.cfg:
            show_config(hydra, request, args.cfg, resolve=args.resolve)
            return
        multirun = args.multirun or "sweeps" in given
        # On resume the stored config decides, and the overrides are only compared with it.
        own = [o for o in request.overrides if not resuming or key_of(o).startswith(("hydra", "resume"))]
        composed = compose(hydra, replace(request, overrides=own), multirun=multirun)
        HydraConfig.instance().set_config(composed)
        if multirun or composed.hydra.mode == RunMode.MULTIRUN:
            if ranks is not None:
                raise ParingError("a sweep cannot run under torchrun or srun; send its jobs out with hydra/launcher")
            if resuming:
                raise ParingError("resume= is for one run. To continue a sweep, repeat it with its hydra.sweep.dir.")
            from paring.cli.sweep import run_sweep

            folder = Path(str(composed.hydra.sweep.dir)).expanduser().absolute()
            run_sweep(hydra, request, folder, dict(composed.hydra.sweeper.get("params") or {}))
            return
        path = Path(str(composed.hydra.run.dir)).expanduser().absolute()
        if composed.get("resume") is not None:
            record, path = resumed(hydra, request, Path(str(composed.resume)).expanduser().absolute(), path)
        else:
            record = record_of(request, composed, composed.hydra)
    run_job(record, path, launch=ranks)
