"""GGML's block types, which llama.cpp runs: choosing their scales, and laying out their bytes.

A block of 32 weights has one float16 scale. In a K type, a block of 256 weights has one, and each of its groups
multiplies that by a small whole number. Some K types subtract an offset, which is stored in the same way.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

import torch
from torch import Tensor

from paring.formats.coded import Coded, Format, Grid, Parts, nonzero_scale

BLOCK = 32
K_BLOCK = 256
_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""The levels of IQ4_NL."""
_REACHES = (-1.0, -0.75, -0.5, -0.25, 0.0, 0.25, 0.5, 0.8, 1.2)
"""How many levels beyond the last one a group's largest weight may lie, for each scale that is tried."""


@cache
def _nearest_uneven(device: torch.device) -> Tensor:
    """Return the nearest level to each half of a unit, from the lowest level on. Every midpoint is such a half."""
    levels = torch.tensor(_UNEVEN).float()
    halves = torch.arange(2 * _UNEVEN[0], 2 * _UNEVEN[-1] + 1) / 2 + 0.25
    return levels[torch.bucketize(halves, (levels[1:] + levels[:-1]) / 2)].to(device)


def _half(values: Tensor) -> Tensor:
    """Round to float16's precision."""
    return values.half().float()


def _extreme(values: Tensor) -> Tensor:
    """Return the value of the largest magnitude along the last axis, with its sign."""
    return values.gather(-1, values.abs().argmax(-1, keepdim=True))


def _fields(values: Tensor, bits: int, width: int) -> Tensor:
    """Pack the low `bits` of [blocks, n] into bytes. Each run of `width` bytes holds `width` values in each field."""
    fields = (values & ((1 << bits) - 1)).reshape(len(values), -1, 8 // bits, width)
    return (fields << torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]).sum(2, dtype=torch.uint8).flatten(1)


