"""Running exported files in OpenVINO."""

import functools
import sys
from pathlib import Path
from typing import Any

import torch

from paring.errors import ParingError
from paring.targets.onnx.backend import OnnxBackend
from paring.targets.onnx.engines import Engine
from paring.targets.runner import Feed, LayerCounts, Runner

_LAYER_TYPES = ("Convolution", "GroupConvolution", "FullyConnected", "MatMul", "Deconvolution")


def import_openvino() -> Any:
    """Import OpenVINO without its model converter, whose import reports to Intel."""
    converter = "openvino.tools.ovc"
    # An entry of None makes Python refuse to import the module. If it has been imported already, it is left as it is.
    is_blocked = sys.modules.setdefault(converter, None) is None  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError as error:
        raise ParingError(
            "target=openvino needs the openvino extra: pip install '.[openvino]' in Paring's folder"
        ) from error
    finally:
        if is_blocked:
            del sys.modules[converter]
    return openvino


@functools.cache
def _core() -> Any:
    """Return the one OpenVINO core of this process.

    Each core installs a signal stack of its own, and restores the previous one when it closes. If two cores close in
    the wrong order, the second restores the first core's stack, which has been freed. The next Ctrl-C is then a
    segmentation fault.
    """
    return import_openvino().Core()


class OpenVinoSession(Runner):
    """Runs a file on the CPU, and in float32 where OpenVINO would otherwise choose half precision."""

    def __init__(self, path: Path | bytes, *, threads: int | None = None) -> None:
        model = _core().read_model(path)
        settings = {
            "INFERENCE_NUM_THREADS": threads or torch.get_num_threads(),
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": False,
        }
        self.compiled = _core().compile_model(model, "CPU", settings)
        self.request = self.compiled.create_infer_request()
        # A port may have several names, of which the shortest is taken.
        self.names = [min(port.names, key=len) for port in model.inputs]
        self.output_names = [min(port.names, key=len) for port in model.outputs]
        # This is true if the first axis of the first input, which is the batch, is fixed at a size of 1.
        self.one_at_a_time = list(model.inputs[0].partial_shape)[:1] == [1]

    def run(self, feed: Feed) -> list[Any]:
        return list(self.request.infer(list(feed.values())).to_tuple())

    def count_layers(self) -> LayerCounts:
        """Count the convs and matrix products of the compiled model, by whether they run on integers or in float."""
        # `get_rt_info` gives what the compiler has decided for a node, and `astype(str)` unwraps one of its entries.
        nodes = [node.get_rt_info() for node in self.compiled.get_runtime_model().get_ops()]
        precisions = [
            node["runtimePrecision"].astype(str) for node in nodes if node["layerType"].astype(str) in _LAYER_TYPES
        ]
        integer = sum(name in ("u8", "i8") for name in precisions)
        return {"integer_layers": integer, "float_layers": len(precisions) - integer}


class OpenVinoBackend(OnnxBackend):
    # A packed file keeps its zeros, since OpenVINO would put them back on every call, and not once while loading.
    engine = Engine(OpenVinoSession, "OpenVINO", library="openvino", drops_zeros=False)

    def require_runtime(self) -> None:
        import_openvino()
