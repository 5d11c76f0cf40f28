"""`paring search`."""

import argparse
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from paring.cli.composition import Request, compose, hydra_for, plain_values, prepared, record_of
from paring.cli.hydra_internals import Hydra
from paring.cli.jobs import LATE, jobs_at_once, launcher_failure, remove_credentials, run_apart, share_of_cores
from paring.config.language import is_language
from paring.config.validation import require_files
from paring.errors import ParingError, not_among
from paring.registry import METHODS
from paring.runs.commands import path_override, quoted
from paring.runs.folder import locked
from paring.runs.records import Record, key_of
from paring.runs.redaction import REDACTED, redact_override
from paring.search.recipes import Space, fixed_keys, users_methods
from paring.search_files import NAME, read_search

_NEVER_STORED = re.compile(rf"_target_|trust_remote_code|^[+~]*(plugins|hydra)|score|\$\{{|{re.escape(REDACTED)}")


def _stored_overrides(folder: Path, typed: Sequence[str]) -> list[str]:
    """A stored search never supplies code to import, or credentials."""
    if not (folder / NAME).is_file():
        raise ParingError(f"resume={folder} is not a search's folder")
    given, stored = set(map(key_of, typed)), read_search(folder / NAME)["record"].get("overrides", [])
    return [word for word in map(str, stored) if key_of(word) not in given and not _NEVER_STORED.search(word)]


def _methods(record: Record, fixed: set[str]) -> list[str]:
    listed = record.config["search"]["methods"]
    known = [f"{group}/{kind}" for group, kinds in METHODS.items() for kind in kinds]
    for name in (name for name in listed or () if name not in known):
        raise ParingError(not_among(f"search.methods: {name} is not a method", name, known))
    methods = users_methods() if listed is None else [name.replace("/", "=") for name in listed]
    return [method for method in methods if key_of(method) not in fixed]


def _job(jobs: Sequence[Any], dump: Path, _: object) -> tuple[str | None, float]:
    remove_credentials(dump)
    job, began = jobs[int(HydraConfig.get().job.num)], time.time()
    log = job.folder / "output.txt" if job.quiet else None
    return run_apart(job.record, job.folder, job.deadline, trial=job.order, log=log), time.time() - began


def _launch(hydra: Hydra, request: Request, folder: Path, jobs: Sequence[Any]) -> list[tuple[str | None, float]]:
    """One multirun, whose jobs are these."""
    own = [word for word in request.overrides if not key_of(word).startswith(("hydra.run", "hydra.sweep.", "search."))]
    scratch, counter = folder / ".launcher", ",".join(str(number + 1) for number in range(len(jobs)))
    sweep = [f"++search.trials={counter}", f"hydra.sweep.dir={quoted(str(scratch))}", "hydra.sweep.subdir=."]
    try:
        work = partial(_job, jobs, scratch / "multirun.yaml")
        batches = hydra.multirun(request.config_name or "config", work, [*prepared(hydra, own), *sweep], False)
    except Exception as error:
        if (failure := launcher_failure(error)) is None:
            raise
        return [(failure, 0.0)] * len(jobs)
    finally:
        remove_credentials(scratch / "multirun.yaml")
    return [job.return_value for batch in batches for job in batch]


def _require_searchable(record: Record) -> None:
    config = record.config
    if is_language(config):
        raise ParingError("a search does not take a language model; sweep its methods with paring train -m")
    if config["start"] is not None:
        raise ParingError("a search begins from a dense model, so it takes weights= but not start=")
    if config["target"] == "tensorrt" and config["search"]["goal"] == "latency":
        raise ParingError("search.goal=latency needs a target that runs here, which tensorrt does not")
    require_files(config)


def search_command(args: argparse.Namespace) -> None:
    typed = {key_of(word): word.partition("=")[2].strip("'\"") for word in args.overrides}
    words = [word for word in args.overrides if key_of(word) != "resume"]
    if typed.get("resume", "null") != "null":
        folder = Path(typed["resume"]).expanduser().absolute()
        words = [*_stored_overrides(folder, words), *(word for word in words if key_of(word) != "hydra.run.dir")]
        words.append(path_override("hydra.run.dir", folder))
    if "sweeps" in typed:
        raise ParingError("a search chooses its own trials, so it takes no sweeps=")
    request = Request("search", words, args.config_dir, args.config_name)
    with hydra_for(request) as hydra:
        if args.cfg:
            hydra.show_cfg(request.config_name or "config", prepared(hydra, words), args.cfg, None, args.resolve)
            return
        composed = compose(hydra, request)
        HydraConfig.instance().set_config(composed)
        record, launcher = record_of(request, composed, composed.hydra), composed.hydra.launcher
        _require_searchable(record)
        fixed, path = fixed_keys(plain_values(composed), words), Path(composed.hydra.run.dir).expanduser().absolute()
        methods, record.threads = _methods(record, fixed), record.config["threads"] or share_of_cores(launcher)
        base = [word for word in words if not key_of(word).startswith(("hydra", "search.", "threads"))]

        def record_for(overrides: Sequence[str]) -> Record:
            wanted = replace(request, command="train", overrides=[*base, f"threads={record.threads}", *overrides])
            trial = record_of(wanted, config := compose(hydra, wanted), config.hydra)
            return replace(trial, group=path.name, threads=record.threads)

        from paring.search.ledger import Ledger
        from paring.search.loop import Launcher, Loop, Outcome

        def run(jobs: Sequence[Any]) -> list[Outcome]:
            return [Outcome(error, seconds, error == LATE) for error, seconds in _launch(hydra, request, path, jobs)]

        shown = [redact_override(word) for word in words if key_of(word) != "hydra.run.dir"]
        command = shlex.join(["paring", "search", *request.flags, *shown, path_override("hydra.run.dir", path)])
        slots = record.config["search"]["parallel"] or jobs_at_once(launcher)
        with locked(path, f"Waiting for another process to leave {path}", 20):
            space = Space(record.config["search"]["goal"], record.config, fixed)
            Loop(record, Ledger(record, path, command), space, methods, Launcher(run, record_for, slots)).run()
