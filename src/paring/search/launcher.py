"""Running a search's trials, through Hydra's launcher or in this process.

A trial is one run of `paring train` with a recipe, which is a choice of compression methods and their settings.
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hydra.core.hydra_config import HydraConfig

from paring.config.words import quoted, without
from paring.recipes.composition import Request, prepared
from paring.recipes.hydra_internals import Hydra
from paring.recipes.jobs import launcher_failure, remove_credentials, run_apart
from paring.recipes.steps import step_record
from paring.run.launch import cause_of, run_job
from paring.run.storage.folder import LOG
from paring.run.storage.records import Record
from paring.run.trials import TrialOrder
from paring.run.workload import Source


@dataclass
class Job:
    """Describes one run that the launcher is to start."""

    record: Record  # the run's config, and how it was started
    folder: Path
    limits: TrialOrder | None
    """The limits at which a trial stops itself, or None for an ordinary run, which also scores the test split."""
    deadline: float | None = None  # the `time.time()` at which the job is stopped
    quiet: bool = True  # whether the job prints into the log file in its folder, and not to the terminal


class Outcome(NamedTuple):
    error: str | None  # why the job failed, or None if it did not
    seconds: float


def _run_in_own_process(jobs: Sequence[Job], dump: Path, _: object) -> Outcome:
    """Run, in a process of its own, the one of `jobs` that has the number of Hydra's current job.

    `dump` is the copy of the config that Hydra has written, from which any credentials are removed first. The last
    argument is the config that Hydra passes to every job, which is not needed.
    """
    remove_credentials(dump)
    job = jobs[int(HydraConfig.get().job.num)]
    began = time.time()
    log = job.folder / LOG if job.quiet else None
    cause = run_apart(job.record, job.folder, job.deadline, trial=job.limits, log=log)  # None unless the job fails
    return Outcome(cause, time.time() - began)


def _run_in_this_process(job: Job, source: Source) -> Outcome:
    """Run a job in this process. No parent process can stop it, so it is told to stop itself at its deadline."""
    began = time.time()
    if job.limits is not None and job.deadline is not None:
        job.limits["deadline"] = job.deadline
    job.folder.mkdir(parents=True, exist_ok=True)
    cause = None
    with (job.folder / LOG).open("a", encoding="utf-8") as log, ExitStack() as streams:
        if job.quiet:
            streams.enter_context(redirect_stdout(log))
            streams.enter_context(redirect_stderr(log))
        try:
            run_job(job.record, job.folder, finished_ok=True, trial=job.limits, source=source)
        except Exception as error:  # one trial's failure is not the search's
            cause = cause_of(error, job.record)  # the text that tells the user what went wrong
    return Outcome(cause, time.time() - began)


@dataclass
class Launcher:
    """Runs the trials of the search in `folder`. It can run `slots` of them at once."""

    hydra: Hydra
    request: Request
    """The config's name and the overrides with which the search was started."""
    train_request: Request
    """The request for `paring train` to which each trial adds its recipe."""
    threads: int
    folder: Path
    slots: int
    source: Source | None
    """Supplies the model and data that were passed to `paring.compress`. If it is set, trials run in this process."""

    def record_for(self, steps: Sequence[Sequence[str]], start: Path | None) -> Record:
        """Return the record of a trial's run.

        A trial may continue an earlier one, which may itself continue another. `steps` holds the overrides of each
        trial in that chain, with this trial's own last. `start` is the folder of the trial that it continues, if any.
        """
        return replace(
            step_record(self.hydra, self.train_request, steps, start), group=self.folder.name, threads=self.threads
        )

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Run the jobs, in this process or as one Hydra multirun, and return their outcomes when all have ended."""
        if self.source:
            return [_run_in_this_process(job, self.source) for job in jobs]
        kept_overrides = without(self.request.overrides, "hydra.run*", "hydra.sweep.*", "search.*")
        scratch = self.folder / ".launcher"
        dump = scratch / "multirun.yaml"
        # The sweep over `search.trials` only makes Hydra start one job for each of ours. Its values are not read.
        job_numbers = ",".join(str(number + 1) for number in range(len(jobs)))
        sweep = [f"++search.trials={job_numbers}", f"hydra.sweep.dir={quoted(str(scratch))}", "hydra.sweep.subdir=."]
        try:
            # `prepared` rewrites Paring's overrides in the form that Hydra takes.
            overrides = [*prepared(self.hydra, kept_overrides), *sweep]
            batches = self.hydra.multirun(
                self.request.config_name or "config",
                partial(_run_in_own_process, jobs, dump),
                overrides,
                with_log_configuration=False,
            )
        except Exception as error:
            failure = launcher_failure(error)  # a message if the launcher itself has failed, and otherwise None
            if failure is None:
                raise
            return [Outcome(failure, 0.0)] * len(jobs)
        finally:
            remove_credentials(dump)
        return [job.return_value for batch in batches for job in batch]
