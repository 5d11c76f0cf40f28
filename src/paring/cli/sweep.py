"""Running a sweep, which Hydra calls a multirun: one job for each combination of the swept values.

Each job gets a process of its own, so that no failure, even a crash, reaches another. Overrides are the KEY=VALUE words
of the command line. A job's record holds its config, and is stored in its folder as `run.json`. Its summary is written
last, and so marks it as finished. To redact is to hide credentials and other private text.
"""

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
from paring.config.words import key_of, names_in, path_override, quoted, without
from paring.data.images.folders import file_states
from paring.errors import ParingError
from paring.recipes.composition import Request, prepare_config_folder, prepared, record_of
from paring.recipes.hydra_internals import Hydra, parsed_overrides
from paring.recipes.jobs import launcher_failure, remove_credentials, run_apart, share_of_cores
from paring.records.metrics import metric_in
from paring.reports.redaction import redact, redact_override
from paring.reports.terminal import say, warn, working_on
from paring.run.processes.process import SIGNALS, Interrupted, prepare_process
from paring.run.shipping.closing import close_sweep
from paring.run.storage.folder import LOCK_SECONDS, LOG, REPORT_FILES, RunFolder, changes, locked
from paring.run.storage.records import Record
from paring.run.storage.sharing import redacted_overrides
from paring.system.files import PlainData, write_text
from paring.system.manifest import Manifest


@dataclass
class Outcome:
    """Holds what one job reports to its sweep."""

    overrides: list[str]
    logger: PlainData | None = None
    """The `logger` section of the job's config, or None if the job failed before it had a config."""
    error: str | None = None
    warnings: Sequence[str] = ()


def _data_state(config: Config) -> str:
    """Return a string that changes whenever the data does, and that is found without reading the data.

    For a folder of images it is a digest of the files' states and their labels. Built-in data never changes. For any
    other data the string is empty, which means that only reading the data can tell.
    """
    if config.data.kind in ("custom", "table", "text") or not task_of(config).is_built_in:
        return ""
    if config.data.kind != "folder":
        return "built in"
    if task_of(config).labels in ("mask", "values", "boxes"):  # such labels lie in files of their own
        return ""
    from paring.sources.images import try_list_folder  # imported late, since it loads torch

    listing = try_list_folder(config)
    # The folder could not be listed as images with classes. It may hold masks. If it is simply invalid, the job itself
    # will say what is wrong.
    if listing is None:
        return ""
    # `file_states` is a digest of the files' paths, sizes and timestamps.
    return f"{file_states(listing.paths)}-{zlib.crc32(repr((listing.classes, listing.labels)).encode()):x}"


def _has_finished(record: Record, folder: RunFolder) -> bool:
    """Return whether `folder` holds this job, finished, as far as that can be told without reading the data."""
    earlier = folder.record()
    if earlier is None or not record.data_state or record.data_state != earlier.data_state:
        return False
    record.follow_defaults_of(earlier)  # a default that has changed since that run must not count as a difference
    return folder.summary.exists() and not changes(earlier, record)


def _run_in_own_process(record: Record, folder: RunFolder, label: str, outcome: Outcome) -> Outcome:
    """Run a job, say how it went, and return `outcome` with its error and its warnings."""
    began = time.monotonic()
    log = folder.path / LOG
    was_finished = folder.summary.exists()
    # `run_apart` runs the job in a child process. It returns why the job failed, or None if it succeeded.
    # submitit, which sends jobs to Slurm, already keeps each job's output in a file, so such a job needs no log.
    if "SUBMITIT_EXECUTOR" in os.environ:
        failure = run_apart(record, folder.path)
    else:
        try:
            # Claiming a name notes in the folder's manifest that Paring may overwrite that file. A log that exists is
            # only appended to, so it need not be claimed.
            folder.manifest().claim([] if log.exists() else [LOG])
        except (ParingError, OSError) as error:
            return replace(outcome, error=str(error))
        with working_on(label):  # shows on the terminal that the job is running
            failure = run_apart(record, folder.path, log=log)
    summary = folder.read_summary() if failure is None else {}
    if was_finished and summary:
        say(f"{label} has finished already")
    else:
        result = "done"
        if failure:
            result = f"failed, see {log}" if log.exists() else "failed"
        score = summary.get("exported", {}).get("score")
        if score is not None:
            metric = metric_in(summary)
            result = f"{metric.title} {metric.shown(score)}"
        say(f"{label}: {result}, in {time.monotonic() - began:.0f} s")
    # A job that has started but not finished keeps the reason in its folder.
    if failure and folder.record_file.exists() and not folder.summary.exists():
        write_text(folder.failure, failure)
    return replace(outcome, error=failure, warnings=summary.get("warnings", []))


