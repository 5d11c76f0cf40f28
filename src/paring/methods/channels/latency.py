"""Cutting channels until the exported file takes a given share of its time.

A layer's time rises with its width in steps, so each layer is timed at every width that it may get. Those times decide
how the cut is divided among the groups. How deep the cut goes is decided by exporting the cut model and timing it
beside the uncut one.

A group is a set of layers that must lose the same channels, and it is named by one of them, its `root`. A cut, or
`Counts`, says how many channels each group loses.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import nn

from paring.errors import ParingError, ParingWarning, warn
from paring.graph.axes import of_size
from paring.graph.calls import copy_of
from paring.graph.channels.edits import is_depthwise, remove_channels
from paring.methods.channels.allocation import Allocation, Counts, allocate
from paring.methods.channels.ranking import LayerSide, RankedGroups
from paring.plugins.registry import TARGETS
from paring.system.progress import counted
from paring.system.seeding import kept_generators
from paring.targets.backend import backend_of
from paring.targets.kernels import Kernel, kernels_of

_MOST_WIDTHS = 16  # the most widths that are timed for one side of a layer, which is its inputs or its outputs
_MOST_EXPORTS = 6  # the most cut models that are exported and timed for one target
_MOST_NUDGES = 8  # the most aims that are tried in looking for a cut that has not been timed yet
_TIMING_SECONDS = 2.0  # how long a cut file is timed beside the uncut one
_CLOSE_ENOUGH = 0.015  # the search ends when the measured share of the time is this close to the target
_TOLERATED_MISS = 0.05  # a larger miss of the target brings a warning or an error
_TimedCall = tuple[float, dict[LayerSide, tuple[list[int], list[float]]]]
"""The time in ms of one call of a layer, and a curve for each of its sides.

A curve has some counts of removed channels, and the share of the call's time that is left at each count.
"""


@dataclass(frozen=True)
class Deployment:
    """Says how the exported file will be made and run, so that it can be timed in the same way."""

    runtime: str = "cpu"
    batch: int = 1
    threads: int = 1
    number_format: Callable[[nn.Module], None] | None = None
    """Quantizes a copy of the model in place, as the final one will be."""
    cache: Path | None = None  # the folder in which timings are kept; by default Paring's own cache


class Stopwatch:
    """Estimates a cut's time from the times of single layers, and measures it on the exported file."""

    def __init__(self, planner: RankedGroups, deployment: Deployment) -> None:
        # The runtime's clock times single kernels and whole files. Only a runtime for CPUs has one.
        clock = backend_of(TARGETS[deployment.runtime]).clock(deployment.threads, deployment.cache)
        if clock is None:
            raise ParingError(
                f"{planner.method}.latency times kernels on a CPU, so it cannot go with target={deployment.runtime}"
            )
        self.planner = planner
        self.number_format = deployment.number_format
        self.clock = clock
        self.example = of_size(planner.model, planner.example, deployment.batch)  # with that many samples
        self.choices = planner.choices(_MOST_WIDTHS)  # for each group, the counts that it may lose, rising from 0
        self.uncut = dict.fromkeys(self.choices, 0)
        # A kernel describes one call of a layer, by its shapes and its number type.
        self.kernels = kernels_of(self._cut_copy(self.uncut), self.example)
        # A layer is timed at the widths that it has as all groups are cut deeper step by step.
        ever_deeper = []  # for each step, how many channels each side of each layer has lost
        for step in range(_MOST_WIDTHS):
            counts = {root: choices[min(step, len(choices) - 1)] for root, choices in self.choices.items()}
            ever_deeper.append(planner.channels_gone(counts))
        self.calls: list[_TimedCall] = []
        for name, kernels in counted(self.kernels.items(), "Timing layers", planner.progress):
            # A depthwise conv's inputs narrow together with its outputs, so it has only one side.
            sides = ("out",) if is_depthwise(planner.model.get_submodule(name)) else ("in", "out")
            counts_by_side = {(name, side): sorted({cut[name, side] for cut in ever_deeper}) for side in sides}
            self.calls += [self._timed(kernel, counts_by_side) for kernel in kernels]
        layers_ms = sum(ms for ms, _ in self.calls)
        layers_macs = sum(planner.macs.values())
        # Operators outside the layers are not timed. Their MACs are taken to cost as much as the layers' do on average.
        self.ms_per_mac = layers_ms / max(layers_macs, 1)
        self.total_ms = layers_ms + self.ms_per_mac * (planner.total_macs - layers_macs)

    def _cut_copy(self, counts: Counts) -> nn.Module:
        """Return a copy of the model with this cut, in the number format that it will be shipped in."""
        model = copy_of(self.planner.model).eval()
        remove_channels(model, self.planner.cuts(counts))
        if self.number_format is not None:
            self.number_format(model)
        return model

    def _timed(self, kernel: Kernel, counts_by_side: Mapping[LayerSide, list[int]]) -> _TimedCall:
        """Return the whole kernel's time in ms, and its curves, by timing it with each count of channels removed.

        The first count of each side is zero, which stands for the whole kernel.
        """
        full = {"in": kernel.inputs, "out": kernel.outputs}
        narrower = [
            kernel.resized(side, full[side] - count)
            for (_, side), counts in counts_by_side.items()
            for count in counts[1:]
        ]
        measure = partial(self.clock.kernel_times, [kernel, *narrower])
        # `timings` is a cache. It calls `measure` only if it has nothing stored under this key.
        whole_ms, *narrower_ms = self.clock.timings.of([kernel, narrower], measure)
        times = iter(narrower_ms)  # in the order of `narrower`, so each side takes the next few
        curves = {}
        for layer_side, counts in counts_by_side.items():
            shares = [next(times) / whole_ms for _ in counts[1:]]
            curves[layer_side] = counts, [1.0, *shares]
        return whole_ms, curves

    def left(self, counts: Counts) -> float:
        """Return the share of the time that the cut leaves, as estimated from the times of single layers.

        If a layer loses both inputs and outputs, the shares that the two sides leave are multiplied.
        """
        gone = self.planner.channels_gone(counts)
        saved = self.ms_per_mac * self.planner.other_macs_gone(counts)
        for ms, curves in self.calls:
            shares = (np.interp(gone[side], *curves[side]) for side in curves if gone[side])
            saved += ms * (1 - math.prod(shares))
        return float(1 - saved / self.total_ms)

    @cached_property
    def uncut_file(self) -> bytes:
        return self.clock.file_of(self._cut_copy(self.uncut), self.example)

    def measured(self, counts: Counts) -> float:
        """Return the time of the cut model's file, as a share of the uncut one's."""

        def measure() -> float:
            cut_file = self.clock.file_of(self._cut_copy(counts), self.example)
            uncut, cut = self.clock.file_times([self.uncut_file, cut_file], self.example, _TIMING_SECONDS)
            return cut / uncut

        # The list is the key under which the timing is cached.
        return float(self.clock.timings.of([repr(self.planner.model), self.kernels, counts], measure))


