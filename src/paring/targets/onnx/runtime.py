"""Running and timing exported files in ONNX Runtime."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch

from paring.graph.axes import BATCH
from paring.graph.trees import tensor_list
from paring.targets.runner import Feed, LayerCounts, Runner
from paring.targets.timing import in_turns

_INTEGER_LAYERS = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat", "MatMulInteger", "ConvInteger")
_FLOAT_LAYERS = (
    "Conv",
    "ConvTranspose",
    "LSTM",
    "GRU",
    "RNN",
    "FusedConv",
    "NhwcFusedConv",
    "Gemm",
    "FusedGemm",
    "MatMul",
    "FusedMatMul",
    "MatMulNBits",
)


class Session(Runner):
    """An ONNX Runtime session with the default graph optimisation, just as a user would open it.

    The optimisation is never switched off, since that would hide faults which the user then meets.

    With `fused=False`, the quantizers are not fused into this processor's integer kernels, and each computes exactly
    what ONNX defines. If `optimised_copy` is given, the optimised graph is written to that path.
    """

    def __init__(
        self, path: Path | bytes, *, threads: int | None = None, optimised_copy: Path | None = None, fused: bool = True
    ) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or torch.get_num_threads()
        options.log_severity_level = 4  # log only fatal errors, since the others are raised as exceptions anyway
        # Threads that go on spinning after a run would slow whatever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not fused:
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if optimised_copy is not None:
            options.optimized_model_filepath = str(optimised_copy)
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.path = path
        self.fused = fused
        inputs = self.session.get_inputs()
        outputs = self.session.get_outputs()
        self.names = [port.name for port in inputs]
        self.output_names = [port.name for port in outputs]
        # An axis of a port's shape is a number if its size is fixed, and a name, such as `BATCH`, if it may vary.
        self.one_at_a_time = bool(inputs) and inputs[0].shape[:1] == [1]  # the batch is fixed at one sample
        # If every input and output starts with the batch axis, a batch may be run in pieces.
        self.keeps_samples_apart = all(port.shape[:1] == [BATCH] for port in inputs + outputs)

    def run(self, feed: Feed) -> list[Any]:
        return list(self.session.run(None, feed))  # None asks for every output

    def count_layers(self) -> LayerCounts:
        """Count the convs and matrix products that run on integers, and those that run in float.

        The products within an attention, between its activations, count as float.
        """
        operators = runtime_operators(self.path, fused=self.fused)
        return {
            "integer_layers": sum(operators[name] for name in _INTEGER_LAYERS),
            "float_layers": sum(operators[name] for name in _FLOAT_LAYERS),
        }


def runtime_operators(path: Path | bytes, *, fused: bool = True) -> Counter[str]:
    """Count the operators that ONNX Runtime runs for this file, after its optimisation."""
    with tempfile.TemporaryDirectory() as folder:
        optimised = Path(folder, "optimised.onnx")
        Session(path, optimised_copy=optimised, fused=fused)  # opening the session writes the copy
        return Counter(node.op_type for node in onnx.load(optimised).graph.node)


def latencies_ms(
    paths: Sequence[Path | bytes],
    example: Any,
    *,
    threads: int = 1,
    seconds: float = 1.0,
    open_file: Callable[..., Runner] = Session,
) -> list[float]:
    """Return, for each file, the median time of one call on `example`. The files are timed in turns."""
    sessions = [open_file(path, threads=threads) for path in paths]
    feed = sessions[0].feed(*tensor_list(example))
    timings = in_turns([partial(session.run, feed) for session in sessions], seconds)
    return [timing.ms for timing in timings]