def _sweep_job(
    request: Request, sweep: Path, swept_keys: list[str], job_count: int | None, composed: DictConfig
) -> Outcome:
    """Run one job of a sweep, unless it has finished already.

    Hydra's launcher calls this with the job's config as `composed`. `sweep` is the sweep's folder, and `job_count` is
    the number of its jobs, or None if that is not known.
    """
    remove_credentials(sweep / "multirun.yaml")  # Hydra has written the sweep's overrides there, credentials included
    hydra_settings = HydraConfig.get()
    folder = RunFolder(Path(hydra_settings.runtime.output_dir))
    # Hydra's "task" overrides are all those that are not for Hydra itself.
    outcome = Outcome(redacted_overrides([override.lstrip("+") for override in hydra_settings.overrides.task]))
    swept = (word for word in outcome.overrides if key_of(word) in swept_keys)
    # The job's name is short: `prune=asp optim.lr=0.1` becomes `asp lr=0.1`.
    name = " ".join(re.sub(r"^(\w+\.)+|^(prune|quant)=", "", word) for word in swept)
    total = f" of {job_count}" if job_count else ""
    label = f"Job {hydra_settings.job.num + 1}{total} ({name or folder.path.name})"
    try:
        # A launcher may call this in a new process, where `sys.path` lacks the two places that hold the user's code.
        # These calls add the working folder and the folder of --config-dir.
        prepare_process()
        prepare_config_folder(request)
        # `is_one_of_several_jobs` tolerates keys that have no effect on this job, since they may be meant for another.
        record = record_of(request, composed, hydra_settings, is_one_of_several_jobs=True)
        outcome.logger = redact(record.config.logger)
        record.data_state = _data_state(record.config)
        if _has_finished(record, folder):
            say(f"{label} has finished already")
            return outcome
    except ParingError as error:
        return replace(outcome, error=str(error))
    except Exception as error:  # resolving task=auto reads a batch from the user's DataModule, which may raise anything
        return replace(outcome, error=f"{type(error).__name__} in the data; run this job alone to see where")
    record.name = name
    record.group = sweep.name  # the logger shows the sweep's jobs together under this name
    record.threads = share_of_cores(hydra_settings.launcher)
    return _run_in_own_process(record, folder, label, outcome)


def _share_override(overrides: list[str]) -> str | None:
    """Return the `share=` override that the sweep needs, if it needs one.

    Text that is passed to the user's own code is redacted in all that Paring stores and shows, except under the keys
    that the config lists in `share`. The report must show the swept values to tell the jobs apart, so each swept key
    that would be redacted is added to the keys that the user has listed there.
    """
    # `redact_override` hides only credentials, while `redacted_overrides` also hides the text for the user's code. So
    # the two differ for just those overrides that `share` would make readable.
    hidden_keys = [
        parsed.key_or_group
        for parsed, override, redacted in zip(
            parsed_overrides(overrides), overrides, redacted_overrides(overrides), strict=True
        )
        if parsed.is_sweep_override() and redacted != redact_override(override)
    ]
    if not hidden_keys:
        return None
    return f"++share=[{','.join(names_in('share', overrides) + hidden_keys)}]"  # `++` adds a key or replaces it


def _require_free(sweep: Path) -> None:
    """Refuse a folder in which the sweep would overwrite files that Paring did not write.

    The folder's manifest lists the files that Paring wrote. Hydra, not Paring, writes `multirun.yaml`, but
    `remove_credentials` rewrites that file and adds it to the manifest, so an earlier sweep's copy counts as Paring's.
    """
    migrations.adopt_sweep(sweep)  # for a folder that an older version of Paring wrote
    if not (sweep / "multirun.yaml").exists() and (sweep / "report.html").exists():
        raise ParingError(f"{sweep} has the report of other runs, which a sweep would overwrite; set hydra.sweep.dir")
    Manifest(sweep).require_free(("multirun.yaml", *REPORT_FILES), "set hydra.sweep.dir")


