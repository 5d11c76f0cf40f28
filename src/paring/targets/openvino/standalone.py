"""How a run's `predict.py` opens its file. `load` is copied into that script, so it has its own imports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load(path: Path) -> Callable[[list[Any]], dict[str, Any]]:
    """Open the file, and return a function from a list of input arrays to the outputs by name."""
    import openvino

    model = openvino.compile_model(str(path), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    # An output, which OpenVINO calls a port, may have several names. The shortest is taken.
    return lambda inputs: {min(port.names, key=len): values for port, values in model(inputs).items()}
