"""ONNX Runtime on any x86 or Arm processor."""

from paring.plugins.registry import register
from paring.plugins.target import Target
from paring.targets.onnx.standalone import load
from paring.targets.onnx.usage import feed_of, notes_on_kernels

register(
    Target(
        "cpu",
        "ONNX Runtime",
        f"{__name__}.backend.OnnxRuntimeBackend",
        file_name="model.onnx",
        requires="ONNX Runtime 1.19",
        packages=("onnxruntime",),
        written_with=("onnx",),
        script=(load,),
        other_files=("model.packed.onnx",),
        packs_zeros=True,
        supports=("graph", "suppression", "whole model", "other sizes", "scan"),
        otherwise="transformers",
        usage=lambda summary, path: [f"onnxruntime.InferenceSession({path.name!r}).run(None, {feed_of(summary)})"],
        notes=notes_on_kernels,
    )
)
