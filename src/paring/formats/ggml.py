"""GGML's block types, which llama.cpp runs: choosing their scales, and laying out their bytes.

In a plain type, each block of 32 weights has one float16 scale. In a K type, each block of 256 weights has one float16
scale and is divided into groups, each of which multiplies that scale by a small whole number. Some K types also
subtract an offset, which is stored in the same way.

So in Q4_K, a weight is `scales * scales_times * level - offsets * offsets_times`, where its level is a whole number
from 0 to 15. Those four names are the keys of `Parts`, the dict of tensors that are stored beside the levels: `scales`
and `offsets` hold each block's float16 values, and `scales_times` and `offsets_times` hold each group's multipliers.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

import torch
from torch import Tensor

from paring.formats.coded import Coded, Format, Grid, Parts

BLOCK = 32
K_BLOCK = 256
_UNEVEN_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""The levels of IQ4_NL."""
_REACHES = (-1.0, -0.75, -0.5, -0.25, 0.0, 0.25, 0.5, 0.8, 1.2)
"""Each gives one scale to try: the one that puts a group's largest weight this many levels beyond the last level."""


@cache
def _nearest_uneven(device: torch.device) -> Tensor:
    """Return a table of the nearest level of IQ4_NL, with an entry for each step of 0.5 from the lowest level up.

    The midpoint between two levels is always a multiple of 0.5, so all the values within a step have the same nearest
    level.
    """
    levels = torch.tensor(_UNEVEN_LEVELS).float()
    step_centres = torch.arange(2 * _UNEVEN_LEVELS[0], 2 * _UNEVEN_LEVELS[-1] + 1) / 2 + 0.25
    return levels[torch.bucketize(step_centres, (levels[1:] + levels[:-1]) / 2)].to(device)


def _extreme(values: Tensor) -> Tensor:
    """Return the value of the largest magnitude along the last axis, with its sign."""
    return values.gather(-1, values.abs().argmax(-1, keepdim=True))[..., 0]


def _pack_bits(values: Tensor, bits: int, width: int) -> Tensor:
    """Pack the lowest `bits` bits of each value in [blocks, n] into bytes, as GGML does.

    A run of `width` bytes is filled at a time. The first `width` values go into the lowest bits of those bytes, the
    next `width` values into the bits above, and so on until the bytes are full.
    """
    fields = (values & ((1 << bits) - 1)).reshape(len(values), -1, 8 // bits, width)
    return (fields << torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]).sum(2, dtype=torch.uint8).flatten(1)


