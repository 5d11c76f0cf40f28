"""Sharing a cut between groups: the least damage for what is saved, be that MACs or time."""

import heapq
from collections.abc import Callable, Mapping, Sequence

Counts = Mapping[str, int]
"""{group's root: how many of its channels go}"""
Left = Callable[[Counts], float]
"""The share of some cost that a cut leaves."""


def allocate(
    options: Mapping[str, Sequence[int]],
    damage: Callable[[str, int], float],
    left: Left,
    target: float,
    reach: int = 1,
    *,
    thorough: bool = True,
) -> dict[str, int] | None:
    """Cut one step at a time until `left` is at most `target`; None if it never is.

    `options` are each group's counts, rising from 0. A step may take up to `reach` of them at once, to get over the
    flat part of a staircase. `thorough` weighs each step again when its turn comes, since other cuts have changed what
    it saves, and gives back what the last step overshoots where that helps most.
    """
    counts, roots = dict.fromkeys(options, 0), list(options)

    def offer(index: int) -> list[tuple[float, int, int]]:
        root, now = roots[index], left(counts)
        further = [count for count in options[root] if count > counts[root]][:reach]
        saved = {count: now - left({**counts, root: count}) for count in further}
        rates = [
            ((damage(root, n) - damage(root, counts[root]) + 1e-15) / s, index, n) for n, s in saved.items() if s > 0
        ]
        return sorted(rates)[:1]

    offers = sorted(entry for index in range(len(roots)) for entry in offer(index))
    while left(counts) > target:
        if not offers:
            return None
        _, index, _ = taken = heapq.heappop(offers)
        for entry in offer(index) if thorough else [taken]:
            if not offers or entry <= offers[0]:
                counts[roots[index]] = entry[2]
            for following in offer(index):
                heapq.heappush(offers, following)

    def returns() -> list[tuple[float, str, int]]:
        steps = [(root, options[root][options[root].index(count) - 1]) for root, count in counts.items() if count]
        fitting = [(root, count) for root, count in steps if left({**counts, root: count}) <= target]
        return [(damage(root, counts[root]) - damage(root, count), root, count) for root, count in fitting]

    while thorough and (found := returns()):
        _, root, count = max(found)
        counts[root] = count
    return counts