class TimedCut(NamedTuple):
    """Holds a cut, and the share of the time that it leaves: as measured on its file, and as estimated by layers."""

    measured: float
    estimated: float
    counts: Counts


def _next_aim(tried: Sequence[TimedCut], share: float) -> float:
    """Return the estimated share to plan for next, so that the measured share should come out at `share`.

    It is read off the line through the two tried cuts that lie nearest to `share`, one on each side. If every cut so
    far is too slow, the line goes through the fastest cut and the uncut model, which is the first in `tried`.
    """
    ordered = sorted(tried, key=lambda cut: cut.measured)
    fast_enough = [cut for cut in ordered if cut.measured <= share]
    too_slow = [cut for cut in ordered if cut.measured > share]  # this always has the uncut model
    if fast_enough:
        low, high = fast_enough[-1], too_slow[0]
    else:
        low, high = too_slow[0], tried[0]
    span = high.estimated - low.estimated
    # The lower limits on the divisor keep a nearly flat line from sending the aim far away: the aim moves at most 20
    # times as far as the measured share has to, and nothing is divided by zero.
    return low.estimated + (share - low.measured) * span / max(high.measured - low.measured, 0.05 * span, 1e-9)


def cut_for_latency(
    planner: RankedGroups, share: float, deployment: Deployment, allocation: Allocation | None = None
) -> TimedCut:
    """Return the cut whose file comes nearest to `share` of the uncut file's time.

    The default `allocation` cuts step by step, wherever the channels' importance is least for the time that is saved.
    A slightly narrower layer is often no faster, so one step may jump to any of a group's widths.
    """
    # The warnings are ignored, since cutting and quantizing the real model will give the same ones. `kept_generators`
    # restores the random generators' states afterwards.
    with kept_generators(), warnings.catch_warnings(action="ignore", category=ParingWarning):
        stopwatch = Stopwatch(planner, deployment)
        allocation = allocation or partial(allocate, stopwatch.choices, planner.damage, reach=_MOST_WIDTHS)
        deepest = {root: choices[-1] for root, choices in stopwatch.choices.items()}
        tried = [TimedCut(1.0, 1.0, stopwatch.uncut)]
        aim = share  # the estimated share to plan for, which is corrected until the measured one is near `share`
        for _ in counted(range(_MOST_EXPORTS), "Timing cuts", planner.progress):
            # If the plan for `aim` has been timed already, move the aim towards the target until a new plan results.
            nudge = 0.01 if tried[-1].measured < share else -0.01
            for step in range(_MOST_NUDGES):
                counts = allocation(stopwatch.left, aim + step * nudge) or deepest  # None means that it is out of reach
                if all(counts != cut.counts for cut in tried):
                    break
            else:  # no new plan results, so the search ends
                break
            tried.append(TimedCut(stopwatch.measured(counts), stopwatch.left(counts), counts))
            if abs(tried[-1].measured - share) <= _CLOSE_ENOUGH:
                break
            aim = _next_aim(tried, share)
    # The uncut model is the result only if no cut was timed.
    nearest = min(tried[1:] or tried, key=lambda cut: abs(cut.measured - share))
    measured = nearest.measured
    if measured > share + _TOLERATED_MISS and any(cut.counts == deepest for cut in tried):
        raise ParingError(
            f"{planner.method}.latency={share} is out of reach: safe cuts leave at least {measured:.2f} of the time "
            f"with round_to={planner.round_to} and max_ratio={planner.max_ratio}"
        )
    if abs(measured - share) > _TOLERATED_MISS:
        warn(
            f"the nearest cut takes {measured:.2f} of the time, not {share}: the kernels' times move in steps",
            stacklevel=2,
        )
    return nearest
