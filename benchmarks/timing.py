"""Timing contestants in turns, so that a busy moment costs them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

from torch.profiler import ProfilerActivity, profile


def interleaved(work: Mapping[str, Callable[[], object]], rounds: int, warmup: int = 2) -> dict[str, list[float]]:
    """The seconds that each contestant took in each round. The order rotates."""
    names, times = list(work), {name: [] for name in work}
    for index in range(warmup + rounds):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            began = time.perf_counter()
            work[name]()
            times[name].append(time.perf_counter() - began)
    return {name: taken[warmup:] for name, taken in times.items()}


def ratio(slower: list[float], faster: list[float]) -> float:
    """The median of the rounds' ratios."""
    return statistics.median(a / b for a, b in zip(slower, faster, strict=True))


def verdict(times_faster: float) -> str:
    return f"{times_faster:.2f} times faster" if times_faster >= 1 else f"{1 / times_faster:.2f} times slower"


def milliseconds(times: list[float]) -> str:
    return f"{1000 * statistics.median(times):,.1f} ms"


def peak_megabytes(work: Callable[[], object]) -> float:
    """The most tensor memory that `work` holds at once, beyond what was there before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak / 2**20