@dataclass(frozen=True)
class GgmlType(Format):
    """One of GGML's types. Its levels run from `low` to `high`, and `group` weights share a scale."""

    name: str
    bits: int
    low: int
    high: int
    block_bytes: int
    group: int = 32
    scale_bits: int = 0
    """The bits of each group's multiplier, in a K type."""

    @property
    def title(self) -> str:
        return self.name.upper()

    @property
    def block(self) -> int:
        return K_BLOCK if self.scale_bits else BLOCK

    @property
    def has_offsets(self) -> bool:
        return self.low == 0

    @property
    def is_uneven(self) -> bool:
        return self.name == "iq4_nl"

    @property
    def has_zero(self) -> bool:  # type: ignore[override]
        return not self.has_offsets and not self.is_uneven

    def bytes_for(self, outputs: int, inputs: int) -> float:
        return outputs * inputs // self.block * self.block_bytes

    def nearest(self, values: Tensor) -> Tensor:
        if not self.is_uneven:
            return values.round()
        return _nearest_uneven(values.device)[(2 * values - 2 * self.low).int()]

    def encode(self, levels: Tensor, grid: Grid) -> Tensor:
        if not self.is_uneven:
            return super().encode(levels, grid)
        return torch.bucketize(levels.contiguous(), levels.new_tensor(_UNEVEN)).to(torch.uint8)

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        return grid.scale.new_tensor(_UNEVEN)[codes.int()] if self.is_uneven else super().decode(codes, grid)

    def rescaled(self, parts: Parts, factors: Tensor) -> Parts:
        return parts | {key: _half(parts[key] * factors) for key in parts.keys() & {"scales", "offsets"}}

    def grid(self, parts: Parts) -> Grid:
        def for_groups(key: str) -> Tensor:
            if not self.scale_bits:
                return parts[key][..., None]
            return (parts[key].repeat_interleave(self.block // self.group, 1) * parts[f"{key}_times"])[..., None]

        scale = for_groups("scales")
        low, high = (scale.new_tensor(end).expand_as(scale) for end in (self.low, self.high))
        return Grid(scale, low, high, for_groups("offsets") if self.has_offsets else None)

    def _best(self, groups: Tensor, costs: Tensor, candidates: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Return, for each group, the number of the (scale, offset) with which it loses least."""
        errors = []
        for scale, offset in candidates:
            shifted = groups + offset if self.has_offsets else groups
            levels = self.nearest((shifted / nonzero_scale(scale)).clamp_(self.low, self.high))
            errors.append(levels.mul_(scale).sub_(shifted).square_().mul_(costs).sum(2, keepdim=True))
        return torch.stack(errors).argmin(0, keepdim=True)

    def _free_fit(self, groups: Tensor, costs: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each group's scale and offset, before they are themselves rounded.

        A scale may be negative, so the largest weight can take either end of the levels.
        """
        if self.has_offsets:
            floor = -groups.amin(2, True).clamp_max(0)
            span = groups.amax(2, True) + floor
            if costs is None:
                return span / self.high, floor
            candidates = []
            for reach, side in product(_REACHES[2:], (0.0, 0.5, 1.0)):
                scale = span / (self.high + reach)
                candidates.append((scale, (floor - side * reach * scale).clamp_min(0)))
        else:
            peak = _extreme(groups)
            if costs is None:
                return peak / self.low, torch.zeros_like(peak)
            level_step = 16 if self.is_uneven else 1
            reaches = _REACHES[::2] if self.bits > 6 else _REACHES
            peak_levels = [self.low - level_step * reach for reach in reaches]
            if self.bits < 6:
                peak_levels += [self.high + level_step * reach for reach in _REACHES[2:]]
            candidates = [(peak / level, torch.zeros_like(peak)) for level in peak_levels]
        best = self._best(groups, costs, candidates)
        scale, offset = (torch.stack(side).gather(0, best)[0] for side in zip(*candidates, strict=True))
        return scale, offset

    def _fit_multipliers(self, groups: Tensor, costs: Tensor | None, wanted: Parts) -> Parts:
        """Express a K type's `wanted` scales and offsets as a float16 for each block, times a whole number.

        With `costs`, the whole numbers beside the nearest are tried too.
        """
        least = 0 if self.has_offsets else -(1 << (self.scale_bits - 1))
        most = least + (1 << self.scale_bits) - 1
        groups_per_block = self.block // self.group
        steps = (0,) if costs is None else (0, -1, 1)
        parts, units, multipliers = {}, [], []
        for key, values in wanted.items():
            extremes = _extreme(values.reshape(len(groups), -1, groups_per_block))[..., 0]
            parts[key] = _half(extremes / (least or most))
            unit = parts[key].repeat_interleave(groups_per_block, 1)[..., None]
            nearest = (values / unit.where(unit != 0, 1)).round()
            units.append(unit)
            multipliers.append([(nearest + step).clamp(least, most) for step in steps])
        choices = list(product(*multipliers))
        # Without offsets, the scale fills their place, and `_best` ignores it.
        candidates = [(units[0] * choice[0], units[-1] * choice[-1]) for choice in choices]
        best = self._best(groups, groups.new_ones(()) if costs is None else costs, candidates)
        for index, key in enumerate(wanted):
            parts[f"{key}_times"] = torch.stack([choice[index] for choice in choices]).gather(0, best)[0, ..., 0]
        return parts

    def fit(self, weight: Tensor, costs: Tensor | None) -> Parts:
        groups = weight.reshape(len(weight), -1, self.group)
        if costs is not None:
            costs = costs.reshape(1, -1, self.group)
        scale, offset = self._free_fit(groups, costs)
        if not self.scale_bits:
            return {"scales": _half(scale[..., 0])}
        wanted = {"scales": scale}
        if self.has_offsets:
            wanted["offsets"] = offset
        return self._fit_multipliers(groups, costs, wanted)


GGML_TYPES = {
    kind.name: kind
    for kind in (
        GgmlType("q2_k", 2, 0, 3, 84, 16, 4),
        GgmlType("q3_k", 3, -4, 3, 110, 16, 6),
        GgmlType("q4_k", 4, 0, 15, 144, 32, 6),
        GgmlType("iq4_nl", 4, _UNEVEN[0], _UNEVEN[-1], 18),
        GgmlType("q4_0", 4, -8, 7, 18),
        GgmlType("q5_k", 5, 0, 31, 176, 32, 6),
        GgmlType("q5_0", 5, -16, 15, 22),
        GgmlType("q6_k", 6, -32, 31, 210, 16, 8),
        GgmlType("q8_0", 8, -127, 127, 34),
    )
}
"""From the narrowest up. Of two that have the same size, the one that loses less comes first."""


def packed_rows(weight: Coded) -> Tensor:
    """Return the bytes of each row, as a GGUF file holds them."""
    kind = weight.form
    assert isinstance(kind, GgmlType)
    codes = weight.codes.cpu().reshape(-1, kind.block)
    parts = {key: part.cpu().reshape(len(codes), -1) for key, part in weight.parts.items()}
    # `d` and `d_min` are GGML's names. A part that the type lacks gets a stand-in, which is not written.
    d, d_min = (parts.get(key, parts["scales"]).half().view(torch.uint8) for key in ("scales", "offsets"))
    times, mins = (parts.get(f"{key}_times", d).to(torch.int8).view(torch.uint8) for key in ("scales", "offsets"))
    match kind.name:
        case "q8_0":
            pieces = [d, codes - 127]
        case "q5_0":
            pieces = [d, _fields(codes >> 4, 1, 1), _fields(codes, 4, 16)]
        case "q4_0" | "iq4_nl":
            pieces = [d, _fields(codes, 4, 16)]
        case "q6_k":
            pieces = [_fields(codes, 4, 64), _fields(codes >> 4, 2, 32), times, d]
        case "q5_k" | "q4_k":
            # The first four groups' six bits lie in a byte each, below the two high bits of the last four's.
            first_four = [side[:, :4] | (side[:, 4:] >> 4 << 6) for side in (times, mins)]
            last_four = (times[:, 4:] & 15) | (mins[:, 4:] << 4)
            pieces = [d, d_min, *first_four, last_four]
            if kind.bits == 5:
                pieces.append(_fields(codes >> 4, 1, 32))
            pieces.append(_fields(codes, 4, 32))
        case "q3_k":
            times = times + 32
            pieces = [
                _fields(codes >> 2, 1, 32),
                _fields(codes, 2, 32),
                _fields(times, 4, 8),
                _fields(times >> 4, 2, 4),
                d,
            ]
        case _:  # q2_k
            pieces = [times | (mins << 4), _fields(codes, 2, 32), d, d_min]
    return torch.cat(pieces, 1).reshape(len(weight.codes), -1)
