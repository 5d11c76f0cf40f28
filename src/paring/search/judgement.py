"""Whether a trial is within the tolerance, allowing for the luck of the best among several."""

import math
from collections.abc import Sequence

from paring.records.summaries import Figures

_ALLOWANCE = 0.25  # only this share of the luck is added, since the trials share their samples and their teacher


def judged_drop(figures: Figures, earlier: Sequence[Figures]) -> float:
    """Return the drop that is compared with the tolerance: the trial's measured drop, corrected for luck.

    Divergence from the dense model varies far less between samples than the score does. So a line through the origin is
    fitted to the drops of all trials against their divergences, and a drop below that line is moved halfway up to it.
    Then a share of the luck of being the best of n trials is added. For independent trials, that luck would be sqrt(2
    ln n) standard errors.
    """
    trials = [*earlier, figures]
    sum_of_squares = sum(trial["divergence"] ** 2 for trial in trials)
    slope = sum(trial["divergence"] * trial["drop"] for trial in trials) / sum_of_squares if sum_of_squares else 0.0
    steadied = max(figures["drop"], (figures["drop"] + slope * figures["divergence"]) / 2)
    return steadied + _ALLOWANCE * figures["drop_error"] * math.sqrt(2 * math.log(len(trials)))
