"""The next recipe for a model that is compressed in one shot, where a size budget is the one setting to find."""

import math
from operator import itemgetter

from paring.records.searches import Search, measured, passes
from paring.search.recipes import Recipe, Space, recipe_in

_FIRST_SHARE = 0.65  # of the 8-bit file's size, which is about 5 bits for a weight
_STEEPNESS = 8.0  # the divergence grows about as this power of the size falls
_AIM = 0.9  # of the tolerance, so that most trials pass
_CLOSE_ENOUGH = 1.02  # two sizes within this ratio are not worth a trial between them
_LONGEST_STEP = 0.75  # of the smallest size that has passed
_FAST_FORMAT = "iq4_nl"  # a 4-bit type that has fast kernels on every processor


def _next_size(search: Search) -> float | None:
    """Return the size at which the drop should just pass, from the nearest trials on each side of that."""
    tried = [trial["validation"] for trial in measured(search) if not trial["recipe"]["blocks"]]
    passed = [figures for figures in tried if figures["judged_drop"] <= search["max_drop"]]
    if not passed:
        return None
    good = min(passed, key=itemgetter("bytes"))
    smaller = [figures for figures in tried if figures["bytes"] < good["bytes"]]
    bad = max(smaller, key=itemgetter("bytes"), default=None)
    refused = [trial["recipe"]["size"] or 0 for trial in search["trials"] if trial["status"] == "failed"]
    floor = max([*refused, 0 if bad is None else bad["bytes"]])
    if good["bytes"] < _CLOSE_ENOUGH**2 * floor:
        return None
    if len(tried) == 1:
        return max(_FIRST_SHARE * good["bytes"], math.sqrt(floor * good["bytes"]))
    # The divergence is far steadier than the drop, and the two go together.
    worst = max(tried, key=itemgetter("divergence"))
    wanted = _AIM * search["max_drop"] * worst["divergence"] / max(worst["judged_drop"], 1e-9)
    steepness = _STEEPNESS
    if bad is not None and bad["divergence"] > good["divergence"] > 0:
        steepness = math.log(bad["divergence"] / good["divergence"]) / math.log(good["bytes"] / bad["bytes"])
    step = (max(good["divergence"], 1e-9) / max(wanted, 1e-9)) ** (1 / steepness)
    size = good["bytes"] * max(step, _LONGEST_STEP)
    return float(min(max(size, _CLOSE_ENOUGH * floor), good["bytes"] / _CLOSE_ENOUGH))


def next_in_one_shot(search: Search, space: Space, seconds_left: float) -> Recipe | None:
    """For speed, go to a format with fast kernels, and then remove blocks. Otherwise close in on a size.

    Each recipe follows from the last one's result, so there is none while a trial is running.
    """
    last = search["trials"][-1]
    earlier, longest = recipe_in(last), max(trial.get("seconds", 0.0) for trial in search["trials"])
    if last["status"] == "running" or seconds_left < longest:
        return None
    if not space.varies("quant") or "quant.format" in space.fixed:
        return None
    if search["goal"] == "latency" and passes(search, last) and not earlier.size:
        if earlier.format is None:
            return Recipe(format=_FAST_FORMAT)
        return None if "shrink" in space.fixed else Recipe(format=_FAST_FORMAT, blocks=2 * earlier.blocks or 1)
    size = None if earlier.blocks else _next_size(search)
    return None if size is None else Recipe(size=max(int(size), 1000))