@dataclass(frozen=True)
class GgmlType(Format):
    """One of GGML's types. Its levels run from `low` to `high`, and `group` weights share a scale."""

    title: str
    bits: int
    low: int
    high: int
    block_bytes: int
    group: int = 32
    scale_bits: int = 0
    """The bits of each group's multiplier, in a K type."""

    level_step = 1
    """About how far apart the levels are."""

    @property
    def is_k_type(self) -> bool:
        return self.scale_bits > 0

    @property
    def block(self) -> int:
        """Return the number of weights in a block."""
        return K_BLOCK if self.is_k_type else BLOCK

    @property
    def has_offsets(self) -> bool:
        return self.low == 0  # without negative levels, only an offset can give negative weights

    @property
    def has_zero(self) -> bool:  # type: ignore[override]
        return not self.has_offsets

    def bytes_for(self, outputs: int, inputs: int) -> float:
        return outputs * inputs // self.block * self.block_bytes

    def stored(self, scales: Tensor) -> Tensor:
        return scales.half().float()

    def grid(self, parts: Parts) -> Grid:
        """Return the grid. Scales or offsets that come without multipliers have a value for each group already."""

        def for_groups(key: str) -> Tensor:
            if f"{key}_times" not in parts:
                return parts[key][..., None]
            # Each block's value is repeated for its groups, and multiplied by each group's own whole number.
            return (parts[key].repeat_interleave(self.block // self.group, 1) * parts[f"{key}_times"])[..., None]

        return Grid(for_groups("scales"), self.low, self.high, for_groups("offsets") if self.has_offsets else None)

    def _unrounded_fit(self, weight: Tensor, costs: Tensor | None) -> Parts:
        """Return each group's scale, and any offset, before they are themselves rounded.

        `costs` says how much an error counts for each input. With it, several scales are tried, and each group takes
        the one that loses least. A scale may be negative, so the largest weight can take either end of the levels.
        """
        groups = weight.reshape(len(weight), -1, self.group)
        if self.has_offsets:
            floor = -groups.amin(2).clamp_max(0)  # how far the group's lowest weight lies below zero
            span = groups.amax(2) + floor
            if costs is None:
                return {"scales": span / self.high, "offsets": floor}
            candidates = []
            # The reaches from -0.5 up are tried. `low_share` is the share of the reach that lies at the low end.
            for reach, low_share in product(_REACHES[2:], (0.0, 0.5, 1.0)):
                scale = span / (self.high + reach)
                candidates.append({"scales": scale, "offsets": (floor - low_share * reach * scale).clamp_min(0)})
        else:
            peak = _extreme(groups)
            if costs is None:
                return {"scales": peak / self.low}
            # The largest weight goes near the lowest level. Above 6 bits, only every other reach is tried. Below
            # 6 bits, that weight is also tried near the highest level, with the reaches from -0.5 up.
            reaches = _REACHES[::2] if self.bits > 6 else _REACHES
            peak_levels = [self.low - self.level_step * reach for reach in reaches]
            if self.bits < 6:
                peak_levels += [self.high + self.level_step * reach for reach in _REACHES[2:]]
            candidates = [{"scales": peak / level} for level in peak_levels]
        return self.best_of(candidates, weight, costs)

    def fit(self, weight: Tensor, costs: Tensor | None) -> Parts:
        """Find the best scale for each group, and then round it to what the type can store.

        A K type stores it as a float16 for the block, times a whole number for the group. With `costs`, the whole
        numbers on either side of the nearest one are tried too.
        """
        wanted = self._unrounded_fit(weight, costs)
        if not self.is_k_type:
            return {"scales": self.stored(wanted["scales"])}
        # The multipliers run from `least` to `most`. They are signed, unless the type has offsets.
        least = 0 if self.has_offsets else -(1 << (self.scale_bits - 1))
        most = least + (1 << self.scale_bits) - 1
        largest_multiplier = most if self.has_offsets else least  # by magnitude
        groups_per_block = self.block // self.group
        units = {}  # each block's float16 scale, and any offset
        candidates: list[Parts] = [{}]  # grows to every combination of the tried multipliers of scales and offsets
        for key, values in wanted.items():
            # A block's value of the largest magnitude gets the largest multiplier.
            by_block = values.reshape(len(weight), -1, groups_per_block)
            units[key] = self.stored(_extreme(by_block) / largest_multiplier)
            unit = units[key].repeat_interleave(groups_per_block, 1)
            nearest = (values / unit.where(unit != 0, 1)).round()
            tried = [(nearest + step).clamp(least, most) for step in (0, -1, 1)]
            candidates = [parts | {f"{key}_times": times} for parts in candidates for times in tried]
        return self.best_of(candidates, weight, costs, **units)


class UnevenType(GgmlType):
    """IQ4_NL, whose levels lie closer together near zero. A code is the number of its level."""

    has_zero = False
    level_step = 16

    def nearest(self, values: Tensor) -> Tensor:
        return _nearest_uneven(values.device)[(2 * values - 2 * self.low).int()]  # the table has steps of 0.5

    def encode(self, levels: Tensor, grid: Grid) -> Tensor:
        return torch.bucketize(levels.contiguous(), levels.new_tensor(_UNEVEN_LEVELS)).to(torch.uint8)

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        return grid.scale.new_tensor(_UNEVEN_LEVELS)[codes.int()]


GGML_TYPES = {
    ggml_type.title.lower(): ggml_type
    for ggml_type in (
        # The arguments are: title, bits, low, high, block_bytes, and for a K type also group and scale_bits.
        GgmlType("Q2_K", 2, 0, 3, 84, 16, 4),
        GgmlType("Q3_K", 3, -4, 3, 110, 16, 6),
        GgmlType("Q4_K", 4, 0, 15, 144, 32, 6),
        UnevenType("IQ4_NL", 4, _UNEVEN_LEVELS[0], _UNEVEN_LEVELS[-1], 18),
        GgmlType("Q4_0", 4, -8, 7, 18),
        GgmlType("Q5_K", 5, 0, 31, 176, 32, 6),
        GgmlType("Q5_0", 5, -16, 15, 22),
        GgmlType("Q6_K", 6, -32, 31, 210, 16, 8),
        GgmlType("Q8_0", 8, -127, 127, 34),
    )
}
"""The types by name, from the smallest up. Of two that have the same size, the one that loses less comes first."""


def packed_rows(weight: Coded) -> Tensor:
    """Return the bytes of each row, as a GGUF file holds them."""
    ggml_type = weight.form
    assert isinstance(ggml_type, GgmlType)
    codes = weight.codes.cpu().reshape(-1, ggml_type.block)
    parts = {key: part.cpu().reshape(len(codes), -1) for key, part in weight.parts.items()}
    # `d` and `d_min` are GGML's names for a block's scale and offset. `times` and `mins` are the groups' multipliers of
    # those two. A part that the type lacks gets a stand-in, which is not written.
    d, d_min = (parts.get(key, parts["scales"]).half().view(torch.uint8) for key in ("scales", "offsets"))
    times, mins = (parts.get(f"{key}_times", d).to(torch.int8).view(torch.uint8) for key in ("scales", "offsets"))
    # A code is a level counted from the lowest one. `pieces` are the fields of GGML's struct for a block, in order.
    # `_pack_bits(codes >> 4, 2, 32)`, for example, packs the 2 bits above each code's lowest 4, into runs of 32 bytes.
    match ggml_type.title:
        case "Q8_0":
            pieces = [d, codes - 127]  # the signed level itself
        case "Q5_0":
            pieces = [d, _pack_bits(codes >> 4, 1, 1), _pack_bits(codes, 4, 16)]
        case "Q4_0" | "IQ4_NL":
            pieces = [d, _pack_bits(codes, 4, 16)]
        case "Q6_K":
            pieces = [_pack_bits(codes, 4, 64), _pack_bits(codes >> 4, 2, 32), times, d]
        case "Q5_K" | "Q4_K":
            # There are eight multipliers of six bits. Each of the first four has a byte, whose two spare bits hold the
            # high bits of one of the last four. The low bits of the last four follow, for scales and offsets in pairs.
            first_four = [eight[:, :4] | (eight[:, 4:] >> 4 << 6) for eight in (times, mins)]
            last_four = (times[:, 4:] & 15) | (mins[:, 4:] << 4)
            pieces = [d, d_min, *first_four, last_four]
            if ggml_type.bits == 5:
                pieces.append(_pack_bits(codes >> 4, 1, 32))
            pieces.append(_pack_bits(codes, 4, 32))
        case "Q3_K":
            times = times + 32  # the signed multipliers of six bits are stored counted from -32
            pieces = [
                _pack_bits(codes >> 2, 1, 32),
                _pack_bits(codes, 2, 32),
                _pack_bits(times, 4, 8),
                _pack_bits(times >> 4, 2, 4),
                d,
            ]
        case _:  # Q2_K
            pieces = [times | (mins << 4), _pack_bits(codes, 2, 32), d, d_min]
    return torch.cat(pieces, 1).reshape(len(weight.codes), -1)
