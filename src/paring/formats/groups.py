"""A linear layer's weight as integers, with a scale and a zero point for each group of its inputs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from paring.formats.integers import MIN_SCALE

_SHARES = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.74, 0.68, 0.6, 0.5)
_CACHED = 1 << 16  # values that stay in the processor's cache while every candidate is tried


@dataclass(frozen=True)
class Format:
    """Codes run from 0 to `top`. A symmetric grid has its zero at 2^(bits - 1), so one more level lies below it."""

    bits: int
    group_size: int | None
    symmetric: bool
    dtype: torch.dtype
    """In which the scales are stored."""

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    def groups(self, weight: Tensor) -> Tensor:
        """[outputs, groups, inputs of one]"""
        return weight.reshape(len(weight), -1, self.group_size or weight.shape[1])

    def stored(self, scales: Tensor) -> Tensor:
        return scales.clamp_min(max(MIN_SCALE, torch.finfo(self.dtype).tiny)).to(self.dtype).float()

    def spare_bits(self, inputs: int) -> float:
        """For each weight, that the scales and zero points take."""
        return (8 * self.dtype.itemsize + self.bits * (not self.symmetric)) / (self.group_size or inputs)


class Coded(NamedTuple):
    codes: Tensor
    """uint8 [outputs, inputs]"""
    scales: Tensor
    """[outputs, groups], and so are the zero points"""
    zeros: Tensor

    def levels(self) -> Tensor:
        return self.codes.reshape(*self.scales.shape, -1).float() - self.zeros[..., None]

    def weight(self) -> Tensor:
        return (self.levels() * self.scales[..., None]).flatten(1)


def coded(weight: Tensor, scales: Tensor, zeros: Tensor, form: Format) -> Coded:
    """To the nearest level."""
    codes = (form.groups(weight) / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, form.top)
    return Coded(codes.flatten(1).to(torch.uint8), scales, zeros)


def choose_grid(weight: Tensor, form: Format, costs: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The scales and zero points that span each group; with each input's `costs`, those that lose least."""
    if len(weight) > (rows := max(_CACHED // weight.shape[1], 1)) and weight.is_cpu and costs is not None:
        scales, zeros = zip(*(choose_grid(part, form, costs) for part in weight.split(rows)), strict=True)
        return torch.cat(scales), torch.cat(zeros)
    groups = form.groups(weight)
    low, high = groups.amin(2).clamp_max(0), groups.amax(2).clamp_min(0)
    span = 2 * torch.maximum(-low, high) if form.symmetric else high - low
    shares = weight.new_tensor(_SHARES[: 1 if costs is None else None])[:, None, None]
    scale = form.stored(shares * span / form.top)
    middle = form.top / 2 - (low + high) / 2 / scale
    if form.symmetric:
        zero = torch.full_like(scale, 1 << (form.bits - 1))
    elif costs is None:
        zero = middle.round().clamp_(0, form.top)
    else:
        scale, zero = scale.repeat(2, 1, 1), torch.cat([middle.floor(), middle.ceil()]).clamp_(0, form.top)
    if costs is None:
        return scale[0], zero[0]
    weights = form.groups(costs[None])

    def error(scale: Tensor, zero: Tensor) -> Tensor:
        levels = (groups / scale).round_().clamp_(-zero, form.top - zero)
        return levels.mul_(scale).sub_(groups).square_().mul_(weights).sum(2)

    best = torch.stack([*map(error, scale[..., None], zero[..., None])]).argmin(0, keepdim=True)
    return scale.gather(0, best)[0], zero.gather(0, best)[0]
