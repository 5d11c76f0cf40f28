"""How long a trial will take, and how much of the time that is left the next one gets.

A search begins with a "survey", which takes a few quick measurements of the model. Its first trial, the "safe" one,
only quantizes. The later trials, the "cuts", compress further, and most of them then train the model.
"""

import statistics
from collections.abc import Callable

from paring.records.searches import Search, Trial, measured

# The share of the remaining time that the first, second, third and fourth trained trial get. The short trials find out
# how much compression stays within the tolerance. The long ones then push that limit further by training more.
_SHARES = (0.13, 0.18, 0.28, 0.45)
_LAST_SHARE = 0.93  # the last trial gets this share of the remaining time, which leaves a margin if it runs over
_FEWEST_OVERHEADS = 3  # a trial lasts at least so many times its overhead, so that most of it is training
_FEWEST_STEPS = 10  # a trial in which fewer training steps would fit gets none
_STEP_SLOWDOWN = 1.9  # the teacher, the optimizer and the data make a step so many times as slow as the survey's
_OVERRUN = 1.25  # a training is stopped if it would take more than so many times its planned seconds


def _overhead_seconds(trial: Trial) -> float:
    return trial["seconds"] - trial["train_seconds"]


def _step_seconds(trial: Trial) -> float:
    return trial["train_seconds"] / trial["steps"]


class Clock:
    """Plans how long trials train, from the times of the survey and of the trials so far.

    `effort` gives the time of a trial's training step, as a multiple of the dense model's. The attributes are in
    seconds: `dense_step` is the time of the dense model's step, `least_step` the least that any step takes, and
    `overhead` the part of a trial that is not training. `trained` lists the finished trials that have trained.
    """

    def __init__(self, search: Search, effort: Callable[[Trial], float]) -> None:
        survey = search["survey"]
        finished = measured(search)
        cuts = [trial for trial in finished if trial["origin"] != "safe"]
        self.trained = [trial for trial in cuts if trial["steps"]]
        slow = [trial for trial in search["trials"] if trial.get("stopped") == "slow"]
        timed = [trial for trial in search["trials"] if trial in self.trained or trial in slow]
        if timed:  # go by the latest trial whose steps were timed
            self.dense_step = _step_seconds(timed[-1]) / effort(timed[-1])
        else:
            self.dense_step = survey["step_seconds"] * _STEP_SLOWDOWN
        # If a trial was too slow, much of a step does not shrink with the model, as an embedding's update does not. No
        # step is then expected to be faster than the fastest so far.
        self.least_step = min(map(_step_seconds, timed)) if slow else 0.0
        if cuts:
            self.overhead = statistics.median(map(_overhead_seconds, cuts[-3:]))  # of the latest three
        else:
            # No cut has been timed yet. It is guessed to take half of the survey's time on top of a run without a cut,
            # which is the safe trial if that has finished, and else the dense model's run.
            without_cut = _overhead_seconds(finished[0]) if finished else search["dense"]["seconds"]
            self.overhead = without_cut + survey["seconds"] / 2

    def trial_seconds(self, left: float) -> float:
        """Return how many of the seconds `left` the next trial gets. If no other would fit after it, it gets most."""
        shortest = _FEWEST_OVERHEADS * self.overhead
        fraction = _SHARES[len(self.trained)] if len(self.trained) < len(_SHARES) else 1
        wanted = max(left * fraction, shortest)
        return wanted if left - wanted > shortest else _LAST_SHARE * left

    def allowed(self, left: float) -> float:
        """Return the most seconds that the next trial may train. A slower one is stopped, and planned again."""
        return _OVERRUN * self.trial_seconds(left)

    def steps(self, seconds: float, effort: float, most: int) -> int:
        """Return how many training steps, up to `most`, fit into a trial of so many `seconds`, or 0 if too few do.

        `effort` is the time of its step, as a multiple of the dense model's.
        """
        steps = min(int((seconds - self.overhead) / max(self.dense_step * effort, self.least_step)), most)
        return steps if steps >= min(_FEWEST_STEPS, most) else 0
