"""Every combination of the settings that the survey has tried, with its cost and damage estimated without training.

The survey is the step of a search that tries each kind of change by itself. The kinds are smaller images (`scale`),
fewer channels, fewer blocks, more zeros and fewer bits. A change's damage is the relative squared error of the output.
"""

from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

from paring.search.recipes import Recipe
from paring.system.files import PlainData

_LASTING_SHARE = {"scale": 1.0, "channels": 1.0, "blocks": 0.5, "sparsity": 0.6, "bits": 0.6}
"""For each kind of change, the share of its surveyed damage that is expected to remain after fine-tuning.

The shares are relative to a cut of channels, whose damage was measured after the layers had been refitted.
"""
_SAFE_BITS = 7  # the bits of a weight in the first, "safe" trial, which only quantizes


class Candidate(NamedTuple):
    """Holds a recipe, which is one combination of settings, with the estimates for it."""

    recipe: Recipe
    cost: float
    """The latency or the size, as a share of that of the first, "safe" trial."""
    damage: float
    effort: float
    """The time of a training step, as a multiple of the dense model's."""


def candidates(facts: PlainData, goal: str, bits: int | None) -> list[Candidate]:
    """Return every combination of one point from each curve in the survey's `facts`, from the cheapest up.

    A curve lists the settings that were tried for one kind of change. `goal` is "latency" or "size".
    `bits` is the number of bits for each weight in the recipes that do not lower it, or None for float weights. A point
    of a curve is [setting, share of the cost, damage]. A point of the channels' curve has a fourth value, the share of
    the MACs that is left.
    """
    # The first point of each curve, at which that kind of change is not made.
    untouched: dict[str, list[Any]] = {
        "scale": [1.0, 1.0, 0.0],
        "channels": [1.0, 1.0, 0.0, 1.0],
        "blocks": [0, 1.0, 0.0],
        "sparsity": [0.0, 1.0, 0.0],
        "bits": [bits, 1.0, 0.0],
    }
    curves = {name: [first, *facts.get(name, ())] for name, first in untouched.items()}
    combinations = []
    for points in product(*curves.values()):
        (
            (scale, scale_cost, _),
            (channels, channels_cost, _, macs_share),
            (blocks, blocks_cost, _),
            (sparsity, _, _),
            (weight_bits, _, _),
        ) = points
        recipe = Recipe(scale, channels, sparsity, weight_bits, blocks=blocks)
        stored_bits = weight_bits or 32  # None means float32
        # A packed file stores one mask bit for each weight, and the values of only the unpruned weights.
        bits_per_weight = min(stored_bits, 1 + stored_bits * (1 - sparsity))
        # The size is measured against weights of `_SAFE_BITS`, or against float32 if the recipes do not quantize.
        bits_share = bits_per_weight / (32 if bits is None else _SAFE_BITS)
        cost = channels_cost * blocks_cost * (scale_cost if goal == "latency" else bits_share)
        damages = [surveyed for _setting, _cost, surveyed, *_ in points]
        damage = sum(_LASTING_SHARE[name] * surveyed for name, surveyed in zip(curves, damages, strict=True))
        # The time of a training step falls less than the MACs do, because a narrow model uses the processor less well,
        # and the dense model still has to run as the teacher.
        effort = 0.3 + 0.7 * (scale_cost * macs_share) ** 0.6 * blocks_cost
        if stored_bits < _SAFE_BITS:  # such weights are rounded in every step
            effort *= 1.4
        combinations.append(Candidate(recipe, cost, damage, effort))
    return sorted(combinations, key=attrgetter("cost", "damage"))
