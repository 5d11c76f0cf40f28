"""Every combination of the surveyed settings, ranked by a cost and a damage that need no training."""

from itertools import product
from typing import Any, NamedTuple

from paring.search.recipes import Recipe
from paring.system.files import PlainData

_LASTING = {"scale": 1.0, "channels": 1.0, "blocks": 0.5, "sparsity": 0.6, "bits": 0.6}
"""The share of each kind's damage that fine-tuning leaves, against that of a cut, which has been refitted already."""
_FULL_BITS = 7


class Candidate(NamedTuple):
    recipe: Recipe
    cost: float
    """As a share of the safe answer's."""
    damage: float
    effort: float
    """The time of a training step, against the dense model's."""


def candidates(facts: PlainData, goal: str, bits: int | None) -> list[Candidate]:
    """Return every combination, from the cheapest up. `bits` is the weights' width where it is not lowered.

    A point of a curve is [setting, share of the cost, damage]. One of channels also has the share of the MACs.
    """
    untouched: dict[str, list[Any]] = {
        "scale": [1.0, 1.0, 0.0],
        "channels": [1.0, 1.0, 0.0, 1.0],
        "blocks": [0, 1.0, 0.0],
        "sparsity": [0.0, 1.0, 0.0],
        "bits": [bits, 1.0, 0.0],
    }
    curves = {name: [first, *facts.get(name, ())] for name, first in untouched.items()}
    found = []
    for points in product(*curves.values()):
        scale, channels, blocks, sparsity, width = points
        recipe = Recipe(scale[0], channels[0], sparsity[0], width[0], blocks=blocks[0])
        stored_bits = recipe.bits or 32
        # A packed file has a bit for each weight, and the values of those that are left.
        bits_share = min(stored_bits, 1 + stored_bits * (1 - recipe.sparsity)) / (32 if bits is None else _FULL_BITS)
        cost = channels[1] * blocks[1] * (scale[1] if goal == "latency" else bits_share)
        damage = sum(_LASTING[name] * point[2] for name, point in zip(curves, points, strict=True))
        # A narrow model makes worse use of the processor, and its teacher does not shrink.
        effort = 0.3 + 0.7 * (scale[1] * channels[3]) ** 0.6 * blocks[1]
        if stored_bits < _FULL_BITS:  # such weights are rounded in every step
            effort *= 1.4
        found.append(Candidate(recipe, cost, damage, effort))
    return sorted(found, key=lambda candidate: (candidate.cost, candidate.damage))
