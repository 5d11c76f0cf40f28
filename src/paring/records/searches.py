"""What `search.json` holds, and what follows from it alone: which trials pass, and which is the best.

A search tries compression recipes, one in each trial. It looks for the cheapest, in latency or in bytes, whose score
drops by no more than the tolerance `max_drop` from the dense model's.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from paring.migrations import add_cause_of_stop
from paring.records.reading import read_record
from paring.records.summaries import Figures
from paring.system.files import PlainData

FORMAT = 1  # the version of the file's layout
NAME = "search.json"
TIME_RAN_OUT = "the time ran out"  # the error of a trial that was stopped at its deadline
COSTS = {"latency": "latency_ms", "size": "bytes"}  # the figure that each goal minimises


class Trial(TypedDict):
    """Records one recipe that a search has tried, and its outcome."""

    number: int
    label: str
    origin: str
    """What proposed it.

    `safe` is the first trial, which only quantizes. `ladder` looks for the cheapest recipe that passes, `method` tries
    one of `search.methods`, and `sampler` is Optuna.
    """
    recipe: PlainData
    overrides: list[str]
    """The overrides that it adds to the search's.

    If the recipe has a `parent`, the trial starts from the model of the trial with that number. The shares to cut are
    then shares of that model, and not of the dense one.
    """
    command: str
    status: Literal["running", "finished", "failed", "stopped"]
    reason: NotRequired[str]
    """Why it failed or was stopped, in words."""
    stopped: NotRequired[Literal["hopeless", "slow", "late"]]
    """It scored far too low, trained too slowly (`steps` and `train_seconds` give its pace), or ran out of time."""
    allowed_seconds: NotRequired[float]
    """The time that its training may take, where the search chose the length."""
    seconds: NotRequired[float]
    train_seconds: NotRequired[float]
    steps: NotRequired[int]
    file: NotRequired[str]
    warnings: NotRequired[list[str]]
    validation: NotRequired[Figures]
    """The trial's `score`, its `divergence` from the dense model, its `latency_ms` and `bytes`, and two drops.

    `drop`, which comes with its interval, is what the trial loses against the dense model on the same samples.
    `judged_drop` is that drop corrected for luck, and is the one that is compared with the tolerance.
    """


class Search(TypedDict):
    """Records a search's goal, its baseline and its trials."""

    format: int
    goal: str  # "latency" or "size"
    max_drop: float
    minutes: float  # the time that the search may take
    command: str
    record: Mapping[str, Any]  # the search as it was asked for, with its config and its overrides
    status: Literal["running", "interrupted", "finished"]
    seconds: float
    """The time spent since the baseline was ready."""
    trials: list[Trial]
    test_scorings: int
    """How many winners have been scored on the test split: one, unless the search went on after it had ended."""
    data: NotRequired[str]
    metric: NotRequired[PlainData]
    dense: NotRequired[Figures]
    val_may_be_learned: NotRequired[bool]
    """The validation samples came out of the training data, and the dense model was trained elsewhere."""
    survey: NotRequired[PlainData]  # what was measured on the dense model to plan the trials
    best: NotRequired[int]  # the number of the trial whose files are in `best/`
    met: NotRequired[bool]  # whether that trial is within the tolerance


def measured(search: Search) -> list[Trial]:
    """Return the trials that have finished, and so have validation figures."""
    return [trial for trial in search["trials"] if trial["status"] == "finished"]


def lineage(search: Search, trial: Trial) -> list[Trial]:
    """Return the trials that lead from the dense model to this one, which comes last."""
    line = [trial]
    while parent := line[0]["recipe"].get("parent"):
        line.insert(0, search["trials"][parent - 1])  # trials are numbered from 1
    return line


def _judged_drop(trial: Trial) -> float:
    return trial["validation"]["judged_drop"]


def _cheapest_first(search: Search) -> list[Trial]:
    return sorted(measured(search), key=lambda trial: trial["validation"][COSTS[search["goal"]]])


def passes(search: Search, trial: Trial) -> bool:
    """Tell whether the trial has finished within the search's tolerance."""
    return trial["status"] == "finished" and _judged_drop(trial) <= search["max_drop"]


def cheapest_passing(search: Search) -> Trial | None:
    """Return the cheapest trial that passes, if one does."""
    return next((trial for trial in _cheapest_first(search) if passes(search, trial)), None)


def best_of(search: Search) -> Trial | None:
    """Return the cheapest trial that passes, or else the nearest to passing."""
    return cheapest_passing(search) or min(measured(search), key=_judged_drop, default=None)


def frontier_of(search: Search) -> list[Trial]:
    """Return the trials that are the best for some tolerance, from the cheapest up."""
    front: list[Trial] = []
    for trial in _cheapest_first(search):
        if not front or _judged_drop(trial) < _judged_drop(front[-1]):
            front.append(trial)
    return front


def read_search(path: Path) -> Search:
    content = read_record(path, FORMAT, sorted(Search.__required_keys__))
    for trial in content["trials"]:
        add_cause_of_stop(trial)  # fills in "stopped", which an older file lacks
    return cast(Search, content)
