"""How a run's `predict.py` opens its file. `load` is copied into that script, so it has its own imports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load(path: Path) -> Callable[[list[Any]], dict[str, Any]]:
    """Open the file, and return a function from a list of input arrays to the outputs by name."""
    import json

    import torch
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path)
    (metadata,) = program.load_method("metadata").execute([])
    output_names = json.loads(metadata)["interface"]["outputs"]

    def run(inputs: list[Any]) -> dict[str, Any]:
        tensors = [torch.tensor(x).clone(memory_format=torch.contiguous_format) for x in inputs]
        try:
            outputs = program.load_method("forward").execute(tensors)  # the program keeps a method once it is loaded
        except RuntimeError as error:
            raise ValueError(f"the file does not take an input of this shape and type ({error})") from error
        return {name: y.numpy() for name, y in zip(output_names, outputs, strict=True)}

    return run
