"""Multiruns. Each job gets a process of its own, so that no failure, even a crash, reaches another."""

import math
import os
import re
import shlex
import time
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig

from paring import migrations
from paring.config.plugins import task_of
from paring.config.schema import Config
from paring.config.words import key_of, path_override, quoted
from paring.data.images.folders import file_states
from paring.errors import ParingError
from paring.recipes.composition import Request, make_importable, prepared, record_of
from paring.recipes.hydra_internals import Hydra, parsed_overrides
from paring.recipes.jobs import launcher_failure, remove_credentials, run_apart, share_of_cores
from paring.records.metrics import metric_in
from paring.reports.redaction import redact, redact_override
from paring.reports.terminal import say, warn, working_on
from paring.run.processes.process import SIGNALS, Interrupted, prepare_process
from paring.run.shipping.closing import close_sweep
from paring.run.storage.folder import LOG, REPORT_FILES, RunFolder, locked
from paring.run.storage.records import differences
from paring.run.storage.sharing import shared_overrides
from paring.system.files import read_mapping, write_text
from paring.system.manifest import Manifest


@dataclass
class Outcome:
    overrides: list[str]
    config: Config | None = None
    error: str | None = None
    warnings: Sequence[str] = ()


@dataclass
class _Plan:
    swept: list[str]
    jobs: int | None
    """None where a sweeper decides that."""


def _plan_of(overrides: Sequence[str]) -> _Plan:
    swept = [override for override in parsed_overrides(list(overrides)) if override.is_sweep_override()]
    counted = all(override.is_choice_sweep() or override.is_range_sweep() for override in swept)
    jobs = math.prod(len(list(override.sweep_iterator())) for override in swept) if counted else None
    return _Plan([override.key_or_group for override in swept], jobs)


def _data_state(config: Config) -> str:
    """Return a mark of a folder's files. It is empty where only reading the data tells whether it has changed."""
    if config.data.kind in ("custom", "table", "text") or not task_of(config).is_built_in:
        return ""
    if config.data.kind != "folder":
        return "built in"
    if task_of(config).labels in ("mask", "values", "boxes"):
        return ""
    from paring.sources.images import list_any_folder  # which loads torch

    listing = list_any_folder(config)
    if listing is None:  # it may hold masks; if not, the job says what is wrong
        return ""
    return f"{file_states(listing.paths)}-{zlib.crc32(repr((listing.classes, listing.labels)).encode()):x}"


def _job(request: Request, sweep: Path, plan: _Plan, composed: DictConfig) -> Outcome:
    settings = HydraConfig.get()
    folder = RunFolder(Path(settings.runtime.output_dir))
    outcome = Outcome(shared_overrides([override.lstrip("+") for override in settings.overrides.task]))
    swept = (word for word in outcome.overrides if key_of(word) in plan.swept)
    name = " ".join(re.sub(r"^(\w+\.)+|^(prune|quant)=", "", word) for word in swept)
    label = f"Job {settings.job.num + 1}{f' of {plan.jobs}' if plan.jobs else ''} ({name or folder.path.name})"
    try:
        prepare_process()  # a launcher's own process has not looked in the working folder yet
        make_importable(request)
        record = record_of(request, composed, settings, among_others=True)
        outcome.config, earlier = redact(record.config), folder.record()
        if earlier is not None:
            record.follow_defaults_of(earlier)
        record.data_state = _data_state(record.config)
        same = (
            earlier is not None
            and earlier.data_state == record.data_state != ""
            and not (differences(earlier.config_beside(record), record.config) + record.changed_files(earlier))
        )
        if earlier is not None and same and folder.summary.exists() and not record.changed_unseen(earlier):
            say(f"{label} has finished already")
            return outcome
    except ParingError as error:
        return replace(outcome, error=str(error))
    except Exception as error:  # the user's DataModule is asked for a batch, to tell the task
        return replace(outcome, error=f"{type(error).__name__} in the data; run this job alone to see where")
    record.group, record.threads = sweep.name, share_of_cores(settings.launcher)
    record.name, began, log = name, time.monotonic(), folder.path / LOG
    was_finished = folder.summary.exists()
    if "SUBMITIT_EXECUTOR" in os.environ:  # which keeps each job's output apart itself
        outcome.error = run_apart(record, folder.path)
    else:
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            folder.manifest().claim([] if log.exists() else [LOG])  # which is only ever added to
        except (ParingError, OSError) as error:
            return replace(outcome, error=str(error))
        with working_on(label):
            outcome.error = run_apart(record, folder.path, log=log)
    summary = read_mapping(folder.summary) if outcome.error is None and folder.summary.exists() else {}
    score, metric = summary.get("exported", {}).get("score"), metric_in(summary)
    result = (
        f"failed, see {log}" if outcome.error else "done" if score is None else f"{metric.title} {metric.shown(score)}"
    )
    told = f": {result}, in {time.monotonic() - began:.0f} s"
    say(label + (" has finished already" if was_finished and summary else told))
    outcome.warnings = summary.get("warnings", [])
    if outcome.error is not None and folder.record_file.exists() and not folder.summary.exists():
        write_text(folder.failure, outcome.error)
    return outcome


