"""Describing what differs between the runtimes that take an ONNX file, such as ONNX Runtime and OpenVINO."""

from collections.abc import Callable
from dataclasses import dataclass

from onnx import GraphProto

from paring.errors import require_choice
from paring.plugins.registry import TARGETS
from paring.targets.backend import backend_of
from paring.targets.runner import Runner


@dataclass(frozen=True)
class Engine:
    """What is particular to one runtime of ONNX files."""

    open: Callable[..., Runner]
    """Opens a path or bytes, and takes `threads` as a keyword."""
    runs_in: str
    """The title of the runtime that `open` uses, which may be one that only stands in for the target's own."""
    library: str = "onnxruntime"
    """The package that runs the file here."""
    finish: Callable[[GraphProto], None] = lambda graph: None
    """Makes the last edits to a graph, in place. It raises if the runtime would reject that graph."""
    packs: bool = True
    """Whether the runtime can load a packed file, which stores weights in fewer bits, with operators to expand them."""
    drops_zeros: bool = True
    """Whether a packed file leaves out zeros. That suits a runtime which puts them back only once, while loading."""


def engine_of(runtime: str) -> Engine:
    """Return the engine of the target of this name. Refuse a target whose file is not ONNX."""
    onnx_targets = [name for name, target in TARGETS.items() if target.file_name == "model.onnx"]
    require_choice("the runtime of an ONNX file", runtime, onnx_targets)
    return backend_of(TARGETS[runtime]).engine  # type: ignore[attr-defined, no-any-return]
