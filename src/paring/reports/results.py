"""Reading finished runs from their folders."""

import json
import math
import os
import shlex
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from paring.errors import ParingError, ParingWarning, name_some
from paring.records.metrics import Metric, metric_in
from paring.records.scans import Point, Table, read_table
from paring.records.searches import NAME, Search, read_search
from paring.records.summaries import BLOCKS, PICTURES, STAGES, Summary, shipped_bytes
from paring.records.summaries import FORMAT as FORMAT
from paring.system.files import read_mapping, read_text, require_format

_REQUIRED = {
    "dense": ("macs", "bytes", "latency_ms"),
    "compressed": ("macs", "sparsity"),
    "exported": ("agreement", "bytes", "latency_ms"),
}


@dataclass
class Run:
    name: str
    command: str
    summary: Summary | None
    history: list[dict[str, float]] = field(default_factory=list)
    scans: list[Table] = field(default_factory=list)
    folder: Path | None = None
    search: Search | None = None
    """Of a search, whose `summary` is its winner's."""
    blocks: list[list[float]] = field(default_factory=list)
    """The content of the file `BLOCKS`, if the run has one."""

    @property
    def is_scored(self) -> bool:
        """It has finished, and its test split had labels."""
        return self.summary is not None and self.metric.name in self.summary["exported"]

    @property
    def metric(self) -> Metric:
        return metric_in(self.summary or self.search or next(iter(self.scans), None))

    @property
    def picture(self) -> tuple[Path, str] | None:
        """A picture of test images, and its caption. In another task's folder, a file of that name is the user's."""
        name, caption = PICTURES.get(self.metric.name, ("", ""))
        return (self.folder / name, caption) if self.folder is not None and (self.folder / name).is_file() else None

    @property
    def trials(self) -> int | None:
        """The samples of which the score is the share that is right, if it is one."""
        return (self.summary or {}).get("test_images") if self.metric.name in ("accuracy", "top5") else None


def wilson_interval(accuracy: float, count: int | None) -> tuple[float, float]:
    """The 95% confidence interval of an accuracy measured on `count` samples."""
    if not count:
        return accuracy, accuracy
    z = 1.96
    centre = (accuracy + z * z / (2 * count)) / (1 + z * z / count)
    half = z * math.sqrt(accuracy * (1 - accuracy) / count + (z / (2 * count)) ** 2) / (1 + z * z / count)
    return min(centre - half, accuracy), max(centre + half, accuracy)


def speedup_in(summary: Summary) -> float | None:
    """None for a file that was not timed."""
    dense, exported = (summary[stage].get("latency_ms") for stage in ("dense", "exported"))
    return dense / exported if dense is not None and exported is not None else None


def result_row(run: Run) -> dict[str, Any]:
    assert run.summary is not None
    dense, compressed, exported = (run.summary[stage] for stage in STAGES)
    low, high = (None, None)
    if "accuracy" in exported:
        low, high = wilson_interval(exported["accuracy"], run.summary.get("test_images"))
    return {
        "run": run.name,
        "seed": run.summary.get("seed"),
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
        "speedup": speedup_in(run.summary),
        "steps": run.summary.get("steps"),
        "train_seconds": run.summary.get("train_seconds"),
        "command": run.command,
        "packed_bytes": exported.get("packed_bytes", exported["bytes"]),
        "times_smaller": dense["bytes"] / shipped_bytes(run.summary),
        "dense_agreement": exported.get("dense_agreement"),
        "divergence": exported.get("divergence"),
        "metric": run.metric.name,
        "score": exported.get(run.metric.name),
        "dense_score": dense.get(run.metric.name),
        "samples_seen": run.summary.get("samples_seen"),
        "method_seconds": run.summary.get("method_seconds"),
    }


def level_label(point: Point) -> str:
    if "bits" in point:
        return f"{point['bits']:g} bits"
    return f"{point['n']:g}:{point['m']:g}" if "n" in point else f"{100 * point['sparsity']:.4g}%"


def scan_rows(table: Table) -> list[dict[str, Any]]:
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


def _read(path: Path, *keys: str) -> dict[str, Any]:
    content = read_mapping(path)
    require_format(content.get("format"), FORMAT, path)
    if missing := [key for key in keys if key not in content]:
        raise ParingError(f"{path} lacks {name_some(missing)}")
    return content


def read_scans(folder: Path) -> list[Table]:
    return [read_table(path) for path in sorted(folder.glob("sensitivity*.json"))]


def read_run(folder: Path, name: str) -> Run:
    if (folder / NAME).exists():
        search = read_search(folder / NAME)
        if "dense" not in search:
            raise ParingError(f"the search in {folder} has no baseline yet")
        return replace(read_run(folder / "best", name), search=search)
    run = Run(name, "", None, scans=read_scans(folder), folder=folder)
    if (folder / "summary.json").exists():
        summary = _read(folder / "summary.json", *_REQUIRED, "layers")
        run.summary = cast(Summary, summary)
        for stage, keys in _REQUIRED.items():
            labelled = "file" not in summary or "score" in summary["exported"]
            timed = "file" not in summary or "latency_ms" in summary["dense"]
            keys = (*[run.metric.name] * labelled, *(key for key in keys if timed or key != "latency_ms"))
            if missing := [key for key in keys if not isinstance(summary[stage].get(key), int | float)]:
                raise ParingError(f"{folder / 'summary.json'} has no number for {stage}.{missing[0]}")
        run.command = summary.get("command", "")
        if (folder / "history.json").exists():
            run.history = json.loads(read_text(folder / "history.json"))
        if (folder / BLOCKS).exists():
            run.blocks = json.loads(read_text(folder / BLOCKS))
    elif (folder / "run.json").exists():
        record = _read(folder / "run.json", "command", "flags", "overrides")
        run.command = shlex.join(["paring", record["command"], *record["flags"], *record["overrides"]])
    return run


def find_runs(roots: Sequence[Path]) -> list[Run]:
    """The finished runs and scans under `roots`. One that cannot be read is named and left out."""
    folders: set[Path] = set()
    unfinished = []
    for root in roots:
        if not root.is_dir():
            raise ParingError(f"{root} is not a folder")
        for folder, inner, files in os.walk(root.resolve()):
            inner[:] = [name for name in inner if name != "wandb" and not name.startswith(".")]
            if NAME in files:
                inner[:] = [name for name in inner if name not in ("best", "trials")]
            if (
                NAME in files
                or "summary.json" in files
                or any(n.startswith("sensitivity") and n.endswith(".json") for n in files)
            ):
                folders.add(Path(folder))
            elif "run.json" in files:
                unfinished.append(Path(folder).name)
    if unfinished:
        warnings.warn(f"unfinished, and left out: {name_some(sorted(unfinished))}", ParingWarning, stacklevel=2)
    runs, problems = [], []
    base = os.path.commonpath([folder.parent for folder in folders]) if folders else ""
    for path in sorted(folders):
        try:
            runs.append(read_run(path, str(path.relative_to(base))))
        except (ValueError, AttributeError) as error:
            problems.append(str(error))
    if not runs:
        raise ParingError(problems[0] if problems else f"there is no finished run under {name_some(roots)}")
    for problem in problems:
        warnings.warn(f"{problem}; that run is left out", ParingWarning, stacklevel=2)
    return runs
