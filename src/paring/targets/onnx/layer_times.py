"""What integers gain or lose in a target's runtime: layer by layer from single kernels, and for a whole file.

Every integer layer rescales each value that it writes, and a SiLU or hard-swish takes several passes over them. A layer
with little arithmetic for each value may lose more by that than it gains.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from paring.graph.inputs import Inputs
from paring.targets.onnx.engines import ENGINES
from paring.targets.onnx.kernel_times import Kernel, Timings, kernel_times
from paring.targets.onnx.onnx_file import file_to_time
from paring.targets.onnx.runtime import latencies_ms

_PROBE = Kernel(16, 96, (1, 28, 28), (1, 1), (1, 1), (1, 1))  # a conv that does little beside writing its values
_GATES = ("silu", "hardswish")
_CONVERSION = 3  # multiplications that take as long as a change of type, and of layout on both sides of it
_SECONDS = 0.5


@dataclass
class LayerTimes:
    """Milliseconds. The defaults are for a runtime that is not timed, in which factors cost nothing."""

    on_integers: dict[str, float]
    in_float: dict[str, float]
    multiplication: float = 0.0
    """For each value that is multiplied by its channel's factor."""

    @property
    def conversion(self) -> float:
        """For each value that passes between an integer layer and a float one."""
        return _CONVERSION * self.multiplication


@dataclass
class Clock:
    """Times kernels and files in one runtime. The times are kept, so that one machine always gives one answer."""

    runtime: str
    threads: int
    cache: Path | None

    def layers(self, kernels: Mapping[str, Sequence[Kernel]], gates: Mapping[str, str]) -> LayerTimes:
        """`kernels` has each layer's calls, on integers. `gates` names the SiLU or hard-swish that follows a layer."""
        integer_probe = replace(_PROBE, weight_type="int8")
        probes = [replace(integer_probe, gate=gate) for gate in ("", *_GATES)]
        narrow = list(dict.fromkeys([*probes, *(kernel for calls in kernels.values() for kernel in calls)]))
        wanted = [*narrow, *map(_in_float, narrow), replace(integer_probe, factors=True)]
        store = Timings(self.runtime, self.threads, self.cache)
        ms = dict(zip(wanted, store.of(wanted, lambda: kernel_times(wanted, self.runtime, self.threads)), strict=True))

        def time_of(kernel: Kernel, gate: str) -> float:
            probe = _PROBE if kernel.weight_type == "float32" else integer_probe
            for_each_value = max(ms[replace(probe, gate=gate)] - ms[probe], 0) / probe.written
            return float(ms[kernel] + for_each_value * kernel.written)

        on_integers, in_float = {}, {}
        for name, calls in kernels.items():
            gate = gates.get(name, "")
            on_integers[name] = sum(time_of(kernel, gate) for kernel in calls)
            in_float[name] = sum(time_of(_in_float(kernel), gate) for kernel in calls)
        multiplication = max(ms[wanted[-1]] - ms[integer_probe], 0) / _PROBE.written
        return LayerTimes(on_integers, in_float, multiplication)

    def files(self, models: Sequence[nn.Module], batch: Inputs, identity: object) -> list[float]:
        """Return the time of each model's whole file. `identity` tells these models from others."""

        def measure() -> list[float]:
            files = [file_to_time(model, batch, self.runtime) for model in models]
            open_file = ENGINES[self.runtime].open
            return latencies_ms(files, batch, threads=self.threads, seconds=_SECONDS, open_file=open_file)

        return list(Timings(self.runtime, self.threads, self.cache).of(identity, measure))


def _in_float(kernel: Kernel) -> Kernel:
    return replace(kernel, weight_type="float32")
