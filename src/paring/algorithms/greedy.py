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
    added = {unit: damage([unit]) for unit in savings}
    up_to_date = set(savings)  # the units that were measured since the last was chosen
    so_far = 0.0
    while added:
        lacking = wanted - sum(savings[unit] for unit in chosen)
        if lacking <= 1e-9 * wanted:
            break
        unit = min(added, key=lambda unit: added[unit] / min(savings[unit], lacking))
        if unit in up_to_date:
            so_far += added.pop(unit)
            chosen[unit] = so_far
            up_to_date.clear()
        else:
            added[unit] = damage([*chosen, unit]) - so_far
            up_to_date.add(unit)
    return chosen
