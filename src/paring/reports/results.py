"""Reading finished runs from their folders.

A run's summary has figures for three stages: the dense model, the compressed model and the exported file. A folder may
also hold a scan, which compresses one layer at a time to see how sensitive it is, or a search over many runs.
"""

import fnmatch
import json
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from paring.errors import ParingError, name_some, warn
from paring.records.metrics import Metric, metric_in
from paring.records.reading import read_record
from paring.records.scans import Point, Table, read_table
from paring.records.searches import NAME as SEARCH_FILE
from paring.records.searches import Search, read_search
from paring.records.summaries import BLOCKS, FORMAT, PICTURES, STAGES, History, Summary, shipped_bytes, speeds_in
from paring.system.files import PlainData, read_text

_SCAN_GLOB = "sensitivity*.json"
# The numbers that the reports need from each stage of a summary.
_REQUIRED = {
    "dense": ("macs", "bytes", "latency_ms"),
    "compressed": ("macs", "sparsity"),
    "exported": ("agreement", "bytes", "latency_ms"),
}
Row = dict[str, Any]
"""A row of a table, with its cells by their columns."""
Rows = Sequence[Mapping[str, Any]]


@dataclass
class Run:
    """Holds what the reports need of one folder: a run, a scan or a search."""

    name: str
    command: str
    folder: Path
    summary: Summary = field(default_factory=Summary)
    """It is empty unless a run has finished."""
    history: History = field(default_factory=list)
    scans: list[Table] = field(default_factory=list)
    search: Search | None = None
    """The search, if the folder holds one. Then `folder` and `summary` are those of its winner, in `best/`."""
    blocks: list[list[float]] = field(default_factory=list)
    """The test samples are divided into blocks, and each list says how much each block adds to the score.

    The first list is for the shipped file. Then comes one for each round of pruning, if the method has rounds.
    """
    scan_config: PlainData = field(default_factory=dict)
    """The config of a scan, which has no summary to hold it."""

    @property
    def config(self) -> PlainData:
        return self.summary.get("config", self.scan_config)

    @property
    def objections(self) -> list[str]:
        """Return the reasons, if there are any, why the run's file is not worth shipping."""
        return self.summary.get("objections", [])

    @property
    def is_scored(self) -> bool:
        """Tell whether it has finished, and its test split had labels."""
        return self.metric.name in self.summary.get("exported", ())

    @property
    def metric(self) -> Metric:
        """Return the metric of the summary, or else of the search, or else of the first scan."""
        return metric_in(self.summary or self.search or next(iter(self.scans), None))

    @property
    def picture(self) -> tuple[Path, str] | None:
        """Return the path and the caption of the run's picture of test images, if it has one.

        Only some metrics have a picture. In a run of another metric, a file of the same name is the user's.
        """
        name, caption = PICTURES.get(self.metric.name, ("", ""))  # an empty name gives the folder, which is no file
        if not (self.folder / name).is_file():
            return None
        return self.folder / name, caption

    @property
    def binomial_samples(self) -> int | None:
        """Return the number of test samples, if the score is the share of them that is right."""
        return self.summary.get("test_images") if self.metric.name in ("accuracy", "top5") else None


def wilson_interval(accuracy: float, count: int | None) -> tuple[float, float]:
    """Return the 95% confidence interval of an accuracy measured on `count` samples."""
    if not count:
        return accuracy, accuracy
    z = 1.96  # the normal quantile for 95%
    shrinkage = 1 + z * z / count
    centre = (accuracy + z * z / (2 * count)) / shrinkage
    half_width = z * math.sqrt(accuracy * (1 - accuracy) / count + (z / (2 * count)) ** 2) / shrinkage
    # `min` and `max` keep a rounding error from putting the accuracy outside its own interval.
    return min(centre - half_width, accuracy), max(centre + half_width, accuracy)


def result_row(run: Run) -> Row:
    """Return a finished run's row of `results.csv`."""
    summary = run.summary
    dense, compressed, exported = (summary[stage] for stage in STAGES)
    low = high = None
    if "accuracy" in exported:
        low, high = wilson_interval(exported["accuracy"], summary.get("test_images"))
    return {
        "run": run.name,
        "seed": summary.get("seed"),
        "accuracy": exported.get("accuracy"),
        "accuracy_low": low,
        "accuracy_high": high,
        "dense_accuracy": dense.get("accuracy"),
        "agreement": exported["agreement"],
        "sparsity": compressed["sparsity"],
        "macs": compressed["macs"],
        "bytes": exported["bytes"],
        "zipped_bytes": exported.get("zipped_bytes", exported["bytes"]),
        "latency_ms": exported.get("latency_ms"),
        "speedup": speeds_in(summary).get("speedup"),
        "steps": summary.get("steps"),
        "train_seconds": summary.get("train_seconds"),
        "command": run.command,
        "packed_bytes": exported.get("packed_bytes", exported["bytes"]),
        "times_smaller": dense["bytes"] / shipped_bytes(summary),
        "dense_agreement": exported.get("dense_agreement"),
        "divergence": exported.get("divergence"),
        "metric": run.metric.name,
        "score": exported.get(run.metric.name),
        "dense_score": dense.get(run.metric.name),
        "samples_seen": summary.get("samples_seen"),
        "method_seconds": summary.get("method_seconds"),
    }


