"""Opening the job that a command line describes, without running it."""

from pathlib import Path

from paring.recipes.composition import Request, config_for
from paring.reports.terminal import Bars
from paring.run.context import RunContext
from paring.run.start import opened
from paring.run.storage.folder import RunFolder
from paring.run.storage.records import Record
from paring.run.workload import from_config


def job_for(overrides: list[str], folder: Path = Path("outputs")) -> RunContext:
    record = Record("train", config_for(Request("train", overrides)), overrides)
    return opened(record, RunFolder(folder), Bars(enabled=False), from_config)
