"""Writing a packed copy of an exported file, after checking that it gives the same outputs."""

from pathlib import Path

import onnx
import torch

from paring.errors import warn
from paring.graph.inputs import Inputs
from paring.graph.trees import in_float32
from paring.system.files import write_bytes
from paring.targets.onnx.engines import engine_of
from paring.targets.onnx.graph_edits import metadata_of
from paring.targets.onnx.packing import packed


def export_packed(path: str | Path, example_input: Inputs, *, least_saving: float = 0.1) -> Path | None:
    """Write NAME.packed.onnx beside the exported file NAME.onnx, with zeros left out and narrow weights packed.

    Returns the new file's path. Nothing is written, and None is returned, if packing saves less than the share
    `least_saving` of the bytes, or if the target's runtime cannot load the copy or gives other outputs for it.
    """
    path = Path(path)
    model = onnx.load(path)
    # The engine describes the runtime that the file was exported for. `packs` says that it can load packed weights, and
    # `drops_zeros` that leaving out the zeros does not slow its calls.
    engine = engine_of(metadata_of(model).get("target", "cpu"))  # a file that names no target is ONNX Runtime's
    content = packed(model, drops_zeros=engine.drops_zeros).SerializeToString()
    if not engine.packs or len(content) >= (1 - least_saving) * path.stat().st_size:
        return None
    packed_path = path.with_suffix(".packed.onnx")
    example = in_float32(example_input)
    expected = engine.open(path).predict(example)
    try:
        torch.testing.assert_close(engine.open(content).predict(example), expected, rtol=0, atol=0, equal_nan=True)
    except Exception:  # each runtime has errors of its own
        warn(
            f"{packed_path.name} was not written, since {engine.runs_in} does not give the same outputs for it",
            stacklevel=2,
        )
        return None
    write_bytes(packed_path, content)
    return packed_path
