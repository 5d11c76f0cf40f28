"""N:M masks: `n` weights are kept in each group of `m` input channels.

Weights are [O, I, *kernel], for O output and I input channels. A group lies at one output channel and one kernel
position. With 2:4, the group [0.1, -0.9, 0.4, 0.2] keeps -0.9 and 0.4.

That is all that `mask_1d` asks for. The two 2D algorithms look at tiles of m x m weights, and keep at most `n` in each
column of a tile as well as in each row.
"""

import itertools
from functools import cache
from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import ParingError, require_choice

MASK_ALGORITHMS = ("mask_1d", "mask_2d_greedy", "mask_2d_best")
_TILES_AT_ONCE = 1 << 15  # bounds the memory that the 2D algorithms take


class Pattern(TypedDict):
    """An N:M pattern, as the keywords of `check_sparsity`. `dims` is 2 if it also holds in the columns of each tile."""

    n: int
    m: int
    dims: int


def require_pattern(n: int, m: int, mask_algo: str = "mask_1d") -> None:
    """Raise unless `mask_algo` can make masks that keep `n` of every `m` weights."""
    require_choice("mask_algo", mask_algo, MASK_ALGORITHMS)
    if not 1 <= n < m:
        raise ParingError(f"n={n}, m={m}: n is the number kept, so it must be at least 1 and below m")
    if mask_algo == "mask_2d_best" and m > 4:
        raise ParingError(f"mask_2d_best tries every tile, so m={m} is too large; use mask_2d_greedy above 4")


def _tiles(tensor: Tensor, rows: int, m: int) -> Tensor:
    """Cut [O, I, *kernel] into tiles, as [kernel positions, O / rows, I / m, rows, m]. Edges are padded with zeros.

    The padding comes last, and of equal values a mask keeps the earlier one. So the padding never displaces a weight.
    """
    planes = tensor.reshape(*tensor.shape[:2], -1).permute(2, 0, 1)  # [kernel positions, O, I]
    planes = F.pad(planes, (0, -planes.shape[2] % m, 0, -planes.shape[1] % rows))
    return planes.reshape(len(planes), -1, rows, planes.shape[2] // m, m).transpose(2, 3)


def _untile(tiles: Tensor, shape: torch.Size) -> Tensor:
    """Undo `_tiles`, for a tensor of this shape."""
    planes = tiles.transpose(2, 3).flatten(3).flatten(1, 2)  # [kernel positions, O, I], still with the padding
    return planes[:, : shape[0], : shape[1]].permute(1, 2, 0).reshape(shape).contiguous()


def _largest_in_rows(tiles: Tensor, n: int) -> Tensor:
    """Return a mask of the `n` largest values in each row. Of equal values, the earlier one is kept.

    Each value counts how many others in its row beat it. Comparing whole columns for that is faster than sorting
    millions of tiny rows.
    """
    columns = tiles.movedim(-1, 0).contiguous()
    beaten = torch.zeros_like(columns, dtype=torch.int16)  # how often each value is beaten
    for index in range(len(columns) - 1):
        beats_later = columns[index] >= columns[index + 1 :]
        beaten[index + 1 :] += beats_later
        beaten[index] += (~beats_later).sum(0, dtype=torch.int16)
    return (beaten < n).movedim(0, -1)


def _greedy(tiles: Tensor, n: int) -> Tensor:
    """Return a flat mask for each tile of [tiles, m, m].

    The entries are taken from the largest down. One is kept if its row and its column each have fewer than `n` kept.
    """
    count, m, _ = tiles.shape
    order = tiles.flatten(1).argsort(dim=1, descending=True, stable=True)
    keep = torch.zeros_like(order)
    in_row, in_column = order.new_zeros(2, count, m)  # how many are kept so far, each as [tiles, m]
    for place in order.split(1, dim=1):  # the flat position of each tile's next largest entry
        row, column = place // m, place % m
        fits = ((in_row.gather(1, row) < n) & (in_column.gather(1, column) < n)).long()
        keep.scatter_(1, place, fits)
        in_row.scatter_add_(1, row, fits)
        in_column.scatter_add_(1, column, fits)
    return keep.bool()


@cache
def _valid_tiles(n: int, m: int) -> Tensor:
    """Return every m x m mask with `n` kept in each row and column, as [masks, m x m]."""
    rows = [row for row in itertools.product((0, 1), repeat=m) if sum(row) == n]
    tiles = torch.tensor(list(itertools.product(rows, repeat=m)))
    return tiles[(tiles.sum(1) == n).all(1)].flatten(1).bool()  # the rows are right already, so check the columns


def _best(tiles: Tensor, n: int) -> Tensor:
    """Return for each tile the valid mask that keeps the largest sum."""
    scores = tiles.cpu() if tiles.is_mps else tiles  # MPS has no float64
    valid = _valid_tiles(n, tiles.shape[-1]).to(scores.device)
    kept_sums = scores.flatten(1).double() @ valid.double().T  # [tiles, masks]
    return valid[kept_sums.argmax(1)].to(tiles.device)


def nm_mask(weight: Tensor, n: int = 2, m: int = 4, mask_algo: str = "mask_1d") -> Tensor:
    """Return the N:M mask that `mask_algo` picks from the magnitudes of `weight`. True means kept."""
    require_pattern(n, m, mask_algo)
    magnitude = weight.detach().abs().float()
    if mask_algo == "mask_1d":
        return _untile(_largest_in_rows(_tiles(magnitude, 1, m), n), weight.shape)
    choose = _greedy if mask_algo == "mask_2d_greedy" else _best
    tiles = _tiles(magnitude, m, m)
    keep = torch.cat([choose(batch, n) for batch in tiles.reshape(-1, m, m).split(_TILES_AT_ONCE)])
    return _untile(keep.reshape(tiles.shape), weight.shape)


def check_sparsity(weight: Tensor, n: int = 2, m: int = 4, *, dims: int = 1) -> bool:
    """Return whether every group of `m` inputs holds at most `n` non-zeros.

    With `dims=2`, that must hold for every row and every column of each m x m tile.
    """
    require_pattern(n, m)
    require_choice("dims", dims, (1, 2))
    # With `dims=1`, a tile is a single row, so the check of its columns always passes.
    nonzero = _tiles((weight != 0).float(), m if dims == 2 else 1, m)
    return bool((nonzero.sum(-1) <= n).all() and (nonzero.sum(-2) <= n).all())


def find_pattern(weight: Tensor) -> Pattern | None:
    """Return the sparsest N:M pattern that the weight follows and nearly fills.

    To fill it, the groups must have more than n - 0.5 non-zeros on average. If the weight fills no pattern, return 2:4
    if it follows that, and otherwise None.
    """
    inputs = weight.shape[1]
    patterns: list[Pattern] = []
    for m in (4, 8, 16, 32, 2):  # of equally sparse patterns, the first is taken
        if m > inputs:
            continue
        whole_groups = weight[:, : inputs // m * m]
        counts = _tiles((whole_groups != 0).float(), 1, m).sum(-1)  # the non-zeros in each group
        n = int(counts.max())
        if 0 < n < m and counts.mean() > n - 0.5 and check_sparsity(weight, n, m):
            patterns.append(Pattern(n=n, m=m, dims=1))
    if not patterns and inputs >= 4 and check_sparsity(weight):
        return Pattern(n=2, m=4, dims=1)
    return min(patterns, key=lambda pattern: pattern["n"] / pattern["m"], default=None)
