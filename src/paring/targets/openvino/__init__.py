"""Registering `target=openvino`, which runs an ONNX file in OpenVINO on a CPU."""

from paring.plugins.registry import register
from paring.plugins.target import Target
from paring.targets.onnx.usage import feed_of, notes_on_kernels
from paring.targets.openvino.standalone import load

register(
    Target(
        name="openvino",
        title="OpenVINO",
        backend=f"{__name__}.backend.OpenVinoBackend",
        file_name="model.onnx",
        requires="OpenVINO 2025.0",
        packages=("openvino",),
        script=(load,),  # the functions that are copied into a run's `predict.py`
        other_files=("model.packed.onnx",),
        fuses=True,  # a conv adds a shortcut and applies any activation before it rounds its output
        # What tasks and methods may need of a target. `paring.plugins.needs` explains each word.
        supports=("graph", "suppression", "cache", "whole model", "other sizes", "scan"),
        # The line of Python that a user is shown for running the file.
        usage=lambda summary, path: [
            f"openvino.compile_model({path.name!r}, 'CPU', {{'INFERENCE_PRECISION_HINT': 'f32'}})({feed_of(summary)})"
        ],
        notes=notes_on_kernels,
    )
)
