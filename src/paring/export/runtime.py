"""Running and timing exported files in ONNX Runtime."""

import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from paring.trees import tensors_in

_INTEGER_LAYERS = (
    "QLinearConv",
    "QGemm",
    "QLinearMatMul",
    "MatMulIntegerToFloat",
    "MatMulInteger",
    "ConvInteger",
)
_FLOAT_LAYERS = (
    "Conv",
    "FusedConv",
    "NhwcFusedConv",
    "Gemm",
    "FusedGemm",
    "MatMul",
    "FusedMatMul",
    "MatMulNBits",
)


class Session:
    """A session with default optimisation, as a user's would be: switching that off hides real faults."""

    def __init__(self, path: Path | bytes, *, threads: int | None = None, optimised_copy: Path | None = None) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or torch.get_num_threads()
        options.log_severity_level = 4  # errors are raised too
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the next
        if optimised_copy is not None:
            options.optimized_model_filepath = str(optimised_copy)
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.names = [value.name for value in self.session.get_inputs()]

    def feed(self, *inputs: Tensor) -> dict[str, Any]:
        return {name: x.detach().cpu().contiguous().numpy() for name, x in zip(self.names, inputs, strict=True)}

    def outputs(self, *inputs: Tensor) -> list[Tensor]:
        return [torch.as_tensor(array) for array in self.session.run(None, self.feed(*inputs))]

    def predict(self, inputs: Any) -> dict[str, Tensor]:
        """Every output by its name, for inputs as the model takes them."""
        tensors, names = list(tensors_in(inputs).values()), [value.name for value in self.session.get_outputs()]
        if isinstance(inputs, Tensor) and self.session.get_inputs()[0].shape[:1] == [1]:  # a file for one at a time
            return dict(zip(names, map(torch.cat, zip(*map(self.outputs, inputs.split(1)), strict=True)), strict=True))
        return dict(zip(names, self.outputs(*tensors), strict=True))

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.outputs(*inputs)[0]


def runtime_operators(path: Path) -> Counter[str]:
    """The operators that ONNX Runtime runs for this file, after its optimisation."""
    with tempfile.TemporaryDirectory() as folder:
        Session(path, optimised_copy=Path(folder, "optimised.onnx"))
        return Counter(node.op_type for node in onnx.load(Path(folder, "optimised.onnx")).graph.node)


def count_layers(operators: Counter[str]) -> dict[str, int]:
    """Convs and matrix products by the arithmetic that they run in. Attention's own products count as float."""
    return {
        "integer_layers": sum(operators[name] for name in _INTEGER_LAYERS),
        "float_layers": sum(operators[name] for name in _FLOAT_LAYERS),
    }


def latencies_ms(paths: Sequence[Path], example: Any, *, threads: int = 1, seconds: float = 1.0) -> list[float]:
    """The median time of one call for each file. Files take turns, so a busy moment costs them all alike."""
    sessions = [Session(path, threads=threads) for path in paths]
    feed = sessions[0].feed(*tensors_in(example).values())
    times: list[list[float]] = [[] for _ in paths]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 10 or time.perf_counter() < deadline:
        for session, taken in zip(sessions, times, strict=True):
            session.session.run(None, feed)  # fills the processor's caches
            for _ in range(5):
                began = time.perf_counter()
                session.session.run(None, feed)
                taken.append(time.perf_counter() - began)
    return [1000 * statistics.median(taken) for taken in times]
