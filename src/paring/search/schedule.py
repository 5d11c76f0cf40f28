"""How long a trial will take, and how much of the time that is left the next one gets."""

import statistics
from collections.abc import Callable

from paring.records.searches import Search, Trial, measured

_SHARES = (0.13, 0.18, 0.28, 0.45)  # of the time that is left; short trials find the edge, and long ones push it
_LAST_SHARE = 0.93  # which leaves a margin for a trial that runs over
_FEWEST_OVERHEADS = 3  # in a trial's time, so that most of it is training
_FEWEST_STEPS = 10
_STEP_OVERHEAD = 1.9  # a step with its teacher, its optimizer and its data, against the survey's bare one
_OVERRUN = 1.25  # times its planned seconds, beyond which a training is stopped


def _untrained_seconds(trial: Trial) -> float:
    return trial["seconds"] - trial["train_seconds"]


def _step_seconds(trial: Trial) -> float:
    return trial["train_seconds"] / trial["steps"]


class Clock:
    """Plans the trials' lengths. `effort` gives the time of a trial's step, against that of the dense model."""

    def __init__(self, search: Search, effort: Callable[[Trial], float]) -> None:
        facts, done = search["survey"], measured(search)
        cuts = [trial for trial in done if trial["origin"] != "safe"]
        self.trained = [trial for trial in cuts if trial["steps"]]
        slow = [trial for trial in search["trials"] if trial.get("stopped") == "slow"]
        timed = [trial for trial in search["trials"] if trial in self.trained or trial in slow]
        self.dense_step = (
            _step_seconds(timed[-1]) / effort(timed[-1]) if timed else facts["step_seconds"] * _STEP_OVERHEAD
        )
        # A trial that was too slow shows that much of a step, such as an embedding's update, does not shrink.
        self.least_step = min(map(_step_seconds, timed)) if slow else 0.0
        if cuts:
            self.overhead = statistics.median(map(_untrained_seconds, cuts[-3:]))
        else:
            first = _untrained_seconds(done[0]) if done else search["dense"]["seconds"]
            self.overhead = first + facts["seconds"] / 2

    def share(self, left: float) -> float:
        """Return the seconds for the next trial, which are all that are left if no other trial would fit."""
        shortest = _FEWEST_OVERHEADS * self.overhead
        share = _SHARES[len(self.trained)] if len(self.trained) < len(_SHARES) else 1
        wanted = max(left * share, shortest)
        return wanted if left - wanted > shortest else _LAST_SHARE * left

    def allowed(self, left: float) -> float:
        """Return the seconds beyond which its training is stopped, to start again with fewer steps."""
        return _OVERRUN * self.share(left)

    def steps(self, seconds: float, effort: float, most: int) -> int:
        """Return how many steps fit, or 0 if too few do to be worth it."""
        steps = min(int((seconds - self.overhead) / max(self.dense_step * effort, self.least_step)), most)
        return steps if steps >= min(_FEWEST_STEPS, most) else 0
