"""How long a trial will take, and how much of the time that is left the next one gets."""

import statistics
from collections.abc import Callable

from paring.records.searches import Search, Trial, measured

_SHARES = (0.13, 0.18, 0.28, 0.45)  # short trials find the edge, and long ones push it
_OVERHEADS = 3  # in the shortest trial
_FEWEST_STEPS = 10
_OVERRUN = 1.25


class Clock:
    """`effort` gives a trial's `Candidate.effort`."""

    def __init__(self, search: Search, effort: Callable[[Trial], float]) -> None:
        facts, done = search["survey"], measured(search)
        self.trained = [trial for trial in done if trial["steps"] and trial["origin"] != "safe"]
        self.dense_step: float = facts["step_seconds"] * 1.9  # with its teacher, its optimizer and its data
        slow = [trial for trial in search["trials"] if trial.get("stopped") == "slow"]
        if timed := [trial for trial in search["trials"] if trial in self.trained or trial in slow]:
            self.dense_step = timed[-1]["train_seconds"] / timed[-1]["steps"] / effort(timed[-1])
        # A trial that was too slow shows that much of a step, such as an embedding's update, does not shrink.
        self.least_step = min(t["train_seconds"] / t["steps"] for t in timed) if slow else 0.0
        others = [trial["seconds"] - trial["train_seconds"] for trial in done if trial["origin"] != "safe"]
        first = done[0]["seconds"] - done[0]["train_seconds"] if done else search["dense"]["seconds"]
        self.overhead: float = statistics.median(others[-3:]) if others else first + facts["seconds"] / 2

    def share(self, left: float) -> float:
        """The seconds for the next trial."""
        wanted = max(
            left * (_SHARES[len(self.trained)] if len(self.trained) < len(_SHARES) else 1), _OVERHEADS * self.overhead
        )
        return wanted if left - wanted > _OVERHEADS * self.overhead else 0.93 * left

    def allowed(self, left: float) -> float:
        """The seconds beyond which its training is stopped, to start again with fewer steps."""
        return _OVERRUN * self.share(left)

    def steps(self, seconds: float, effort: float, most: int) -> int:
        """0 where too few fit to be worth it."""
        steps = min(int((seconds - self.overhead) / max(self.dense_step * effort, self.least_step)), most)
        return steps if steps >= min(_FEWEST_STEPS, most) else 0
