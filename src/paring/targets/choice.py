"""The deployment targets, by the names that `target=` takes."""

from pathlib import Path
from typing import Any

from paring.targets.cuda.target import CudaTarget
from paring.targets.onnx.engines import ENGINES
from paring.targets.onnx.target import OnnxTarget
from paring.targets.target import Target

TARGETS: dict[str, Target] = {**{name: OnnxTarget(name) for name in ENGINES}, "cuda": CudaTarget()}


def target_named(name: str, format: str = "int") -> Target:
    """Return the target as it is for files in this number format."""
    return TARGETS[name].for_format(format)


def metadata_in(path: Path) -> dict[str, Any]:
    """What an exported file says of itself. A file whose ending names no target is read as the first one's."""
    fitting = (target for target in TARGETS.values() if target.supports.file_name.endswith(path.suffix.lower()))
    return next(fitting, TARGETS["cpu"]).metadata(path)
