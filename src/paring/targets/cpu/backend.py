"""Writing files for ONNX Runtime."""

from paring.targets.onnx.backend import OnnxBackend
from paring.targets.onnx.engines import Engine
from paring.targets.onnx.float_layers import speed_up_float_layers
from paring.targets.onnx.runtime import Session


class OnnxRuntimeBackend(OnnxBackend):
    # `Session` opens a file in the runtime, and `finish` makes the last edits to a graph before it is written.
    engine = Engine(Session, "ONNX Runtime", finish=speed_up_float_layers)
