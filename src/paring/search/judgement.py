"""Correcting a search trial's measured drop in score for luck, before it is compared with the user's tolerance.

A search picks the best of several trials, so the winner's score tends to be too good. In a trial's figures, "drop" is
how much worse it scores than the dense model, and "drop_error" is the standard error of that. "divergence" is how far
its outputs are from the dense model's.
"""

import math
from collections.abc import Sequence

from paring.records.summaries import Figures

# Only this share of the luck is added. The trials are not independent, since they have the same samples and teacher.
_SHARE_OF_LUCK = 0.25


def judged_drop(figures: Figures, earlier: Sequence[Figures]) -> float:
    """Return the drop that is compared with the tolerance: the trial's measured drop, corrected for luck.

    `figures` are this trial's, and `earlier` has those of the trials before it. There are two corrections:

    1. Divergence from the dense model varies far less between samples than the score does. So a line through the origin
       is fitted to all trials' drops against their divergences, and a drop below that line is moved halfway up to it.
    2. A share of the luck of being the best of n trials is added. For independent trials, that luck would be
       sqrt(2 ln n) standard errors.
    """
    trials = [*earlier, figures]
    sum_of_squares = sum(trial["divergence"] ** 2 for trial in trials)
    slope = sum(trial["divergence"] * trial["drop"] for trial in trials) / sum_of_squares if sum_of_squares else 0.0
    steadied = max(figures["drop"], (figures["drop"] + slope * figures["divergence"]) / 2)
    return steadied + _SHARE_OF_LUCK * figures["drop_error"] * math.sqrt(2 * math.log(len(trials)))
