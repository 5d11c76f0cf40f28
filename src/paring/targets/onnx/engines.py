"""For each runtime that takes an ONNX file: how the file is finished, what it forbids, and what runs it here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx

from paring.errors import require_choice
from paring.plugins.registry import TARGETS
from paring.targets.backend import backend_of
from paring.targets.runner import Runner


@dataclass(frozen=True)
class Engine:
    open: Callable[..., Runner]
    """(path or bytes, threads=) -> a session"""
    runs_in: str
    library: str = "onnxruntime"
    """The package that runs the file here."""
    finish: Callable[[onnx.GraphProto], None] = lambda graph: None
    broken_rules: Callable[[onnx.ModelProto], list[str]] = lambda model: []
    packs: bool = True
    """It loads the operators that expand packed weights."""
    drops_zeros: bool = True
    """It puts zeros back while loading, and not on every call."""


def engine_of(runtime: str) -> Engine:
    takers = [name for name, target in TARGETS.items() if target.file_name == "model.onnx"]
    require_choice("the runtime of an ONNX file", runtime, takers)
    backend: Any = backend_of(TARGETS[runtime])
    engine: Engine = backend.engine
    return engine
