"""Search for the order of input channels under which an N:M mask keeps the most (Pool and Yu, 2021).

A matrix of scores has a column for each of the C input channels, and each `m` neighbouring columns are a group. For
example, a 2:4 mask keeps a total of 20 from the row [9, 9, 9, 9, 1, 1, 1, 1], but 36 from [9, 9, 1, 1, 9, 9, 1, 1].
"""

import torch
from torch import Tensor

_SAMPLED_ROWS = 2048  # the search looks at no more than this many rows of the scores
_WINDOW_GROUPS = 16  # columns are swapped among this many groups at a time


def kept_score(rows: Tensor, n: int, m: int) -> Tensor:
    """Return the sum of the `n` largest of each `m` neighbouring columns."""
    return rows.reshape(len(rows), -1, m).topk(n).values.sum()


def _swap_gains(rows: Tensor, n: int, m: int) -> Tensor:
    """Return [C, C]: the change in the kept score if two columns trade places.

    When a new column replaces column i, the group keeps the n - 1 largest of its other values, plus the larger of the
    new value and the n-th largest of the others. That n-th largest is the `bar` below. One matrix of L1 distances gives
    the result for all pairs, since max(a, b) = (a + b + |a - b|) / 2.
    """
    groups = rows.reshape(len(rows), -1, m)
    top = groups.topk(n + 1).values
    nth = top[..., n - 1 : n]
    runner_up = top[..., n:]
    # Without a value that is among the n largest, the runner-up moves up to be the n-th largest.
    bar = torch.where(groups >= nth, runner_up, nth).flatten(1).T.contiguous()
    columns = rows.T.contiguous()
    # `score[i, j]` sums max(bar of i, column j) over the rows. Its diagonal is for the columns in their own places.
    score = (torch.cdist(bar, columns, p=1) + bar.sum(1)[:, None] + columns.sum(1)) / 2
    gain = score - score.diagonal()[:, None]
    return gain + gain.T  # j takes the place of i, and i that of j


def _improve(rows: Tensor, n: int, m: int, rounds: int) -> Tensor:
    """Return a better order of the columns, found by swapping them between groups until no swap helps.

    Each of the `rounds` makes the best swaps first, and at most one swap for each group.
    """
    order = torch.arange(rows.shape[1])
    group = order // m
    least_gain = 1e-5 * float(rows.sum()) / len(order)  # a gain below this share of a column's sum counts as none
    for _ in range(rounds):
        # A swap within one group changes nothing, and the formula for the gains does not hold there.
        gain = _swap_gains(rows[:, order], n, m).masked_fill(group[:, None] == group, 0)
        best_gain, partner = gain.max(1)
        swapped_groups: set[int] = set()
        for i in best_gain.argsort(descending=True, stable=True).tolist():
            j = int(partner[i])
            their_groups = {i // m, j // m}
            if best_gain[i] > least_gain and swapped_groups.isdisjoint(their_groups):
                swapped_groups |= their_groups
                order[[i, j]] = order[[j, i]]
        if not swapped_groups:
            break
    return order


def search_permutation(scores: Tensor, n: int, m: int) -> Tensor | None:
    """Return an order of the columns of `scores` [rows, C] in which an N:M mask keeps more, or None if none is found.

    A wide layer is searched a few groups at a time, on a sample of its rows, so the cost is linear in C.
    """
    generator = torch.Generator().manual_seed(0)
    scores = scores.detach().float().cpu()
    width = scores.shape[1] // m * m  # the columns that fill whole groups
    if width <= m:
        return None
    rows = scores[torch.randperm(len(scores), generator=generator)[:_SAMPLED_ROWS]]
    order = torch.arange(scores.shape[1])
    # A wide layer gets only three rounds, since the first rounds bring most of the gain.
    rounds = 4 * m if width <= 2 * _WINDOW_GROUPS * m else 3
    for groups in torch.randperm(width // m, generator=generator).split(_WINDOW_GROUPS):
        places = (groups[:, None] * m + torch.arange(m)).flatten()  # the columns of these groups
        order[places] = places[_improve(rows[:, places], n, m, rounds)]
    # The search may have seen only a sample of the rows, so its result is checked on all of them.
    is_better = kept_score(scores[:, order[:width]], n, m) > kept_score(scores[:, :width], n, m)
    return order if is_better else None