def _run_jobs(hydra: Hydra, request: Request, sweep: Path, overrides: list[str], resume_command: str) -> list[Outcome]:
    """Have Hydra launch every job. If the sweep stops early, the user is shown `resume_command`."""
    try:
        swept = [override for override in parsed_overrides(overrides) if override.is_sweep_override()]
        job_count = None  # unknown, if a sweeper plug-in decides it
        if all(override.is_choice_sweep() or override.is_range_sweep() for override in swept):
            job_count = math.prod(len(list(override.sweep_iterator())) for override in swept)
        job = partial(_sweep_job, request, sweep, [override.key_or_group for override in swept], job_count)
        job_batches = hydra.multirun(request.config_name or "config", job, overrides, with_log_configuration=False)
    except (Interrupted, HydraException):
        # The advice is given if a signal has stopped the sweep, or if some job has started and so has written
        # `run.json`.
        if SIGNALS.pending or any(sweep.glob("*/run.json")):
            say(f"Stopped. To go on: {resume_command}")
        raise
    except Exception as error:  # each launcher has errors of its own
        failure = launcher_failure(error)  # a message, or None if the error is not a launcher's
        if failure is None:
            raise
        unfinished = [
            path.parent.name for path in sweep.glob("*/run.json") if not RunFolder(path.parent).summary.exists()
        ]
        raise ParingError(
            f"{failure}\nUnfinished: {', '.join(unfinished) or 'no job had started'}\nTo go on: {resume_command}"
        ) from error
    finally:
        remove_credentials(sweep / "multirun.yaml")
    return [result.return_value for batch in job_batches for result in batch]


def _failures(outcomes: Sequence[Outcome]) -> dict[str, str]:
    """Map each failed job, named by its number and the overrides that set it apart, to its error."""
    override_sets = [set(outcome.overrides) for outcome in outcomes]
    common = set.intersection(*override_sets)  # the overrides that every job has
    failures = {}
    for number, outcome in enumerate(outcomes, 1):
        if outcome.error is not None:
            distinctive = (word for word in outcome.overrides if word not in common)
            failures[" ".join([f"job {number}", *distinctive])] = outcome.error
    return failures


def run_sweep(hydra: Hydra, request: Request, sweep: Path, file_parameters: Mapping[str, object]) -> None:
    """Run every job of a sweep in the folder `sweep`, and write their report.

    `file_parameters` are the swept keys and values from a sweep file. Each becomes an override, unless the user has
    typed that key.
    """
    typed = without(request.overrides, "hydra.sweep.dir")
    from_file = [f"{key}={value}" for key, value in file_parameters.items() if key_of(key) not in map(key_of, typed)]
    overrides = prepared(hydra, from_file + typed)  # rewritten in the form that Hydra takes
    share_override = _share_override(overrides)
    if share_override is None:
        redacted = redacted_overrides(typed)
    else:
        overrides = [*without(overrides, "share"), share_override]
        # The added override keeps the swept values readable. The user did not type it, so it is dropped again.
        *redacted, _ = redacted_overrides([*typed, share_override])
    overrides += [f"hydra.sweep.dir={quoted(str(sweep))}", "hydra.mode=MULTIRUN"]
    if file_parameters:
        # They are among the overrides by now, so Hydra must not add them again.
        overrides.append("hydra.sweeper.params=null")
    # The command that resumes the sweep repeats the typed overrides, redacted.
    resume_command = shlex.join(
        ["paring", request.command, "-m", *request.flags, *redacted, path_override("hydra.sweep.dir", sweep)]
    )
    _require_free(sweep)
    with locked(sweep, f"Waiting for another process to leave {sweep}", LOCK_SECONDS):
        Manifest(sweep).claim(REPORT_FILES)
        outcomes = _run_jobs(hydra, request, sweep, overrides, resume_command)
        if not outcomes:
            raise ParingError("the sweep has no job")
        failures = _failures(outcomes)
        for text, count in Counter(text for outcome in outcomes for text in outcome.warnings).items():
            warn(f"in {count} of {len(outcomes)} jobs: {text}")
        if loggers := [outcome.logger for outcome in outcomes if outcome.logger and outcome.error is None]:
            # Write the report, and send the sweep's results to the logger of the first job that succeeded.
            close_sweep(sweep, loggers[0], failures)
    if failures:
        lines = "".join(f"\n  {name}: {cause}" for name, cause in failures.items())
        raise ParingError(f"{len(failures)} of {len(outcomes)} jobs failed:{lines}\nTo retry them: {resume_command}")
