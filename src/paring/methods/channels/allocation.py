"""Sharing a cut between groups: the least damage for what is saved, be that MACs or time."""

import heapq
from collections.abc import Callable, Mapping, Sequence

Counts = Mapping[str, int]
"""For each group's root, how many of its channels go."""
Left = Callable[[Counts], float]
"""The share of some cost that a cut leaves."""
Allocation = Callable[[Left, float], Counts | None]
"""Gives a cut that leaves at most so much of a cost, or None."""
_Step = tuple[float, int, int]
"""The damage for each unit saved, the group's index, and the count that the group goes to."""


def allocate(
    options: Mapping[str, Sequence[int]],
    damage: Callable[[str, int], float],
    left: Left,
    target: float,
    reach: int = 1,
    *,
    thorough: bool = True,
) -> Counts | None:
    """Cut one step at a time until `left` is at most `target`, and return the counts, or None if it never is.

    `options` are each group's counts, rising from 0. A step may take up to `reach` of them at once, to get over the
    flat part of a staircase. `thorough` weighs each step again when its turn comes, since other cuts have changed what
    it saves, and gives back what the last step overshoots where that helps most.
    """
    counts = dict.fromkeys(options, 0)
    roots = list(options)
    steps: list[_Step] = []  # a heap, with at most one step for each group

    def best_step(index: int) -> _Step | None:
        """Return the group's step with the least damage for what it saves, if any saves something."""
        root = roots[index]
        now = left(counts)
        further = [count for count in options[root] if count > counts[root]]
        candidates = []
        for count in further[:reach]:
            saved = now - left({**counts, root: count})
            if saved > 0:
                candidates.append(((damage(root, count) - damage(root, counts[root]) + 1e-15) / saved, index, count))
        return min(candidates, default=None)

    def queue_step(index: int) -> None:
        if step := best_step(index):
            heapq.heappush(steps, step)

    for index in range(len(roots)):
        queue_step(index)
    while left(counts) > target:
        if not steps:
            return None
        queued = heapq.heappop(steps)
        index = queued[1]
        step = best_step(index) if thorough else queued
        if step is not None:
            if not steps or step <= steps[0]:
                counts[roots[index]] = step[2]
            queue_step(index)

    while thorough:
        reversals = []
        for root, count in counts.items():
            if count:
                fewer = options[root][options[root].index(count) - 1]
                if left({**counts, root: fewer}) <= target:
                    reversals.append((damage(root, count) - damage(root, fewer), root, fewer))
        if not reversals:
            break
        _, root, fewer = max(reversals)
        counts[root] = fewer
    return counts
