"""Running a search's trials, through Hydra's launcher or in this process."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hydra.core.hydra_config import HydraConfig

from paring.config.words import key_of, quoted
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
class Order:
    """A run for the launcher to make."""

    record: Record
    folder: Path
    order: TrialOrder | None
    """None for a whole run, with its test."""
    deadline: float | None = None
    quiet: bool = True


class Outcome(NamedTuple):
    error: str | None
    seconds: float


def _job(jobs: Sequence[Order], dump: Path, _: object) -> Outcome:
    """Run the job that Hydra's launcher has come to, in a process of its own."""
    remove_credentials(dump)
    job = jobs[int(HydraConfig.get().job.num)]
    began = time.time()
    log = job.folder / LOG if job.quiet else None
    return Outcome(run_apart(job.record, job.folder, job.deadline, trial=job.order, log=log), time.time() - began)


def _job_here(job: Order, source: Source) -> Outcome:
    """Run a job in this process, where it must keep its deadline itself."""
    began = time.time()
    if job.order is not None and job.deadline is not None:
        job.order["deadline"] = job.deadline
    job.folder.mkdir(parents=True, exist_ok=True)
    cause = None
    with (job.folder / LOG).open("a", encoding="utf-8") as log, ExitStack() as streams:
        if job.quiet:
            streams.enter_context(redirect_stdout(log))
            streams.enter_context(redirect_stderr(log))
        try:
            run_job(job.record, job.folder, in_sweep=True, trial=job.order, source=source)
        except Exception as error:  # one trial's failure is not the search's
            cause = cause_of(error, job.record)
    return Outcome(cause, time.time() - began)


@dataclass
class Launcher:
    """Runs the trials of the search in `folder`. It can run `slots` of them at once."""

    hydra: Hydra
    request: Request
    """The search's own."""
    each: Request
    """The request for `train` that all the trials share."""
    threads: int
    folder: Path
    slots: int
    source: Source | None
    """The source of a workload whose trials run in this process."""

    def record_for(self, steps: Sequence[Sequence[str]], start: Path | None) -> Record:
        """Return the record of `train` with the search's overrides and these steps. The last starts from `start`."""
        return replace(step_record(self.hydra, self.each, steps, start), group=self.folder.name, threads=self.threads)

    def run(self, jobs: Sequence[Order]) -> list[Outcome]:
        """Run the jobs here or as one multirun, and return when all have ended."""
        if self.source:
            return [_job_here(job, self.source) for job in jobs]
        replaced = ("hydra.run", "hydra.sweep.", "search.")
        own = [word for word in self.request.overrides if not key_of(word).startswith(replaced)]
        scratch = self.folder / ".launcher"
        dump = scratch / "multirun.yaml"
        counter = ",".join(str(number + 1) for number in range(len(jobs)))
        sweep = [f"++search.trials={counter}", f"hydra.sweep.dir={quoted(str(scratch))}", "hydra.sweep.subdir=."]
        try:
            words = [*prepared(self.hydra, own), *sweep]
            batches = self.hydra.multirun(self.request.config_name or "config", partial(_job, jobs, dump), words, False)
        except Exception as error:
            failure = launcher_failure(error)
            if failure is None:
                raise
            return [Outcome(failure, 0.0)] * len(jobs)
        finally:
            remove_credentials(dump)
        return [job.return_value for batch in batches for job in batch]
