"""Measuring the time that integers gain or lose in a target's runtime, for single layers and for a whole file.

Every integer layer rescales each value that it writes, and a SiLU or hard-swish takes several passes over those values.
A layer with little arithmetic for each value may lose more time that way than integers save it.

A `Kernel` describes one call of a layer by its shapes and its type. A "gate" is a SiLU or hard-swish after a layer, and
"factors" are numbers, one for each channel, by which a layer's output is multiplied.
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
from paring.records.summaries import Figures
from paring.system.files import PlainData, read_mapping, write_json
from paring.targets.kernels import Kernel

# A 1x1 conv from 16 to 96 channels on a 28x28 image. It does little besides writing its values.
_PROBE = Kernel(16, 96, (1, 28, 28), window=(1, 1), strides=(1, 1), dilations=(1, 1))
_INTEGER_PROBE = replace(_PROBE, weight_type="int8")
_GATES = ("silu", "hardswish")
# Converting a tensor between integers and floats takes three steps: a change of layout, the change of type, and another
# change of layout. Together they take as long as this many multiplications of the tensor.
_MULTIPLICATIONS_PER_CONVERSION = 3
_SECONDS_FOR_FILES = 0.5  # the time to spend on timing a set of whole files


@dataclass
class LayerTimes:
    """Each layer's milliseconds on integers and in float. If a runtime is not timed, `multiplication` stays zero."""

    on_integers: Figures
    in_float: Figures
    multiplication: float = 0.0
    """The time to multiply one value by its channel's factor."""

    @property
    def conversion(self) -> float:
        """The time to pass one value between an integer layer and a float one."""
        return _MULTIPLICATIONS_PER_CONVERSION * self.multiplication


def _digest(*parts: object) -> str:
    """Return a short cache key for these values. One that JSON cannot hold counts by its `repr`."""
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()[:20]


class TimingCache:
    """Caches measured times on disk. Each machine, version of the runtime and number of threads has a file.

    `runtime` is the target's name, and `library` is the Python package that runs its files.
    """

    def __init__(self, runtime: str, library: str, threads: int, folder: Path | None) -> None:
        machine = platform.node(), platform.machine(), torch.backends.cpu.get_cpu_capability(), os.cpu_count()
        folder = folder or Path(os.environ.get("PARING_CACHE") or Path.home() / ".cache" / "paring")
        self.path = folder / f"timings-{_digest(machine, runtime, version(library), threads)}.json"
        self.known = self._stored()

    def _stored(self) -> PlainData:
        try:
            return read_mapping(self.path)
        except ParingError:  # missing or damaged: it is all measured again
            return {}

    def of(self, what: object, measure: Callable[[], Any]) -> Any:
        """Return the stored timing of `what`. If there is none, `measure` it and store the result."""
        key = _digest(what)
        if key not in self.known:
            self.known[key] = measure()
            write_json(self.path, self._stored() | self.known)  # read again, to keep what other processes have added
        return self.known[key]


class Clock(ABC):
    """Times kernels and files in one runtime. The times are cached, so one machine always gives the same answer."""

    timings: TimingCache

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
        """Return the time of each model's whole file. `identity` is the key under which these times are cached."""

        def measure() -> list[float]:
            return self.file_times([self.file_of(model, batch) for model in models], batch, _SECONDS_FOR_FILES)

        return list(self.timings.of(identity, measure))

    def layers(self, kernels: Mapping[str, Sequence[Kernel]], gates: Mapping[str, str]) -> LayerTimes:
        """Return each layer's time on integers and in float.

        `kernels` has an integer kernel for each call of each layer. `gates` names the SiLU or hard-swish that follows a
        layer. What a gate or a factor costs for each value is measured only once, on the small conv `_PROBE`.
        """
        probes = [replace(_INTEGER_PROBE, gate=gate) for gate in ("", *_GATES)]  # "" stands for no gate
        integer_kernels = dict.fromkeys(chain(probes, *kernels.values()))  # each distinct kernel once, in order
        with_factors = replace(_INTEGER_PROBE, factors=True)
        wanted = [*integer_kernels, *map(_in_float, integer_kernels), with_factors]
        times = self.timings.of(wanted, lambda: self.kernel_times(wanted))
        ms = dict(zip(wanted, times, strict=True))

        def time_of(name: str, kernel: Kernel) -> float:
            """Return the time of one call of the layer `name`, with its gate."""
            probe = _PROBE if kernel.weight_type == "float32" else _INTEGER_PROBE
            # The gate costs what it adds to the probe's time. `written` is the number of a kernel's output values.
            gated_probe = replace(probe, gate=gates.get(name, ""))
            gate_ms_per_value = max(ms[gated_probe] - ms[probe], 0) / probe.written  # noise may give a gap below 0
            return float(ms[kernel] + gate_ms_per_value * kernel.written)

        on_integers = {name: sum(time_of(name, kernel) for kernel in calls) for name, calls in kernels.items()}
        in_float = {name: sum(time_of(name, _in_float(kernel)) for kernel in calls) for name, calls in kernels.items()}
        multiplication = max(ms[with_factors] - ms[_INTEGER_PROBE], 0) / _PROBE.written
        return LayerTimes(on_integers, in_float, multiplication)


def _in_float(kernel: Kernel) -> Kernel:
    return replace(kernel, weight_type="float32")
