"""Dividing a cut among the groups, so that it does the least damage for the MACs or the time that it saves.

A group is a set of layers that must lose the same channels. The cut grows greedily. Say that group A's next 8 channels
would save 10% of the MACs at a damage of 2, and group B's would save 2% at a damage of 1. Then A's go first, since they
do less damage for each MAC saved.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Counts = Mapping[str, int]
"""A cut: how many channels each group loses. A group is named by its root layer."""
Left = Callable[[Counts], float]
"""A function that takes a cut, and returns the share of some cost, such as MACs or time, that is left after it."""
Allocation = Callable[[Left, float], Counts | None]
"""A function of `left` and a target share. It returns a cut that leaves at most that share, or None if none does."""


class _Step(NamedTuple):
    """A deeper cut of one group. Steps compare by their first field, so the smallest is the best."""

    damage_per_saving: float
    new_count: int


def allocate(
    choices: Mapping[str, Sequence[int]],
    damage: Callable[[str, int], float],
    left: Left,
    target: float,
    reach: int = 1,
    *,
    thorough: bool = True,
) -> Counts | None:
    """Cut one step at a time until `left` is at most `target`, and return the counts, or None if it never is.

    `choices` has the counts that each group may lose, rising from 0. One step may advance by up to `reach` of these
    counts, to get past widths at which nothing is saved. `damage(root, count)` estimates the harm of removing `count`
    channels from a group.

    `thorough` does two more things. Each step is evaluated again just before it is taken, since other cuts have changed
    what it saves. And if the last step overshoots the target, channels are given back where that undoes most damage.
    """
    counts = dict.fromkeys(choices, 0)

    def best_step(root: str) -> _Step:
        """Return the group's step with the least damage for what it saves. That is infinite if none saves anything."""
        left_now = left(counts)
        further = [count for count in choices[root] if count > counts[root]]
        candidates = []
        for count in further[:reach]:
            saved = left_now - left({**counts, root: count})
            if saved > 0:
                # With the tiny constant, steps that do no damage still rank by how much they save.
                added_damage = damage(root, count) - damage(root, counts[root]) + 1e-15
                candidates.append(_Step(added_damage / saved, count))
        return min(candidates, default=_Step(math.inf, counts[root]))

    steps = {root: best_step(root) for root in choices}

    def best_group() -> str:
        return min(steps, key=lambda root: steps[root].damage_per_saving)

    while left(counts) > target:
        root = best_group()
        if steps[root].damage_per_saving == math.inf:
            return None
        if thorough:
            steps[root] = best_step(root)
        if root == best_group():  # take the step only if it is still the best
            counts[root] = steps[root].new_count
            steps[root] = best_step(root)

    if not thorough:
        return counts
    # Give channels back, one step at a time, for as long as the target is still met.
    while True:
        reversals = []  # for each step that can be undone: the damage that this undoes, the group, and its new count
        for root, count in counts.items():
            if count:
                fewer = choices[root][choices[root].index(count) - 1]  # the choice just before this one
                if left({**counts, root: fewer}) <= target:
                    reversals.append((damage(root, count) - damage(root, fewer), root, fewer))
        if not reversals:
            return counts
        _, root, fewer = max(reversals)
        counts[root] = fewer
