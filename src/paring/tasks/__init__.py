"""What a model is for. Each task is a folder: its `__init__` lists its `METRICS`, and its `task.py` has `build`.

A task that reads its own files and builds its own models also has `source.py`, with `claims`, `load_data` and
`build_model`. One that completes its data from the dense model names that function in `TARGETS`. One whose answers
need more than the output has a torch-free `standalone.py`, which a run's `predict.py` copies.
"""

import importlib
import importlib.util
import pkgutil
from collections.abc import Mapping
from typing import Any

METRICS: dict[str, tuple[str, ...]] = {
    folder.name: importlib.import_module(f"{__name__}.{folder.name}").METRICS
    for folder in pkgutil.iter_modules(__path__)
    if folder.ispkg
}
"""The metrics of each task, with its default first. Reading them loads no torch."""


def part_of(kind: str, name: str) -> Any:
    """Return a task's module of this name, or None if it has none."""
    path = f"{__name__}.{kind}.{name}"
    return importlib.import_module(path) if kind in METRICS and importlib.util.find_spec(path) else None


def imitates(settings: Mapping[str, Any]) -> bool:
    """Return whether the dense model's outputs are the truth for a task of these settings."""
    return settings["kind"] in ("fidelity", "embedding") or bool(settings.get("unlabelled"))
