"""N:M masks: `n` weights are kept in each group of `m` input channels.

A group lies at one output channel and one kernel position. Weights are [O, I, *kernel].
"""

import itertools
from functools import cache
from typing import TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import ParingError, require_choice

MASK_ALGORITHMS = ("mask_1d", "mask_2d_greedy", "mask_2d_best")
_TILES_AT_ONCE = 1 << 15


class Pattern(TypedDict):
    """The keywords of `check_sparsity`."""

    n: int
    m: int
    dims: int


def require_pattern(n: int, m: int, mask_algo: str = "mask_1d") -> None:
    require_choice("mask_algo", mask_algo, MASK_ALGORITHMS)
    if not 1 <= n < m:
        raise ParingError(f"n={n}, m={m}: n is the number kept, so it must be at least 1 and below m")
    if mask_algo == "mask_2d_best" and m > 4:
        raise ParingError(f"mask_2d_best tries every tile, so m={m} is too large; use mask_2d_greedy above 4")


def _tiles(tensor: Tensor, rows: int, m: int, fill: float) -> Tensor:
    """[O, I, *kernel] -> [kernel positions, O / rows, I / m, rows, m], padded with `fill`."""
    planes = tensor.reshape(*tensor.shape[:2], -1).permute(2, 0, 1)
    planes = F.pad(planes, (0, -planes.shape[2] % m, 0, -planes.shape[1] % rows), value=fill)
    return planes.reshape(len(planes), -1, rows, planes.shape[2] // m, m).transpose(2, 3)


def _untile(tiles: Tensor, shape: torch.Size) -> Tensor:
    planes = tiles.transpose(2, 3).flatten(3).flatten(1, 2)
    return planes[:, : shape[0], : shape[1]].permute(1, 2, 0).reshape(shape).contiguous()


def _largest_in_rows(tiles: Tensor, n: int) -> Tensor:
    """Rank by comparing whole columns, which beats sorting millions of tiny rows. Ties keep the first."""
    columns = tiles.movedim(-1, 0).contiguous()
    beaten = torch.zeros_like(columns, dtype=torch.int16)
    for index in range(len(columns) - 1):
        wins = columns[index] >= columns[index + 1 :]
        beaten[index + 1 :] += wins
        beaten[index] += (~wins).sum(0, dtype=torch.int16)
    return (beaten < n).movedim(0, -1)


def _greedy(tiles: Tensor, n: int) -> Tensor:
    count, m, _ = tiles.shape
    order = tiles.flatten(1).argsort(dim=1, descending=True, stable=True)
    keep = torch.zeros_like(order)
    in_row, in_column = order.new_zeros(2, count, m)
    for place in order.split(1, dim=1):
        row, column = place // m, place % m
        fits = ((in_row.gather(1, row) < n) & (in_column.gather(1, column) < n)).long()
        keep.scatter_(1, place, fits)
        in_row.scatter_add_(1, row, fits)
        in_column.scatter_add_(1, column, fits)
    return keep.bool()


@cache
def _valid_tiles(n: int, m: int) -> Tensor:
    rows = [row for row in itertools.product((0, 1), repeat=m) if sum(row) == n]
    tiles = torch.tensor(list(itertools.product(rows, repeat=m)))
    return tiles[(tiles.sum(1) == n).all(1)].flatten(1).bool()


def _best(tiles: Tensor, n: int) -> Tensor:
    scores = tiles.cpu() if tiles.is_mps else tiles  # MPS has no float64
    valid = _valid_tiles(n, tiles.shape[-1]).to(scores.device)
    return valid[(scores.flatten(1).double() @ valid.double().T).argmax(1)].to(tiles.device)


def nm_mask(weight: Tensor, n: int = 2, m: int = 4, mask_algo: str = "mask_1d") -> Tensor:
    """The N:M mask that `mask_algo` picks from the magnitudes of `weight`. True means kept."""
    require_pattern(n, m, mask_algo)
    magnitude = weight.detach().abs().float()
    if mask_algo == "mask_1d":
        return _untile(_largest_in_rows(_tiles(magnitude, 1, m, -1), n), weight.shape)
    choose, fill = (_greedy, -1) if mask_algo == "mask_2d_greedy" else (_best, 0)
    tiles = _tiles(magnitude, m, m, fill)
    keep = torch.cat([choose(part, n) for part in tiles.reshape(-1, m, m).split(_TILES_AT_ONCE)])
    return _untile(keep.reshape(tiles.shape), weight.shape)


def check_sparsity(weight: Tensor, n: int = 2, m: int = 4, *, dims: int = 1) -> bool:
    """Whether no group holds more than `n` non-zeros; with `dims=2`, no row or column of an m x m tile."""
    require_pattern(n, m)
    require_choice("dims", dims, (1, 2))
    used = _tiles((weight != 0).float(), m if dims == 2 else 1, m, 0)
    return bool((used.sum(-1) <= n).all() and (used.sum(-2) <= n).all())


def find_pattern(weight: Tensor) -> Pattern | None:
    """The sparsest N:M pattern that the zeros of `weight` fill, or else 2:4 if they lie within that."""
    found = []
    for m in (size for size in (4, 8, 16, 32, 2) if size <= weight.shape[1]):
        counts = _tiles((weight[:, : weight.shape[1] // m * m] != 0).float(), 1, m, 0).sum(-1)
        if 0 < (n := int(counts.max())) < m and counts.mean() > n - 0.5 and check_sparsity(weight, n, m):
            found.append((n, m))
    if not found and weight.shape[1] >= 4 and check_sparsity(weight):
        found.append((2, 4))
    if not found:
        return None
    n, m = min(found, key=lambda pattern: pattern[0] / pattern[1])
    return {"n": n, "m": m, "dims": 1}
