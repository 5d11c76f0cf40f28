"""Whether a trial is within the tolerance, allowing for the luck of the best among several."""

import math
from collections.abc import Sequence

from paring.records.summaries import Figures

_ALLOWANCE = 0.25  # trials share their samples and their teacher, so most of their luck is common to all


def judged_drop(figures: Figures, earlier: Sequence[Figures]) -> float:
    """Return the drop that a trial is held to.

    Divergence from the dense model varies far less between samples than the score does. A drop below what the trials
    so far give for that divergence is moved halfway there. Then comes a share of the luck to be expected of the best
    of so many, which is sqrt(2 ln n) standard errors for independent ones.
    """
    every = [*earlier, figures]
    spread = sum(trial["divergence"] ** 2 for trial in every)
    slope = sum(trial["divergence"] * trial["drop"] for trial in every) / spread if spread else 0.0
    steadied = max(figures["drop"], (figures["drop"] + slope * figures["divergence"]) / 2)
    return steadied + _ALLOWANCE * figures["drop_error"] * math.sqrt(2 * math.log(len(every)))
