"""Registering `target=cpu`, which is ONNX Runtime on any x86 or Arm processor."""

from paring.plugins.registry import register
from paring.plugins.target import Target
from paring.targets.onnx.standalone import load
from paring.targets.onnx.usage import feed_of, notes_on_kernels

register(
    Target(
        name="cpu",
        title="ONNX Runtime",
        backend=f"{__name__}.backend.OnnxRuntimeBackend",
        file_name="model.onnx",
        requires="ONNX Runtime 1.19",
        packages=("onnxruntime",),  # what runs the file
        written_with=("onnx",),  # what writes it
        script=(load,),  # the functions that are copied into a run's `predict.py`
        other_files=("model.packed.onnx",),
        packs_zeros=True,  # pruned weights take fewer bytes, in the packed file
        # What tasks and methods may need of a target. `paring.plugins.needs` explains each word.
        supports=("graph", "suppression", "cache", "whole model", "other sizes", "scan"),
        otherwise="transformers",  # the target that is used instead, for a task with other needs
        # The line of Python that a user is shown for running the file.
        usage=lambda summary, path: [f"onnxruntime.InferenceSession({path.name!r}).run(None, {feed_of(summary)})"],
        notes=notes_on_kernels,
    )
)
