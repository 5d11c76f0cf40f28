"""Measuring how long one conv or linear layer takes in a runtime, by timing a small ONNX file made for that purpose.

`OnnxClock` does that, and also times the files of whole models.

A `Kernel` describes one call of a layer by its shapes and its weight's type. `Additions` collects a graph's new nodes
and constants, and gives the name of each one's output.
"""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper
from torch import nn

from paring.graph.inputs import Inputs
from paring.targets.clock import Clock, TimingCache
from paring.targets.kernels import Kernel
from paring.targets.onnx.engines import engine_of
from paring.targets.onnx.graph_edits import Additions
from paring.targets.onnx.onnx_file import file_to_time
from paring.targets.onnx.operators import OPSET
from paring.targets.onnx.runtime import latencies_ms
from paring.targets.runner import Feed, Runner
from paring.targets.timing import wall_ms

# A file holds this many copies of the layer, which share the cost of bringing the input into the kernel's layout.
_COPIES = 3
_ROUNDS = 5
_SECONDS_PER_TURN = 1e-3  # in each round, one kernel is called again and again for this long


def _file_of_kernel(kernel: Kernel) -> bytes:
    """Return an ONNX file that applies several copies of the kernel to one input.

    The file is only timed, so its weights, scales and constants are arbitrary.
    """
    graph = GraphProto(name="kernel")
    is_integer = kernel.weight_type != "float32"
    new = Additions(graph, prefix="k")
    random = np.random.default_rng(0)
    grid = new.constant(0.05, np.float32), new.constant(0, np.uint8)  # the scale and the zero point of every activation

    def quantized(name: str) -> str:
        """Round an activation to the grid, unless the kernel is a float one."""
        return new.node("DequantizeLinear", new.node("QuantizeLinear", name, *grid), *grid) if is_integer else name

    def quantized_constant(values: Any) -> str:
        return new.node("DequantizeLinear", new.constant(values, np.uint8), *grid)

    def after_conv(x: str) -> str:
        """Add what the export writes after the conv: a factor for each channel, or a SiLU or hard-swish ("gate")."""
        if kernel.factors:
            factor = quantized_constant(np.full((kernel.outputs, *[1] * len(kernel.window)), 9))
        elif kernel.gate == "silu":
            factor = quantized(new.node("Sigmoid", x))
        elif kernel.gate == "hardswish" and is_integer:  # its gate is x + 3, rounded; the level 60 stands for 3
            factor = quantized(new.node("Add", x, quantized_constant(60)))
        elif kernel.gate == "hardswish":
            return new.node("HardSwish", x)
        else:
            return x
        return quantized(new.node("Mul", x, factor))

    # A weight is [outputs, inputs, ...], except that a transposed conv has its inputs first.
    rows, columns = (kernel.inputs, kernel.outputs) if kernel.transposed else (kernel.outputs, kernel.inputs)
    source = new.node("DequantizeLinear", "x", *grid) if is_integer else "x"
    for _ in range(_COPIES):
        levels = random.integers(1, 60, (rows, columns // kernel.groups, *kernel.window), np.int8)
        weight = new.constant(levels, kernel.weight_type)
        if is_integer:
            zero = 128 if kernel.weight_type == "uint8" else 0  # the middle of the type, as in an exported file
            scales = new.constant([1e-3] * rows, np.float32)
            zero_points = new.constant([zero] * rows, kernel.weight_type)
            weight = new.node("DequantizeLinear", weight, scales, zero_points, axis=0)
        if kernel.window:  # the size of a conv's window, which is empty for a linear layer
            # ONNX lists the padding at the start of each axis, and then that at the end of each.
            pads = [dilation * (size // 2) for size, dilation in zip(kernel.window, kernel.dilations, strict=True)] * 2
            operator = "ConvTranspose" if kernel.transposed else "Conv"
            result = new.node(
                operator,
                source,
                weight,
                group=kernel.groups,
                strides=kernel.strides,
                dilations=kernel.dilations,
                pads=pads,
            )
            # The pool shrinks the output, so that little time goes into handing it back.
            result = quantized(new.node("GlobalAveragePool", after_conv(quantized(result))))
        else:
            result = new.node("Gemm", source, weight, transB=1)
        graph.output.add(name=result)
    input_type = TensorProto.UINT8 if is_integer else TensorProto.FLOAT
    graph.input.append(helper.make_tensor_value_info("x", input_type, kernel.shape))
    graph.node.extend(new.nodes)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10).SerializeToString()


def _fastest_call(session: Runner, feed: Feed) -> float:
    """Call the session for one turn, and return the milliseconds of its fastest call."""
    deadline = time.perf_counter() + _SECONDS_PER_TURN
    call = partial(session.run, feed)
    fastest = wall_ms(call)
    while time.perf_counter() < deadline:
        fastest = min(fastest, wall_ms(call))
    return fastest


class OnnxClock(Clock):
    """Times kernels and files in a runtime that takes ONNX."""

    def __init__(self, runtime: str, threads: int, cache: Path | None) -> None:
        self.engine = engine_of(runtime)
        self.runtime = runtime
        self.threads = threads
        self.timings = TimingCache(runtime, self.engine.library, threads, cache)

    def kernel_times(self, kernels: Sequence[Kernel]) -> list[float]:
        """Time the kernels in turns. Each kernel's fastest call counts, since a busy machine can only add time."""
        sessions = [self.engine.open(_file_of_kernel(kernel), threads=self.threads) for kernel in kernels]
        feeds = [{"x": np.ones(k.shape, np.float32 if k.weight_type == "float32" else np.uint8)} for k in kernels]
        rounds = [list(map(_fastest_call, sessions, feeds)) for _ in range(_ROUNDS)]
        return [min(times) / _COPIES for times in zip(*rounds, strict=True)]

    def file_of(self, model: nn.Module, batch: Inputs) -> bytes:
        return file_to_time(model, batch, self.runtime)

    def file_times(self, files: Sequence[bytes], batch: Inputs, seconds: float) -> list[float]:
        return latencies_ms(files, batch, threads=self.threads, seconds=seconds, open_file=self.engine.open)
