"""Timing several files side by side."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from paring.records.summaries import Figures

Timed = Callable[[], object]
"""A call that is made for its time, and whose result is of no interest."""
_FEWEST_ROUNDS = 4  # even if the time is up
_CALLS_PER_ROUND = 3  # a round's time is the median of these calls


@dataclass
class Timing:
    """How fast one file has run."""

    rounds: list[float]
    """The milliseconds of one call, in each round."""
    peak_bytes: int | None = None  # the most memory that a call holds, if the target measures it
    figures: Figures = field(default_factory=dict)
    """What else the target reports of its speed."""

    @property
    def ms(self) -> float:
        return statistics.median(self.rounds)

    def speedup_range(self, baseline: "Timing") -> tuple[float, float]:
        """Return the lower and upper quartile of the rounds' speed-ups over `baseline`. Their gap shows the noise."""
        speedups = [baseline_ms / own_ms for baseline_ms, own_ms in zip(baseline.rounds, self.rounds, strict=True)]
        low, _, high = statistics.quantiles(speedups)
        return low, high


def wall_ms(call: Timed) -> float:
    """Return the milliseconds that one call takes by the wall clock."""
    began = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - began)


def in_turns(calls: Sequence[Timed], seconds: float, clock: Callable[[Timed], float] = wall_ms) -> list[Timing]:
    """Time the calls for about `seconds`, and return a timing for each.

    In each round, every call has one turn. So a moment in which the machine is busy slows them all alike. `clock` makes
    one call, and returns its milliseconds.
    """
    timings = [Timing([]) for _ in calls]
    deadline = time.perf_counter() + seconds
    while len(timings[0].rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for call, timing in zip(calls, timings, strict=True):
            call()  # each turn starts with an untimed call, to warm up
            timing.rounds.append(statistics.median(clock(call) for _ in range(_CALLS_PER_ROUND)))
    return timings
