"""What integers gain or lose in a target's runtime: layer by layer from single kernels, and for a whole file.

Every integer layer rescales each value that it writes, and a SiLU or hard-swish takes several passes over them. A layer
with little arithmetic for each value may lose more by that than it gains.
"""

import hashlib
import json
import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paring.errors import ParingError
from paring.graph.inputs import Inputs
from paring.system.files import PlainData, read_mapping, write_json
from paring.targets.kernels import Kernel

_PROBE = Kernel(16, 96, (1, 28, 28), (1, 1), (1, 1), (1, 1))  # a conv that does little beside writing its values
_INTEGER_PROBE = replace(_PROBE, weight_type="int8")
_GATES = ("silu", "hardswish")
_MULTIPLICATIONS_PER_CONVERSION = 3  # they take as long as a change of type, and of layout on both sides of it
_SECONDS_FOR_FILES = 0.5


@dataclass
class LayerTimes:
    """Each layer's milliseconds. The defaults are for a runtime that is not timed, in which factors cost nothing."""

    on_integers: dict[str, float]
    in_float: dict[str, float]
    multiplication: float = 0.0
    """The time to multiply one value by its channel's factor."""

    @property
    def conversion(self) -> float:
        """The time to pass one value between an integer layer and a float one."""
        return _MULTIPLICATIONS_PER_CONVERSION * self.multiplication


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()[:20]


class Timings:
    """What has been timed on this kind of processor, in this version of the runtime and with so many threads."""

    def __init__(self, runtime: str, library: str, threads: int, folder: Path | None) -> None:
        machine = platform.node(), platform.machine(), torch.backends.cpu.get_cpu_capability(), os.cpu_count()
        folder = folder or Path(os.environ.get("PARING_CACHE") or Path.home() / ".cache" / "paring")
        self.path = folder / f"timings-{_digest(machine, runtime, version(library), threads)}.json"
        self.known = self._stored()

    def _stored(self) -> PlainData:
        try:
            return dict(read_mapping(self.path))
        except ParingError:  # missing or damaged: it is all measured again
            return {}

    def of(self, what: object, measure: Callable[[], Any]) -> Any:
        """Return the stored timing of `what`. If there is none, `measure` it and store the result."""
        key = _digest(what)
        if key not in self.known:
            self.known[key] = measure()
            write_json(self.path, self._stored() | self.known)
        return self.known[key]


class Clock(ABC):
    """Times kernels and files in one runtime. The times are kept, so that one machine always gives one answer."""

    timings: Timings

    @abstractmethod
    def kernel_times(self, kernels: Sequence[Kernel]) -> list[float]:
        """Return the milliseconds of each kernel."""

    @abstractmethod
    def file_of(self, model: nn.Module, batch: Inputs) -> bytes:
        """Return the model's file, unchecked, since it is only to be timed."""

    @abstractmethod
    def file_times(self, files: Sequence[bytes], batch: Inputs, seconds: float) -> list[float]:
        """Return the milliseconds of one call of each file."""

    def files(self, models: Sequence[nn.Module], batch: Inputs, identity: object) -> list[float]:
        """Return the time of each model's whole file. `identity` tells these models from others."""

        def measure() -> list[float]:
            return self.file_times([self.file_of(model, batch) for model in models], batch, _SECONDS_FOR_FILES)

        return list(self.timings.of(identity, measure))

    def layers(self, kernels: Mapping[str, Sequence[Kernel]], gates: Mapping[str, str]) -> LayerTimes:
        """Return each layer's time on integers and in float.

        `kernels` has each layer's calls, on integers. `gates` names the SiLU or hard-swish that follows a layer. What
        a gate or a factor costs for each value is measured once, on a probe.
        """
        probes = [replace(_INTEGER_PROBE, gate=gate) for gate in ("", *_GATES)]
        integer_kernels = dict.fromkeys(chain(probes, *kernels.values()))
        with_factors = replace(_INTEGER_PROBE, factors=True)
        wanted = [*integer_kernels, *map(_in_float, integer_kernels), with_factors]
        times = self.timings.of(wanted, lambda: self.kernel_times(wanted))
        ms = dict(zip(wanted, times, strict=True))

        def time_of(kernel: Kernel, gate: str) -> float:
            probe = _PROBE if kernel.weight_type == "float32" else _INTEGER_PROBE
            for_each_value = max(ms[replace(probe, gate=gate)] - ms[probe], 0) / probe.written
            return float(ms[kernel] + for_each_value * kernel.written)

        on_integers = {}
        in_float = {}
        for name, calls in kernels.items():
            gate = gates.get(name, "")
            on_integers[name] = sum(time_of(kernel, gate) for kernel in calls)
            in_float[name] = sum(time_of(_in_float(kernel), gate) for kernel in calls)
        multiplication = max(ms[with_factors] - ms[_INTEGER_PROBE], 0) / _PROBE.written
        return LayerTimes(on_integers, in_float, multiplication)


def _in_float(kernel: Kernel) -> Kernel:
    return replace(kernel, weight_type="float32")
