"""Reading and checking a stored sensitivity table.

A sensitivity scan compresses one layer at a time, at several levels, and scores the model each time. A level is a
sparsity or a number of bits. The smallest table looks like this:

    {"format": 1, "baseline": 0.91, "layers": {"conv1": [{"sparsity": 0.5, "accuracy": 0.89}]}}
"""

import math
from pathlib import Path
from typing import Any, TypedDict, cast

from paring.errors import ParingError
from paring.records.metrics import metric_in
from paring.records.reading import read_record

FORMAT = 1  # the version of the file's layout
Point = dict[str, float]
"""One measurement: its level (`sparsity` or `bits`, and `n` and `m` for N:M), its score, `loss` and `divergence`."""


class Table(TypedDict, total=False):
    """Holds a sensitivity scan's scores. A table that a user has typed needs only `format`, `baseline` and `layers`.

    `baseline` is the dense model's score. `layers` has a curve for each layer, measured with only that layer
    compressed.
    """

    format: int
    kind: str  # what the scan varied, such as "unstructured" or "bits"
    hash: str  # a digest of the weights, the data and the scan's settings; a scan resumes only a table with its hash
    weights_hash: str  # a digest of the weights that were scanned
    complete: bool
    metric: dict[str, Any]
    """The task's metric, unless that is accuracy."""
    baseline: float
    baseline_loss: float
    samples: int
    seconds: float
    sizes: dict[str, int]  # each layer's number of weights
    layers: dict[str, list[Point]]
    whole_model: list[Point]  # the curve with all the layers compressed at once


def axis_of(table: Table) -> str:
    """Return the key under which the table's points hold their level."""
    return "bits" if table.get("kind") == "bits" else "sparsity"


def _require_number(value: object, low: float, high: float, what: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise ParingError(f"{what} is {value!r}, but must be a number from {low:g} to {high:g}")


def read_table(path: Path) -> Table:
    """Read and check a table. A run's folder stands for the `sensitivity.json` in it."""
    if path.is_dir():
        path /= "sensitivity.json"
    table = read_record(path, FORMAT)
    if not isinstance(table.get("layers"), dict) or not table["layers"]:
        raise ParingError(f"{path} is not a sensitivity table: it has no layers")
    metric = metric_in(table)
    low, high = (0.0, 1.0) if metric.name == "accuracy" else (-math.inf, math.inf)
    _require_number(table.get("baseline"), low, high, f"{path}: baseline")
    axis = axis_of(cast(Table, table))
    curves = list(table["layers"].items())
    if "whole_model" in table:
        curves.append(("whole_model", table["whole_model"]))
    for name, curve in curves:
        if not isinstance(curve, list) or not curve or not all(isinstance(point, dict) for point in curve):
            raise ParingError(f"{path}: layer {name} must have a list of points")
        for point in curve:
            # A level is at most 16 bits, or a sparsity of at most 1.
            _require_number(point.get(axis), 0, 16 if axis == "bits" else 1, f"{path}: a level ({axis}) of {name}")
            _require_number(point.get(metric.name), low, high, f"{path}: a score ({metric.name}) of {name}")
            _require_number(point.get("divergence", 0), 0, math.inf, f"{path}: a divergence of {name}")
            if "n" in point:  # an N:M pattern, which keeps n of every m weights
                _require_number(point["n"], 1, 256, f"{path}: an n of {name}")
                _require_number(point.get("m"), 2, 256, f"{path}: an m of {name}")
    return cast(Table, table)
