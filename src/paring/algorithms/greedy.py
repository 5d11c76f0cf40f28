"""Choosing things to remove one by one, with few measurements."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

Unit = TypeVar("Unit")


def least_harmful(
    savings: Mapping[Unit, float], damage: Callable[[Collection[Unit]], float], wanted: float
) -> dict[Unit, float]:
    """Choose units to remove until their `savings` add up to `wanted`, and return them in that order.

    A unit is anything that can be removed, such as a block. `damage` measures how much worse the model is without some
    units. In the result, each unit has the total damage of removing it and all the units before it.

    The next unit is always the one that adds least damage for its saving. A unit's added damage mostly grows as others
    are removed, so an earlier measurement serves as a lower bound, and only the unit that looks best is measured again
    (Minoux, 1978).
    """
    chosen: dict[Unit, float] = {}
    added_damage = {unit: damage([unit]) for unit in savings}
    up_to_date = set(savings)  # the units that were measured since the last was chosen
    total_damage = 0.0
    while added_damage:
        lacking = wanted - sum(savings[unit] for unit in chosen)
        if lacking <= 1e-9 * wanted:  # nothing is lacking but for rounding errors
            break
        # A saving counts only as far as it is still needed.
        unit = min(added_damage, key=lambda unit: added_damage[unit] / min(savings[unit], lacking))
        if unit in up_to_date:
            total_damage += added_damage.pop(unit)
            chosen[unit] = total_damage
            up_to_date.clear()
        else:
            added_damage[unit] = damage([*chosen, unit]) - total_damage
            up_to_date.add(unit)
    return chosen
