"""Choosing things to remove one by one, with few measurements."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

Unit = TypeVar("Unit")


def least_harmful(
    savings: Mapping[Unit, float], damage: Callable[[Collection[Unit]], float], wanted: float
) -> dict[Unit, float]:
    """Return units whose `savings` add up to `wanted`, each with the damage of all that were chosen up to it.

    Each is the one that adds least damage for its saving. A unit's added damage mostly grows as others go, so an
    earlier measurement serves as a bound, and only the unit that looks best is measured again (Minoux, 1978).
    """
    chosen: dict[Unit, float] = {}
    known = {unit: (damage([unit]), 0) for unit in savings}
    while known and (lacking := wanted - sum(savings[unit] for unit in chosen)) > 1e-9 * wanted:
        so_far = list(chosen.values())[-1] if chosen else 0.0
        unit = min(known, key=lambda unit: known[unit][0] / min(savings[unit], lacking))
        if known[unit][1] == len(chosen):
            chosen[unit] = so_far + known.pop(unit)[0]
        else:
            known[unit] = damage([*chosen, unit]) - so_far, len(chosen)
    return chosen
