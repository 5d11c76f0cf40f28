"""Writing the packed twin of an exported file, once it is seen to give the same outputs."""

import warnings
from pathlib import Path

import onnx
import torch

from paring.errors import ParingWarning
from paring.graph.inputs import Inputs
from paring.graph.trees import map_tensors
from paring.system.files import write_bytes
from paring.targets.onnx.engines import engine_of
from paring.targets.onnx.graph_edits import metadata_of
from paring.targets.onnx.packing import packed, packed_path


def export_packed(path: str | Path, example_input: Inputs, *, least_saving: float = 0.1) -> Path | None:
    """Write NAME.packed.onnx beside the exported file NAME.onnx, with zeros left out and narrow weights packed.

    Returns its path, or None where it would save less than `least_saving` or the target cannot load it.
    """
    path, model = Path(path), onnx.load(path)
    target = engine_of(metadata_of(model).get("target", "cpu"))
    content = packed(model, drops_zeros=target.drops_zeros).SerializeToString()
    if not target.packs or len(content) >= (1 - least_saving) * path.stat().st_size:
        return None
    example = map_tensors(lambda _, x: x.float() if x.is_floating_point() else x, example_input)
    expected = target.open(path).predict(example)
    try:
        torch.testing.assert_close(target.open(content).predict(example), expected, rtol=0, atol=0, equal_nan=True)
    except Exception:  # each runtime has errors of its own
        message = (
            f"{packed_path(path).name} was not written, since {target.runs_in} does not give the same outputs for it"
        )
        warnings.warn(message, ParingWarning, stacklevel=2)
        return None
    write_bytes(packed_path(path), content)
    return packed_path(path)
