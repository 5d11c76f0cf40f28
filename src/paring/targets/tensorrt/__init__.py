"""Registering `target=tensorrt`.

Paring does not run TensorRT, but checks the file against its rules and scores the file in ONNX Runtime. A `Summary` is
the record of a finished run.
"""

import shlex
from collections.abc import Callable
from pathlib import Path

from paring.plugins.registry import register
from paring.plugins.target import Target
from paring.records.summaries import Summary
from paring.targets.onnx.standalone import load

_LARGEST_BATCH = 32  # the engine is built for batches up to this size, or up to the usual batch if that is larger


def _shapes(summary: Summary, samples: int, choose: Callable[[int, int], int]) -> str:
    """Return the inputs' shapes for a batch of `samples`, as trtexec reads them, such as `input:8x3x224x224`.

    `choose` takes the usual and the largest size of a dynamic axis, and returns the size to use.
    """
    file = summary["file"]
    described = []
    for name, shape in file["inputs"].items():
        if not shape:  # a scalar has no shape to give
            continue
        sizes = list(shape)
        # "axes" has the largest size of each dynamic axis, or 0 if that is not known. Its keys are strings, as in JSON.
        for axis, largest in file.get("axes", {}).get(name, {}).items():
            usual = shape[int(axis)]
            sizes[int(axis)] = choose(usual, largest or usual)
        if sizes[0] == 1:  # the shapes are those of one sample, so this is taken for the batch axis
            sizes[0] = samples
        described.append(f"{name}:{'x'.join(map(str, sizes))}")
    return shlex.quote(",".join(described))


def _usage(summary: Summary, path: Path) -> list[str]:
    """Return the command that builds an engine. A dynamic axis needs its least, usual and largest size."""
    batch = summary["config"]["export"]["latency_batch"]
    # An axis may shrink to 1 only if it is known to vary, by having a largest size above its usual one.
    least = _shapes(summary, 1, lambda usual, largest: 1 if largest > usual else usual)
    usual = _shapes(summary, batch, lambda usual, largest: usual)
    most = _shapes(summary, max(batch, _LARGEST_BATCH), lambda usual, largest: largest)
    sparse = " --sparsity=enable" if any(layer["pattern"] == "2:4" for layer in summary["layers"]) else ""
    return [
        f"trtexec --onnx={path.name} --stronglyTyped{sparse} --minShapes={least} --optShapes={usual} --maxShapes={most}"
    ]


register(
    Target(
        name="tensorrt",
        title="TensorRT",
        backend=f"{__name__}.backend.TensorRtBackend",
        file_name="model.onnx",
        requires="TensorRT 10",
        packages=("onnxruntime",),
        script=(load,),  # the functions that are copied into a run's predict.py
        other_files=("model.packed.onnx",),
        fuses=True,  # a conv adds its shortcut and applies its activation before it rounds
        expands_weights=False,  # a layer that computes in float has float weights
        zero_points=False,  # every tensor is signed int8 around zero
        # What tasks and methods may need of a target. `paring.plugins.needs` explains each word.
        supports=("graph", "suppression", "whole model", "other sizes", "scan"),
        usage=_usage,
        notes=lambda summary: [
            f"TensorRT was not run. The graph keeps its rules; the scores are from {summary['file']['measured_in']}, "
            "and so are the times in summary.json, which say nothing of a GPU."
        ],
    )
)
