"""How a run's `predict.py` opens its file. It gets a copy of this, so the function has its own imports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load(path: Path) -> Callable[[list[Any]], dict[str, Any]]:
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names, outputs = ([port.name for port in side] for side in (session.get_inputs(), session.get_outputs()))
    return lambda inputs: dict(zip(outputs, session.run(None, dict(zip(names, inputs, strict=True))), strict=True))
