"""What a deployment target is: what it supports, and how its file is written, opened and timed."""

import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from paring.graph.axes import DynamicAxes
from paring.graph.inputs import Inputs
from paring.graph.trees import tensors_in
from paring.plugins.runtimes import RUNTIMES, Runtime
from paring.records.summaries import Figures, KernelRow
from paring.system.progress import OccasionalLines, Progress

_FEWEST_ROUNDS, _CALLS = 4, 3


class Runner(ABC):
    """An exported file, open in some runtime."""

    names: list[str]
    output_names: list[str]
    one_at_a_time: bool
    keeps_samples_apart = False
    """The first axis of every input and output is the batch, which may have any size."""

    @abstractmethod
    def run(self, feed: dict[str, Any]) -> list[Any]: ...

    @abstractmethod
    def count_layers(self) -> dict[str, int]:
        """The `integer_layers` and `float_layers` that run."""

    def feed(self, *inputs: Tensor) -> dict[str, Any]:
        return {name: x.detach().cpu().contiguous().numpy() for name, x in zip(self.names, inputs, strict=True)}

    def outputs(self, *inputs: Tensor) -> list[Tensor]:
        return [torch.as_tensor(array) for array in self.run(self.feed(*inputs))]

    def predict(self, inputs: Any) -> dict[str, Tensor]:
        """Every output by its name, for inputs as the model takes them."""
        if isinstance(inputs, Tensor) and self.one_at_a_time:
            parts = zip(*map(self.outputs, inputs.split(1)), strict=True)
            return dict(zip(self.output_names, map(torch.cat, parts), strict=True))
        return dict(zip(self.output_names, self.outputs(*tensors_in(inputs).values()), strict=True))

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.outputs(*inputs)[0]


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    metadata: Mapping[str, Any] = field(default_factory=dict)
    dynamic_axes: DynamicAxes | None = None
    """An input goes by its name, or by its position as text."""
    input_names: Sequence[str] | None = None
    largest: Mapping[str, int] = field(default_factory=dict)
    """The largest size that the file must take along each named axis, where that is known."""
    samples: Sequence[Inputs] = ()
    """Real batches on which the file must agree with the model."""
    suppression: Mapping[str, Any] | None = None
    """For a detector, the NMS that its file ends in."""
    weight_storage: str = "portable"
    batch_size: int = 1
    usual: Mapping[str, int] = field(default_factory=dict)
    """With `batch_size`, the sizes of the named axes at which a target that chooses among kernels times them."""
    progress: Progress = field(default_factory=OccasionalLines)


@dataclass
class Written:
    """What writing a file has shown of it."""

    figures: Figures
    kernels: list[KernelRow] = field(default_factory=list)
    graph_shapes: list[list[int]] | None = None
    """For a file that is replayed from a CUDA graph, the shape of each input in that graph."""


@dataclass
class Timing:
    rounds: list[float]
    """The milliseconds of one call, in each round."""
    peak_bytes: int | None = None

    @property
    def ms(self) -> float:
        return statistics.median(self.rounds)

    def speedup_range(self, baseline: "Timing") -> tuple[float, float]:
        """The quartiles of the rounds' speed-ups over `baseline`. Their distance is the timing's noise."""
        low, _, high = statistics.quantiles([a / b for a, b in zip(baseline.rounds, self.rounds, strict=True)])
        return low, high


def wall_ms(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - began)


def in_turns(
    calls: Sequence[Callable[[], object]], seconds: float, clock: Callable[[Callable[[], object]], float] = wall_ms
) -> list[Timing]:
    """Time the calls in rounds, so that a busy moment costs them all alike. Each turn starts with an untimed call."""
    timings, deadline = [Timing([]) for _ in calls], time.perf_counter() + seconds
    while len(timings[0].rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for call, timing in zip(calls, timings, strict=True):
            call()
            timing.rounds.append(statistics.median(clock(call) for _ in range(_CALLS)))
    return timings


class Target(ABC):
    name: str

    @property
    def supports(self) -> Runtime:
        return RUNTIMES[self.name]

    @property
    @abstractmethod
    def runs_in(self) -> str:
        """What runs the file on this machine: the target's own runtime, or one that stands in for it."""

    @property
    def is_run(self) -> bool:
        return self.runs_in == self.supports.title

    def for_format(self, format: str) -> Self:
        """The target as it is for files in this number format, which this machine may be unable to run."""
        return self

    def shortfall(self) -> str | None:
        """What this machine cannot measure of the file, to be said before any work."""
        return None

    def machine(self) -> str | None:
        """The hardware that a file written here is made for, if it depends on any."""
        return None

    @abstractmethod
    def write(self, model: nn.Module, example: Inputs, path: Path, options: ExportOptions) -> Written:
        """Write the file if it agrees with the model and holds its pruning pattern. Otherwise raise."""

    def write_packed(self, path: Path, example: Inputs, least_saving: float) -> Path | None:
        """Write a smaller twin of the file that gives the same outputs, if the target has such a form."""
        return None

    @abstractmethod
    def metadata(self, path: Path) -> dict[str, Any]: ...

    @abstractmethod
    def open(self, path: Path, *, threads: int | None = None) -> Runner: ...

    @abstractmethod
    def time(
        self, paths: Sequence[Path], batch: Inputs, *, threads: int, seconds: float, progress: Progress | None = None
    ) -> list[Timing] | None:
        """One timing for each file, or None if this machine cannot take any."""

    def load_cost(self, path: Path) -> Figures:
        """The `load_bytes` and `load_ms` that opening the file takes in a fresh process, where they can be told."""
        return {}
