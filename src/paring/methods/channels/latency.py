"""Cutting to a share of the time that the exported file takes.

Time is a staircase in a layer's width, so each layer is timed at every width that it may get. Those times share the
cut between the groups. How deep it goes is settled by exporting the cut model and timing it beside the uncut one.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from paring.errors import ParingError, ParingWarning
from paring.graph.axes import of_size
from paring.graph.calls import copy_of
from paring.graph.channels.edits import is_depthwise, remove_channels
from paring.methods.channels.allocation import Counts, Left
from paring.methods.channels.ranking import RankedGroups
from paring.plugins.registry import TARGETS
from paring.system.progress import counted
from paring.system.seeding import kept_generators
from paring.targets.backend import backend_of
from paring.targets.kernels import Kernel, kernels_of

WIDTHS = 16  # the most that are timed for one side of a layer
_EXPORTS, _CLOSE, _SECONDS = 6, 0.015, 2.0


@dataclass(frozen=True)
class Deployment:
    """How the file will be made and run."""

    runtime: str = "cpu"
    batch: int = 1
    threads: int = 1
    number_format: Callable[[nn.Module], None] | None = None
    """Quantizes a copy of the model in place, as the final one will be."""
    cache: Path | None = None


class Stopwatch:
    def __init__(self, planner: RankedGroups, deployment: Deployment) -> None:
        clock = backend_of(TARGETS[deployment.runtime]).clock(deployment.threads, deployment.cache)
        if clock is None:
            raise ParingError(
                f"{planner.method}.latency times kernels on a CPU, so it cannot go with target={deployment.runtime}"
            )
        self.planner, self.deployment = planner, deployment
        self.clock, self.timings = clock, clock.timings
        self.example = of_size(planner.model, planner.example, deployment.batch)
        self.kernels = kernels_of(self._formatted({}), self.example)
        self.options = {group.root: planner.counts(group, WIDTHS) for group in planner.groups}
        reached: dict[tuple[str, str], set[int]] = defaultdict(set)
        for step in range(max(map(len, self.options.values()))):
            counts = {root: options[min(step, len(options) - 1)] for root, options in self.options.items()}
            for side, gone in planner.channels_gone(counts).items():
                reached[side].add(gone)
        self.curves: dict[str, list[tuple[float, dict[str, Any]]]] = defaultdict(list)
        """For each call of each layer: its time, and for each side the share of that left by so many channels gone."""
        for name, kernels in counted(self.kernels.items(), "Timing layers", planner.progress):
            sides = ("out",) if is_depthwise(planner.model.get_submodule(name)) else ("in", "out")
            for kernel in kernels:
                self.curves[name].append(self._timed(kernel, {s: sorted(reached[name, s] | {0}) for s in sides}))
        self.total = sum(ms for curves in self.curves.values() for ms, _ in curves)
        self.ms_for_a_mac = self.total / max(sum(planner.macs.values()), 1)
        self.total += self.ms_for_a_mac * (planner.total_macs - sum(planner.macs.values()))

    def _formatted(self, counts: Counts) -> nn.Module:
        model = copy_of(self.planner.model).eval()
        remove_channels(model, self.planner.cuts(counts) if counts else {})
        if self.deployment.number_format is not None:
            self.deployment.number_format(model)
        return model

    def _timed(self, kernel: Kernel, gone: Mapping[str, list[int]]) -> tuple[float, dict[str, Any]]:
        full = {"in": kernel.inputs, "out": kernel.outputs}
        narrower = [kernel.resized(side, full[side] - count) for side, counts in gone.items() for count in counts[1:]]
        measure = partial(self.clock.kernel_times, [kernel, *narrower])
        whole, *rest = self.timings.of([kernel, narrower], measure)
        times = iter(rest)
        return whole, {
            side: (counts, [1.0, *(next(times) / whole for _ in counts[1:])]) for side, counts in gone.items()
        }

    def left(self, counts: Counts) -> float:
        """The share of the time that remains, as far as single layers tell. A layer's two sides multiply."""
        gone, saved = self.planner.channels_gone(counts), self.ms_for_a_mac * self.planner.other_macs_gone(counts)
        for name, curves in self.curves.items():
            for ms, sides in curves:
                shares = (np.interp(count, *curve) for s, curve in sides.items() if (count := gone.get((name, s))))
                saved += ms * (1 - math.prod(shares))
        return float(1 - saved / self.total)

    @cached_property
    def uncut_file(self) -> bytes:
        return self.clock.file_of(self._formatted({}), self.example)

    def measured(self, counts: Counts) -> float:
        """Return the time of the cut model's file, as a share of the uncut one's."""

        def measure() -> float:
            cut_file = self.clock.file_of(self._formatted(counts), self.example)
            uncut, cut = self.clock.file_times([self.uncut_file, cut_file], self.example, _SECONDS)
            return cut / uncut

        return float(self.timings.of([repr(self.planner.model), self.kernels, counts], measure))


def counts_for_latency(
    planner: RankedGroups, share: float, deployment: Deployment, plan: Callable[[Left, float], Counts | None]
) -> tuple[Counts, float]:
    """The cut whose file comes nearest to `share` of the uncut file's time, and the share that it was timed at.

    `plan` gives a cut that leaves at most so much of a cost, or None.
    """
    with kept_generators(), warnings.catch_warnings():
        warnings.simplefilter("ignore", ParingWarning)  # the real steps give them
        watch = Stopwatch(planner, deployment)
        deepest = {root: options[-1] for root, options in watch.options.items()}
        tried: list[tuple[float, float, Counts]] = [(1.0, 1.0, dict.fromkeys(deepest, 0))]
        aim = share
        for _ in counted(range(_EXPORTS), "Timing cuts", planner.progress):
            nudge = 0.01 if tried[-1][0] < share else -0.01  # past the cuts that have been timed
            plans = (plan(watch.left, aim + step * nudge) or deepest for step in range(8))
            if (counts := next((c for c in plans if c not in [earlier for *_, earlier in tried]), None)) is None:
                break
            tried.append((measured := watch.measured(counts), watch.left(counts), counts))
            if abs(measured - share) <= _CLOSE:
                break
            ordered = sorted(tried, key=lambda entry: entry[0])
            over = [entry for entry in ordered if entry[0] > share]
            under = [entry for entry in ordered if entry[0] <= share]
            (a, x, _), (b, y, _) = (under[-1], over[0]) if under else (over[0], tried[0])
            aim = x + (share - a) * (y - x) / max(b - a, 0.05 * (y - x), 1e-9)
    measured, _, counts = min(tried[1:] or tried, key=lambda entry: abs(entry[0] - share))
    if measured > share + 0.05 and deepest in [counts for *_, counts in tried]:
        raise ParingError(
            f"{planner.method}.latency={share} is out of reach: safe cuts leave at least {measured:.2f} of the time "
            f"with round_to={planner.round_to} and max_ratio={planner.max_ratio}"
        )
    if abs(measured - share) > 0.05:
        message = f"the nearest cut takes {measured:.2f} of the time, not {share}: the kernels' times move in steps"
        warnings.warn(message, ParingWarning, stacklevel=3)
    return counts, measured
