"""The next recipe for a language model that is compressed in one shot, mostly by choosing its size budget.

A size budget is the most bytes that the file may have. Each trial of a search tries one recipe, and measures:

    divergence    how far the file's outputs are from the dense model's
    judged_drop   how much score the file loses, corrected for luck

A trial passes if its judged drop is at most the tolerance, `max_drop`. A trial that has "failed" left no file to judge.
"""

import math
from operator import itemgetter

from paring.records.searches import Search, measured, passes
from paring.search.recipes import Recipe, Space, recipe_in

_FIRST_SHARE = 0.65  # the first budget is this share of the 8-bit file's size, or about 5 bits for each weight
_STEEPNESS = 8.0  # the divergence is about proportional to size ** -_STEEPNESS, until trials show otherwise
_AIM = 0.9  # a trial aims at this share of the tolerance, so that most trials pass
_CLOSE_ENOUGH = 1.02  # two sizes within this ratio are not worth a trial between them
_LEAST_SIZE_RATIO = 0.75  # a predicted size is at least this share of the smallest size that has passed
_LEAST_BUDGET = 1000  # bytes
_FAST_FORMAT = "iq4_nl"  # a 4-bit type that has fast kernels on every processor


def _next_size(search: Search) -> float | None:
    """Return the size in bytes at which a file should only just stay within the tolerance.

    The estimate starts from the smallest file that passed (`good`) and the largest smaller one, which missed (`bad`).
    It assumes that the divergence is proportional to size ** -steepness, and fits the steepness to those two.
    Return None if no file has passed, or if no size is left that is worth a trial.
    """
    # Recipes that remove blocks from the model are left out.
    tried = [trial["validation"] for trial in measured(search) if not trial["recipe"]["blocks"]]
    passed = [figures for figures in tried if figures["judged_drop"] <= search["max_drop"]]
    if not passed:
        return None
    good = min(passed, key=itemgetter("bytes"))
    smaller = [figures for figures in tried if figures["bytes"] < good["bytes"]]
    bad = max(smaller, key=itemgetter("bytes"), default=None)
    # A recipe without a budget has the size None.
    failed_budgets = [trial["recipe"]["size"] or 0 for trial in search["trials"] if trial["status"] == "failed"]
    # This is the largest size that is known not to work. It is 0 if there is none.
    too_small = max([*failed_budgets, 0 if bad is None else bad["bytes"]])
    if good["bytes"] < _CLOSE_ENOUGH**2 * too_small:  # every size in between would be too close to one of the two
        return None
    if len(tried) == 1:  # only the first trial's 8-bit file has been measured
        # Go no lower than the geometric mean of that file's size and the size that is too small.
        return max(_FIRST_SHARE * good["bytes"], math.sqrt(too_small * good["bytes"]))
    # The divergence is far steadier than the drop and roughly proportional to it, so aim at a divergence instead.
    # The ratio of the two is read from the trial that diverges most. Each 1e-9 below keeps its value above zero.
    worst = max(tried, key=itemgetter("divergence"))
    wanted_divergence = _AIM * search["max_drop"] * worst["divergence"] / max(worst["judged_drop"], 1e-9)
    steepness = _STEEPNESS
    if bad is not None and bad["divergence"] > good["divergence"] > 0:
        steepness = math.log(bad["divergence"] / good["divergence"]) / math.log(good["bytes"] / bad["bytes"])
    size_ratio = (max(good["divergence"], 1e-9) / max(wanted_divergence, 1e-9)) ** (1 / steepness)
    size = good["bytes"] * max(size_ratio, _LEAST_SIZE_RATIO)
    # Keep the size far enough from both known sizes to be worth a trial.
    return float(min(max(size, _CLOSE_ENOUGH * too_small), good["bytes"] / _CLOSE_ENOUGH))


def next_in_one_shot(search: Search, space: Space, seconds_left: float) -> Recipe | None:
    """Return the next recipe for a language model, or None if there is none to try now.

    If the goal is latency, try a format with fast kernels, and then remove ever more blocks while the trials pass.
    Otherwise, close in on the smallest size budget that passes. Each recipe follows from the last trial's result, so
    there is none while a trial is running. `space.fixed` holds the settings that the search may not change.
    """
    last = search["trials"][-1]
    last_recipe = recipe_in(last)
    longest_seconds = max(trial.get("seconds", 0.0) for trial in search["trials"])
    if last["status"] == "running" or seconds_left < longest_seconds:
        return None
    if not space.varies("quant") or "quant.format" in space.fixed:
        return None
    if search["goal"] == "latency" and passes(search, last) and not last_recipe.size:
        if last_recipe.format is None:
            return Recipe(format=_FAST_FORMAT)
        if "shrink" in space.fixed:  # that is the config's section for removing blocks
            return None
        return Recipe(format=_FAST_FORMAT, blocks=max(2 * last_recipe.blocks, 1))  # 1, 2, 4 and so on
    if last_recipe.blocks:  # removing that many blocks has not passed, which ends the search
        return None
    size = _next_size(search)
    return None if size is None else Recipe(size=max(int(size), _LEAST_BUDGET))
