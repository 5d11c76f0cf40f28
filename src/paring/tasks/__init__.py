"""What a model is for. Each task is a folder: its `__init__` lists its `METRICS`, and its `task.py` has `build`."""

import importlib
import pkgutil

METRICS: dict[str, tuple[str, ...]] = {
    folder.name: importlib.import_module(f"{__name__}.{folder.name}").METRICS
    for folder in pkgutil.iter_modules(__path__)
    if folder.ispkg
}
"""The metrics of each task, with its default first. Reading them loads no torch."""
