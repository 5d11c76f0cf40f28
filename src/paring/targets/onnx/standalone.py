"""How a run's `predict.py` opens its file. It gets a copy of this, so the function has its own imports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load(path: Path) -> Callable[[list[Any]], dict[str, Any]]:
    """Open the file, and return a function from a list of input arrays to the outputs by name."""
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    outputs = [port.name for port in session.get_outputs()]
    return lambda inputs: dict(zip(outputs, session.run(None, dict(zip(names, inputs, strict=True))), strict=True))
