"""How long one conv or linear layer takes in a target's own kernel, and a store of such times for this machine."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper
from torch import nn

from paring.graph.inputs import Inputs
from paring.targets.clock import Clock
from paring.targets.kernels import Kernel
from paring.targets.onnx.engines import engine_of
from paring.targets.onnx.graph_edits import Additions
from paring.targets.onnx.onnx_file import file_to_time
from paring.targets.onnx.operators import OPSET
from paring.targets.onnx.runtime import latencies_ms

_COPIES = 3  # of the layer in one file, which share the cost of bringing the input into the kernel's layout
_ROUNDS = 5


def _file(kernel: Kernel) -> bytes:
    graph, integer = GraphProto(name="kernel"), kernel.weight_type != "float32"
    new, random = Additions(graph, "k"), np.random.default_rng(0)
    grid = new.constant(0.05, np.float32), new.constant(0, np.uint8)

    def rounded(name: str) -> str:
        return new.node("DequantizeLinear", new.node("QuantizeLinear", name, *grid), *grid) if integer else name

    def constant(values: Any) -> str:
        return new.node("DequantizeLinear", new.constant(values, np.uint8), *grid)

    def after_conv(x: str) -> str:
        """Add the operators that the export writes for the kernel's factors or its gate."""
        if kernel.factors:
            return rounded(new.node("Mul", x, constant(np.full((kernel.outputs, *[1] * len(kernel.window)), 9))))
        if kernel.gate == "silu":
            return rounded(new.node("Mul", x, rounded(new.node("Sigmoid", x))))
        if kernel.gate == "hardswish" and integer:
            return rounded(new.node("Mul", x, rounded(new.node("Add", x, constant(60)))))
        return new.node("HardSwish", x) if kernel.gate else x

    ends = (kernel.inputs, kernel.outputs) if kernel.transposed else (kernel.outputs, kernel.inputs)
    source = new.node("DequantizeLinear", "x", *grid) if integer else "x"
    for _ in range(_COPIES):
        levels = random.integers(1, 60, (ends[0], ends[1] // kernel.groups, *kernel.window), np.int8)
        weight = new.constant(levels, kernel.weight_type)
        if integer:
            zero = 128 * (kernel.weight_type == "uint8")
            steps = new.constant([1e-3] * ends[0], np.float32), new.constant([zero] * ends[0], kernel.weight_type)
            weight = new.node("DequantizeLinear", weight, *steps, axis=0)
        if kernel.window:
            pads = [gap * (size // 2) for size, gap in zip(kernel.window, kernel.dilations, strict=True)] * 2
            layout: dict[str, Any] = {"strides": kernel.strides, "dilations": kernel.dilations, "pads": pads}
            operator = "ConvTranspose" if kernel.transposed else "Conv"
            result = rounded(new.node(operator, source, weight, group=kernel.groups, **layout))
            result = rounded(new.node("GlobalAveragePool", after_conv(result)))
        else:
            result = new.node("Gemm", source, weight, transB=1)
        graph.output.append(helper.make_tensor_value_info(result, TensorProto.FLOAT, None))
    graph.input.append(
        helper.make_tensor_value_info("x", TensorProto.UINT8 if integer else TensorProto.FLOAT, kernel.shape)
    )
    graph.node.extend(new.nodes)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10).SerializeToString()


def kernel_times(kernels: Sequence[Kernel], runtime: str, threads: int) -> list[float]:
    """Milliseconds for each. They take turns, and the fastest call counts, since a busy moment only ever adds."""
    sessions = [engine_of(runtime).open(_file(kernel), threads=threads) for kernel in kernels]
    feeds = [{"x": np.ones(k.shape, np.float32 if k.weight_type == "float32" else np.uint8)} for k in kernels]
    times = [float("inf")] * len(kernels)
    for _ in range(_ROUNDS):
        for index, (session, feed) in enumerate(zip(sessions, feeds, strict=True)):
            began = time.perf_counter()
            while True:
                start = time.perf_counter()
                session.run(feed)
                times[index] = min(times[index], (now := time.perf_counter()) - start)
                if now - began > 1e-3:
                    break
    return [1000 * taken / _COPIES for taken in times]


class OnnxClock(Clock):
    def __init__(self, runtime: str, threads: int, cache: Path | None) -> None:
        super().__init__(runtime, engine_of(runtime).library, threads, cache)

    def kernel_times(self, kernels: Sequence[Kernel]) -> list[float]:
        return kernel_times(kernels, self.runtime, self.threads)

    def file_of(self, model: nn.Module, batch: Inputs) -> bytes:
        return file_to_time(model, batch, self.runtime)

    def file_times(self, files: Sequence[bytes], batch: Inputs, seconds: float) -> list[float]:
        return latencies_ms(files, batch, threads=self.threads, seconds=seconds, open_file=engine_of(self.runtime).open)