def level_label(point: Point) -> str:
    """Say how strongly a scan has compressed at this point, such as "4 bits", "2:4" or "70%"."""
    if "bits" in point:
        return f"{point['bits']:g} bits"
    return f"{point['n']:g}:{point['m']:g}" if "n" in point else f"{100 * point['sparsity']:.4g}%"


def scan_rows(table: Table) -> list[Row]:
    """Return a row for each point of each of the scan's curves."""
    curves = {**table["layers"], "(whole model)": table.get("whole_model", [])}
    return [
        {
            "kind": table.get("kind", "unstructured"),
            "layer": name,
            "level": point.get("bits", point.get("sparsity")),
            **{key: point.get(key) for key in (metric_in(table).name, "loss", "divergence")},
        }
        for name, curve in curves.items()
        for point in curve
    ]


def most_sensitive_first(table: Table) -> list[str]:
    """Return a scan's layers, starting with the one whose scores, summed over the levels, are the worst."""
    metric = metric_in(table)
    totals = {name: sum(point[metric.name] for point in curve) for name, curve in table["layers"].items()}
    return sorted(totals, key=lambda name: metric.sign * totals[name])  # the sign is -1 if lower is better


def read_scans(folder: Path) -> list[Table]:
    return [read_table(path) for path in sorted(folder.glob(_SCAN_GLOB))]


def _read_summary(path: Path) -> Summary:
    """Read a summary, and refuse one that lacks a number which the reports need."""
    summary = read_record(path, FORMAT, [*_REQUIRED, "layers"])
    metric = metric_in(summary)
    # A run has no scores if its test split has no labels, and no latencies if it was not timed. But a summary without
    # the key "file" is from an earlier release, and must have both.
    is_labelled = "file" not in summary or "score" in summary["exported"]
    is_timed = "file" not in summary or "latency_ms" in summary["dense"]
    for stage, keys in _REQUIRED.items():
        needed = [key for key in keys if is_timed or key != "latency_ms"]
        if is_labelled:
            needed.insert(0, metric.name)
        for key in needed:
            if not isinstance(summary[stage].get(key), int | float):
                raise ParingError(f"{path} has no number for {stage}.{key}")
    return cast(Summary, summary)


def read_run(folder: Path, name: str) -> Run:
    """Read the run, the scan or the search in a folder."""
    if (folder / SEARCH_FILE).exists():
        search = read_search(folder / SEARCH_FILE)
        if "dense" not in search:
            raise ParingError(f"the search in {folder} has no baseline yet")
        return replace(read_run(folder / "best", name), search=search)
    run = Run(name, command="", folder=folder, scans=read_scans(folder))
    if (folder / "summary.json").exists():
        run.summary = _read_summary(folder / "summary.json")
        run.command = run.summary.get("command", "")
        if (folder / "history.json").exists():
            run.history = json.loads(read_text(folder / "history.json"))
        if (folder / BLOCKS).exists():
            run.blocks = json.loads(read_text(folder / BLOCKS))
    elif (folder / "run.json").exists():  # a scan, or an unfinished run, has a record but no summary
        record = read_record(folder / "run.json", FORMAT, ["command", "flags", "overrides"])
        run.command = shlex.join(["paring", record["command"], *record["flags"], *record["overrides"]])
        run.scan_config = record.get("config", {})
    return run


def _folders_with_results(roots: Sequence[Path]) -> list[Path]:
    """Return the folders of finished runs, scans and searches, in order, and warn of unfinished runs."""
    folders = set()
    unfinished = []
    for root in roots:
        if not root.is_dir():
            raise ParingError(f"{root} is not a folder")
        for folder, subfolders, files in os.walk(root.resolve()):
            # Changing the list in place tells `os.walk` which subfolders to enter.
            subfolders[:] = [name for name in subfolders if name != "wandb" and not name.startswith(".")]
            if SEARCH_FILE in files:  # a search counts as one result, so the runs inside it are not listed
                subfolders[:] = [name for name in subfolders if name not in ("best", "trials")]
            if SEARCH_FILE in files or "summary.json" in files or fnmatch.filter(files, _SCAN_GLOB):
                folders.add(Path(folder))
            elif "run.json" in files:
                unfinished.append(Path(folder).name)
    if unfinished:
        warn(f"unfinished, and left out: {name_some(sorted(unfinished))}", stacklevel=3)
    return sorted(folders)


def find_runs(roots: Sequence[Path]) -> list[Run]:
    """Return the finished runs, scans and searches under `roots`. Warn of any that cannot be read, and skip it."""
    folders = _folders_with_results(roots)
    runs, problems = [], []
    common_parent = os.path.commonpath([folder.parent for folder in folders]) if folders else ""
    for path in folders:
        try:
            runs.append(read_run(path, str(path.relative_to(common_parent))))
        except (ValueError, AttributeError) as error:
            problems.append(str(error))
    if not runs:
        raise ParingError(problems[0] if problems else f"there is no finished run under {name_some(roots)}")
    for problem in problems:
        warn(f"{problem}; that run is left out", stacklevel=2)
    return runs
