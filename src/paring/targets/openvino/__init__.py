"""OpenVINO on a CPU."""

from paring.plugins.registry import register
from paring.plugins.target import Target
from paring.targets.onnx.usage import feed_of, notes_on_kernels
from paring.targets.openvino.standalone import load

register(
    Target(
        "openvino",
        "OpenVINO",
        f"{__name__}.backend.OpenVinoBackend",
        file_name="model.onnx",
        requires="OpenVINO 2025.0",
        packages=("openvino",),
        script=(load,),
        other_files=("model.packed.onnx",),
        fuses=True,
        supports=("graph", "suppression", "whole model", "other sizes", "scan"),
        usage=lambda summary, path: [
            f"openvino.compile_model({path.name!r}, 'CPU', {{'INFERENCE_PRECISION_HINT': 'f32'}})({feed_of(summary)})"
        ],
        notes=notes_on_kernels,
    )
)