def _guarded_job(request: Request, sweep: Path, plan: _Plan, composed: DictConfig) -> Outcome:
    remove_credentials(sweep / "multirun.yaml")
    return _job(request, sweep, plan, composed)


def _share_swept(overrides: Sequence[str]) -> list[str]:
    """The override that lets the report show the values which the sweep is about, if it would hide any."""
    parsed = [*zip(parsed_overrides(list(overrides)), overrides, shared_overrides(overrides), strict=True)]
    swept = [o.key_or_group for o, text, shown in parsed if o.is_sweep_override() and shown != redact_override(text)]
    own = [name for o, text, _ in parsed if o.key_or_group == "share" for name in re.findall(r"[\w.]+", text)[1:]]
    return [f"++share=[{','.join([*own, *swept])}]"] if swept else []


def _claim(sweep: Path) -> None:
    """Hydra writes `multirun.yaml` itself. The manifest takes it over each time that its credentials are removed."""
    migrations.adopt_sweep(sweep)
    manifest, written = Manifest(sweep), ("multirun.yaml", *REPORT_FILES)
    if not (sweep / written[0]).exists() and (sweep / "report.html").exists():
        raise ParingError(f"{sweep} has the report of other runs, which a sweep would overwrite; set hydra.sweep.dir")
    manifest.require_free(written, "set hydra.sweep.dir")


def run_sweep(hydra: Hydra, request: Request, sweep: Path, listed: Mapping[str, object]) -> None:
    """`listed` holds the parameters of a sweep file. They become overrides, unless the user gave that key."""
    kept = [override for override in request.overrides if key_of(override) != "hydra.sweep.dir"]
    given = {key_of(override) for override in kept}
    overrides = prepared(hydra, [*(f"{k}={v}" for k, v in listed.items() if key_of(k) not in given), *kept])
    shared = _share_swept(overrides)
    overrides = [override for override in overrides if not shared or key_of(override) != "share"] + shared
    overrides += [f"hydra.sweep.dir={quoted(str(sweep))}", "hydra.mode=MULTIRUN"]
    overrides += ["hydra.sweeper.params=null"] * bool(listed)
    words = [*request.flags, *shared_overrides([*kept, *shared])[: len(kept)], path_override("hydra.sweep.dir", sweep)]
    again = shlex.join(["paring", request.command, "-m", *words])
    _claim(sweep)
    with locked(sweep, f"Waiting for another process to leave {sweep}", 20):
        Manifest(sweep).claim(REPORT_FILES)
        try:
            batches = hydra.multirun(
                request.config_name or "config",
                partial(_guarded_job, request, sweep, _plan_of(overrides)),
                overrides,
                False,
            )
        except (Interrupted, HydraException):
            if SIGNALS.pending or any(sweep.glob("*/run.json")):
                say(f"Stopped. To go on: {again}")
            raise
        except Exception as error:
            if (failure := launcher_failure(error)) is None:
                raise
            lost = [
                path.parent.name for path in sweep.glob("*/run.json") if not RunFolder(path.parent).summary.exists()
            ]
            raise ParingError(
                f"{failure}\nUnfinished: {', '.join(lost) or 'no job had started'}\nTo go on: {again}"
            ) from error
        finally:
            remove_credentials(sweep / "multirun.yaml")
        outcomes: list[Outcome] = [job.return_value for batch in batches for job in batch]
        if not outcomes:
            raise ParingError("the sweep has no job")
        common = set.intersection(*(set(outcome.overrides) for outcome in outcomes))
        failures = {
            " ".join([f"job {number + 1}", *(word for word in outcome.overrides if word not in common)]): outcome.error
            for number, outcome in enumerate(outcomes)
            if outcome.error is not None
        }
        for text, count in Counter(text for outcome in outcomes for text in outcome.warnings).items():
            warn(f"in {count} of {len(outcomes)} jobs: {text}")
        if configs := [outcome.config for outcome in outcomes if outcome.config and outcome.error is None]:
            close_sweep(sweep, configs[0]["logger"], failures)
    if failures:
        lines = "".join(f"\n  {name}: {cause}" for name, cause in failures.items())
        raise ParingError(f"{len(failures)} of {len(outcomes)} jobs failed:{lines}\nTo retry them: {again}")
