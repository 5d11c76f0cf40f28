"""How long one conv or linear layer takes in a target's own kernel, and a store of such times for this machine."""

import hashlib
import json
import math
import os
import platform
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, TensorProto, helper
from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.calls import probe
from paring.graph.channels.attention import opened_attention
from paring.graph.inputs import Inputs
from paring.graph.weights import WEIGHTED, channel_axis
from paring.layers.compressed import compressed_layers
from paring.system.files import read_mapping, write_json
from paring.targets.onnx.deployable import integer_weight_type
from paring.targets.onnx.engines import ENGINES
from paring.targets.onnx.graph_edits import Additions
from paring.targets.onnx.operators import OPSET

_COPIES = 3  # of the layer in one file, which share the cost of bringing the input into the kernel's layout
_ROUNDS = 5


@dataclass(frozen=True)
class Kernel:
    """A conv, or with no `window` a matrix product."""

    inputs: int
    outputs: int
    positions: tuple[int, ...]
    """The input's shape without its channels."""
    window: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
    weight_type: str = "float32"
    """`int8` or `uint8` for a layer that runs on integers."""
    gate: str = ""
    """`silu` or `hardswish`, if one follows a conv."""
    factors: bool = False
    """A conv's output is multiplied by a factor for each channel."""

    def resized(self, side: str, width: int) -> "Kernel":
        if self.groups == self.inputs == self.outputs > 1:
            return replace(self, inputs=width, outputs=width, groups=width)
        return replace(self, inputs=width) if side == "in" else replace(self, outputs=width)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.positions[0], self.inputs, *self.positions[1:]

    @property
    def written(self) -> int:
        """The number of values in the output, less the effect of padding."""
        strides = math.prod(self.strides)
        positions = math.prod(self.positions)
        return self.outputs * (positions * strides if self.transposed else -(-positions // strides))

    @property
    def macs(self) -> int:
        return self.written * self.inputs // self.groups * math.prod(self.window)


def kernels_of(model: nn.Module, example: Inputs) -> dict[str, list[Kernel]]:
    """Return one for each call of each layer."""
    found = defaultdict(list)

    def note(name: str, layer: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        x, axis, kind = args[0], channel_axis(layer), integer_weight_type(layer)
        if isinstance(layer, nn.Linear):
            kernel = Kernel(x.shape[-1], output.shape[-1], (x.shape[:-1].numel(),), weight_type=kind)
        else:
            positions = (x.shape[:axis].numel(), *x.shape[axis + 1 :])
            layout = layer.kernel_size, layer.stride, layer.dilation, layer.groups, layer.transposed
            kernel = Kernel(x.shape[axis], output.shape[axis], positions, *layout, weight_type=kind)
        found[name].append(kernel)

    with ExitStack() as hooks, opened_attention(model):
        for name, layer in compressed_layers(model).items():
            if isinstance(layer, WEIGHTED):
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        probe(model, example)
    return found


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
    sessions = [ENGINES[runtime].open(_file(kernel), threads=threads) for kernel in kernels]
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


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()[:20]


class Timings:
    """What has been timed on this kind of processor, in this version of the runtime and with so many threads."""

    def __init__(self, runtime: str, threads: int, folder: Path | None = None) -> None:
        library = version("openvino" if runtime == "openvino" else "onnxruntime")
        machine = platform.node(), platform.machine(), torch.backends.cpu.get_cpu_capability(), os.cpu_count()
        folder = folder or Path(os.environ.get("PARING_CACHE") or Path.home() / ".cache" / "paring")
        self.path = folder / f"timings-{_digest(machine, runtime, library, threads)}.json"
        self.known = self._stored()

    def _stored(self) -> dict[str, Any]:
        with suppress(ParingError):  # missing or damaged: it is all measured again
            return dict(read_mapping(self.path))
        return {}

    def of(self, what: object, measure: Callable[[], Any]) -> Any:
        if (key := _digest(what)) not in self.known:
            self.known[key] = measure()
            write_json(self.path, self._stored() | self.known)
        return self.known[key]
