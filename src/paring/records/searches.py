"""What `search.json` holds, and what follows from it alone: which trials pass, and which is the best."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from paring.errors import ParingError, name_some
from paring.files import read_mapping, require_format

FORMAT = 1
NAME = "search.json"
LATE = "the time ran out"
COSTS = {"latency": "latency_ms", "size": "bytes"}


class Trial(TypedDict):
    number: int
    label: str
    origin: str
    """`safe`, `ladder`, `method` or `sampler`: what proposed it."""
    recipe: dict[str, Any]
    overrides: list[str]
    """What it adds to the search's own."""
    command: str
    status: Literal["running", "finished", "failed", "stopped"]
    reason: NotRequired[str]
    allowed_seconds: NotRequired[float]
    """For its training, where the search chose the length."""
    seconds: NotRequired[float]
    train_seconds: NotRequired[float]
    steps: NotRequired[int]
    file: NotRequired[str]
    warnings: NotRequired[list[str]]
    validation: NotRequired[dict[str, float]]
    """`score`, `divergence`, the paired `drop` with its interval, `judged_drop`, `latency_ms` and `bytes`."""


class Search(TypedDict):
    format: int
    goal: str
    max_drop: float
    minutes: float
    command: str
    record: Mapping[str, Any]
    status: Literal["running", "interrupted", "finished"]
    seconds: float
    """Spent since the baseline was ready."""
    trials: list[Trial]
    test_scorings: int
    """How many winners have been scored on the test split: one, unless the search went on after it had ended."""
    data: NotRequired[str]
    metric: NotRequired[dict[str, Any]]
    dense: NotRequired[dict[str, float]]
    val_may_be_learned: NotRequired[bool]
    """The validation samples came out of the training data, and the dense model was trained elsewhere."""
    survey: NotRequired[dict[str, Any]]
    best: NotRequired[int]
    met: NotRequired[bool]


def measured(search: Search) -> list[Trial]:
    return [trial for trial in search["trials"] if trial["status"] == "finished"]


def was_too_slow(trial: Trial) -> bool:
    """It was stopped for its pace, which `steps` and `train_seconds` give. It tells nothing of its recipe's drop."""
    return trial["status"] == "stopped" and "steps" in trial


def passes(search: Search, trial: Trial) -> bool:
    return trial["status"] == "finished" and trial["validation"]["judged_drop"] <= search["max_drop"]


def best_of(search: Search) -> Trial | None:
    """The cheapest trial that passes, or else the nearest to passing."""
    if passing := [trial for trial in search["trials"] if passes(search, trial)]:
        return min(passing, key=lambda trial: trial["validation"][COSTS[search["goal"]]])
    return min(measured(search), key=lambda trial: trial["validation"]["judged_drop"], default=None)


def read_search(path: Path) -> Search:
    content = read_mapping(path)
    require_format(content.get("format"), FORMAT, path)
    if missing := sorted(Search.__required_keys__ - content.keys()):
        raise ParingError(f"{path} lacks {name_some(missing)}")
    return cast(Search, content)
