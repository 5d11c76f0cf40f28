"""Sensitivity tables: their file format, and the hash that ties one to its weights."""

import hashlib
import math
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import nn

from paring.errors import ParingError, ParingWarning, name_some
from paring.files import read_mapping, require_format

FORMAT = 1
Table = dict[str, Any]


def weights_hash(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        digest.update(name.encode())
        digest.update(parameter.detach().float().cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


def axis_of(table: Table) -> str:
    return "bits" if table.get("kind") == "bits" else "sparsity"


def _require_number(value: object, low: float, high: float, what: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise ParingError(f"{what} is {value!r}, but must be a number from {low} to {high}")


def read_table(path: Path) -> Table:
    """Read and check a table. A run's folder stands for the `sensitivity.json` in it."""
    path = path / "sensitivity.json" if path.is_dir() else path
    table = read_mapping(path)
    require_format(table.get("format"), FORMAT, path)
    if not isinstance(table.get("layers"), dict) or not table["layers"]:
        raise ParingError(f"{path} is not a sensitivity table: it has no layers")
    _require_number(table.get("baseline"), 0, 1, f"{path}: baseline")
    axis = axis_of(table)
    for name, curve in table["layers"].items():
        if not isinstance(curve, list) or not curve or not all(isinstance(point, dict) for point in curve):
            raise ParingError(f"{path}: layer {name} must have a list of points")
        for point in curve:
            _require_number(point.get(axis), 0, 16 if axis == "bits" else 1, f"{path}: a {axis} of {name}")
            _require_number(point.get("accuracy"), 0, 1, f"{path}: an accuracy of {name}")
            _require_number(point.get("divergence", 0), 0, math.inf, f"{path}: a divergence of {name}")
    return table


def require_match(table: Table, kind: str, weights: str, names: Collection[str]) -> None:
    """Refuse a table of another kind, of other weights, or without some of the layers."""
    if table.get("kind", "unstructured") != kind:
        raise ParingError(f"the sensitivity table is of kind {table.get('kind', 'unstructured')}, not {kind}")
    if "weights_hash" not in table:
        message = "the sensitivity table has no weights_hash, so nothing shows that it belongs to these weights"
        warnings.warn(message, ParingWarning, stacklevel=2)
    elif table["weights_hash"] != weights:
        raise ParingError("the sensitivity table was measured on other weights; scan these, or leave it out")
    if missing := [name for name in names if name not in table["layers"]]:
        raise ParingError(f"the sensitivity table lacks {name_some(missing)}; finish the scan, or exclude them")
