"""How a run's `predict.py` opens its file. `load` is copied into that script, so it has its own imports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load(path: Path) -> Callable[[list[Any]], dict[str, Any]]:
    """Open the file, and return a function from a list of input arrays to the outputs by name."""
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    input_names = [port.name for port in session.get_inputs()]
    output_names = [port.name for port in session.get_outputs()]

    def run(inputs: list[Any]) -> dict[str, Any]:
        outputs = session.run(None, dict(zip(input_names, inputs, strict=True)))  # None asks for every output
        return dict(zip(output_names, outputs, strict=True))

    return run
