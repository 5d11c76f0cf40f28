"""Search for the order of input channels under which an N:M mask keeps the most (Pool and Yu, 2021)."""

import torch
from torch import Tensor

_SAMPLED_ROWS = 2048
_WINDOW_GROUPS = 16  # groups among which columns are swapped at a time


def kept_score(rows: Tensor, n: int, m: int) -> Tensor:
    """Return the sum of the `n` largest of each `m` neighbouring columns."""
    return rows.reshape(len(rows), -1, m).topk(n).values.sum()


def _swap_gains(rows: Tensor, n: int, m: int) -> Tensor:
    """Return [C, C]: the change in kept score if two columns trade places.

    Without column i, a group's top n is the top n - 1 of the rest plus the larger of the newcomer and the
    rest's n-th value. As max(a, b) = (a + b + |a - b|) / 2, all pairs come from one L1 distance matrix.
    """
    groups = rows.reshape(len(rows), -1, m)
    top = groups.topk(n + 1).values
    nth, runner_up = top[..., n - 1 : n], top[..., n:]
    bar = torch.where(groups >= nth, runner_up, nth).flatten(1).T.contiguous()
    columns = rows.T.contiguous()
    score = (torch.cdist(bar, columns, p=1) + bar.sum(1)[:, None] + columns.sum(1)) / 2
    gain = score - score.diagonal()[:, None]
    return gain + gain.T


def _improve(rows: Tensor, n: int, m: int, rounds: int) -> Tensor:
    """Swap columns between groups, best first and one swap per group at a time, until none helps."""
    order = torch.arange(rows.shape[1])
    group = order // m
    noise = 1e-5 * float(rows.sum()) / len(order)
    for _ in range(rounds):
        gain = _swap_gains(rows[:, order], n, m).masked_fill(group[:, None] == group, 0)
        best, partner = gain.max(1)
        busy: set[int] = set()
        for i in best.argsort(descending=True, stable=True).tolist():
            j = int(partner[i])
            if best[i] > noise and not busy & {i // m, j // m}:
                busy |= {i // m, j // m}
                order[[i, j]] = order[[j, i]]
        if not busy:
            break
    return order


def search_permutation(scores: Tensor, n: int, m: int) -> Tensor:
    """Return an order of the columns of `scores` [rows, C] that keeps at least as much as the given one.

    Wide layers are searched in windows of groups, on a sample of rows, so the cost is linear in C.
    """
    generator = torch.Generator().manual_seed(0)
    scores = scores.detach().float().cpu()
    width = scores.shape[1] // m * m
    rows = scores[torch.randperm(len(scores), generator=generator)[:_SAMPLED_ROWS]]
    order = torch.arange(scores.shape[1])
    if width <= m:
        return order
    rounds = 4 * m if width <= 2 * _WINDOW_GROUPS * m else 3  # the first rounds bring most of the gain
    for groups in torch.randperm(width // m, generator=generator).split(_WINDOW_GROUPS):
        places = (groups[:, None] * m + torch.arange(m)).flatten()
        order[places] = places[_improve(rows[:, places], n, m, rounds)]
    better = kept_score(scores[:, order[:width]], n, m) > kept_score(scores[:, :width], n, m)
    return order if better else torch.arange(len(order))
