"""TensorRT. Paring keeps its rules, and scores the file in ONNX Runtime."""

import shlex
from collections.abc import Callable

from paring.plugins.registry import register
from paring.plugins.target import Target
from paring.records.summaries import Summary
from paring.targets.onnx.standalone import load


def _trtexec(summary: Summary, name: str) -> str:
    """A dynamic axis needs its least, usual and largest size."""
    file, batch = summary["file"], summary["config"]["export"]["latency_batch"]

    def shapes(samples: int, size: Callable[[int, int], int]) -> str:
        described = []
        for key, shape in file["inputs"].items():
            largest = {int(axis) % len(shape): most for axis, most in file.get("axes", {}).get(key, {}).items()}
            sizes = [size(n, largest[axis] or n) if axis in largest else n for axis, n in enumerate(shape)]
            if sizes:  # a scalar has no shape to give
                described.append(f"{key}:{'x'.join(map(str, [samples if sizes[0] == 1 else sizes[0], *sizes[1:]]))}")
        return shlex.quote(",".join(described))

    least = shapes(1, lambda usual, most: 1 if most > usual else usual)
    usual, most = shapes(batch, lambda usual, most: usual), shapes(max(batch, 32), lambda usual, most: most)
    sparse = " --sparsity=enable" if any(layer["pattern"] == "2:4" for layer in summary["layers"]) else ""
    return f"trtexec --onnx={name} --stronglyTyped{sparse} --minShapes={least} --optShapes={usual} --maxShapes={most}"


def _notes(summary: Summary) -> list[str]:
    return [
        f"TensorRT was not run. The graph keeps its rules; the scores are from {summary['file']['measured_in']}, and "
        "so are the times in summary.json, which say nothing of a GPU."
    ]


register(
    Target(
        "tensorrt",
        "TensorRT",
        f"{__name__}.backend.TensorRtBackend",
        file_name="model.onnx",
        requires="TensorRT 10",
        packages=("onnxruntime",),
        script=(load,),
        other_files=("model.packed.onnx",),
        fuses=True,
        zero_points=False,
        supports=("graph", "suppression", "whole model", "other sizes", "scan"),
        usage=lambda summary, path: [_trtexec(summary, path.name)],
        notes=_notes,
    )
)
