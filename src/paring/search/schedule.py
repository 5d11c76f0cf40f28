"""How long a trial will take, and how much of the time that is left the next one gets."""

import statistics
from collections.abc import Callable

from paring.search_files import Search, Trial, measured

_SHARES = (0.13, 0.18, 0.28, 0.45)  # short trials find the edge, and long ones push it
_FEWEST_STEPS = 10


class Clock:
    """`macs` gives a trial's share of the dense model's MACs."""

    def __init__(self, search: Search, macs: Callable[[Trial], float]) -> None:
        facts, done = search["survey"], measured(search)
        self.trained = [trial for trial in done if trial["steps"] and trial["origin"] != "safe"]
        self.last = (self.trained[-1]["train_seconds"] / self.trained[-1]["steps"]) if self.trained else None
        self.last_macs = macs(self.trained[-1]) if self.trained else 1.0
        self.forward: float = facts["forward_seconds"]
        others = [trial["seconds"] - trial["train_seconds"] for trial in done if trial["origin"] != "safe"]
        first = done[0]["seconds"] - done[0]["train_seconds"] if done else search["dense"]["seconds"]
        self.overhead: float = statistics.median(others[-3:]) if others else first + 1.5 * facts["seconds"]

    def step(self, macs: float) -> float:
        """A narrow model makes worse use of the processor, and its teacher does not shrink."""
        if self.last is None:
            return float(self.forward * (0.5 + 3.5 * macs**0.7))
        return float(self.last * (macs / self.last_macs) ** 0.45)

    def share(self, left: float) -> float:
        """The seconds for the next trial."""
        wanted = max(
            left * (_SHARES[len(self.trained)] if len(self.trained) < len(_SHARES) else 1), 1.8 * self.overhead
        )
        return wanted if left - wanted > 2.2 * self.overhead else 0.9 * left

    def steps(self, seconds: float, macs: float, most: int) -> int:
        """0 where too few fit to be worth it."""
        steps = min(int((seconds - self.overhead) / self.step(macs)), most)
        return steps if steps >= min(_FEWEST_STEPS, most) else 0
