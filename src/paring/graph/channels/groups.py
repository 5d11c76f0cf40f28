"""The sets of channels that must be removed or reordered together.

An operator that is not known is taken to work on each channel alone, so callers try each edit before they trust it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.calls import copy_of, device_of, widened
from paring.graph.channels.edits import is_depthwise
from paring.graph.channels.flow import follow_channels
from paring.graph.channels.ties import Side, Ties, squeezed, varying
from paring.graph.inputs import Inputs
from paring.graph.weights import WEIGHTED
from paring.system.progress import Progress

Removed = Mapping[str, Tensor]
"""{group's root: the group's channels to remove}"""


class Member(NamedTuple):
    """One side of one module. Row c of `channels` holds its channels that belong to the group's channel c, then -1."""

    name: str
    side: str
    channels: Tensor

    def of(self, removed: Tensor) -> list[int]:
        """Its own channels, for these of the group's."""
        return [channel for channel in self.channels[removed].flatten().tolist() if channel >= 0]

    def totals(self, values: Tensor) -> Tensor:
        """Sum values for its own channels, on the last axis, into values for the group's."""
        return nn.functional.pad(values, (0, 1))[..., self.channels].sum(-1)


@dataclass
class ChannelGroup:
    """One of its channels may be many of a layer's: a whole head, say, or those that become one pixel's neighbours."""

    root: str
    width: int
    members: list[Member] = field(default_factory=list)
    parts: int = 1
    """Grouped convs, group norms and splits divide the channels into this many runs, which must stay equal in size."""
    obstacle: str | None = None
    mixed: str | None = None
    """Why the channels can be reordered but not removed."""
    sizes: list[Member] = field(default_factory=list)
    """Further members, for a forward that does not take its sizes from its tensors or attributes."""
    macs: int = 0
    """Of the products outside layers, such as attention's, that shrink with the group."""

    def layers(self, model: nn.Module, side: str) -> list[Member]:
        """The convs, linear layers and attentions that produce ("out") or consume ("in") these channels."""
        kinds = (*WEIGHTED, nn.MultiheadAttention)
        return [m for m in self.members if m.side == side and isinstance(model.get_submodule(m.name), kinds)]


def cuts_for(groups: Iterable[ChannelGroup], removed: Removed) -> dict[str, dict[str, list[int]]]:
    cuts: dict[str, dict[str, list[int]]] = {}
    for group in groups:
        for member in group.members if len(removed[group.root]) else ():
            cuts.setdefault(member.name, {}).setdefault(member.side, []).extend(member.of(removed[group.root]))
    return cuts


def _unmasked_copy(model: nn.Module) -> nn.Module:
    twin = widened(copy_of(model)).eval()
    for layer in (module for module in twin.modules() if getattr(module, "has_slots", False)):
        layer.register_buffer("mask", None)
    return twin


def _member(side: Side, places: list[int], width: int) -> Member:
    """`places` has the group's channel for each of the side's own, or -1."""
    rows: list[list[int]] = [[] for _ in range(width)]
    for channel, place in enumerate(places):
        if place >= 0:
            rows[place].append(channel)
    most = max(1, *map(len, rows))
    return Member(*side, torch.tensor([row + [-1] * (most - len(row)) for row in rows]))


class _Grouping:
    """Joins the classes of tied labels into groups: those of one layer's outputs, and those that must stay even."""

    def __init__(self, ties: Ties, producers: list[Side]) -> None:
        self.ties, self.classes = ties, ties.resolve()
        self.counted: dict[Side, list[Tensor]] = defaultdict(list)
        """For each of the forward's numbers and sizes, the class at each place along its axis, in each use."""
        self.steady: dict[Side, Tensor] = {}
        """The sizes that count channels but stay as they are, such as the width of one head."""
        for side, labels, axis in ties.sizes:
            found = self.classes[labels]
            if axis in varying(squeezed(found)):
                self.counted[side].append(found.movedim(axis, 0).flatten(1)[:, 0])
            elif side.side.startswith("size"):
                self.steady[side] = found.flatten()
        sets = [[self.classes[part.flatten()] for part in parts] for parts in ties.parts]
        sets += [[self.classes[ties.sides[side]]] for side in producers] + list(self.counted.values())
        self.places: dict[int, list[int]] = defaultdict(list)
        """For each class, the parts that it lies in. Classes that agree in this can stand in for each other."""
        joined, number = Ties(), 0
        joined.count = ties.count
        for parts in sets:
            whole = torch.cat(parts)
            joined.tie(whole[whole > 0], whole.amax())
            for part in parts:
                number += 1
                for found in part.tolist():
                    self.places[found].append(number)
            if len(parts) > 1 and not whole.all():
                ties.pin(whole, "its channels are split or grouped together with a tensor of a fixed width")
        self.group_of = joined.resolve()[self.classes]

    def groups_in(self, labels: Tensor) -> list[int]:
        found: list[int] = self.group_of[labels].unique().tolist()
        return found

    def build(self, root: Side, sides: list[Side]) -> ChannelGroup:
        number = int(self.group_of[self.ties.sides[root][0]])
        cells: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for found in self.classes[self.group_of == number].unique().tolist():
            cells[tuple(self.places[found])].append(found)
        order = [found for cell in cells.values() for found in cell]
        group = ChannelGroup(root.name, len(order), parts=len(order) // math.gcd(*map(len, cells.values())))
        place = torch.full((self.ties.count,), -1).index_put_((torch.tensor(order),), torch.arange(len(order)))
        for side in sides:
            found = self.classes[self.ties.sides[side]] if side in self.ties.sides else self.counted[side][0]
            member = _member(side, place[found].tolist(), group.width)
            (group.sizes if side.side.startswith("size") else group.members).append(member)
        group.sizes += [_member(s, [], group.width) for s, found in self.steady.items() if (place[found] >= 0).any()]
        return group


def channel_groups(model: nn.Module, example_input: Inputs, progress: Progress | None = None) -> list[ChannelGroup]:
    linked = (getattr(m, "norm", None) or m.weight_quantizer for m in model.modules() if getattr(m, "has_slots", False))
    if any(part is not None for part in linked):
        raise ParingError("edit channels before fold_bn and quantize")
    ties, modules = follow_channels(_unmasked_copy(model), example_input), dict(model.named_modules())
    kinds = (*WEIGHTED, nn.MultiheadAttention)
    producers = [Side(name, "out") for name, m in modules.items() if isinstance(m, kinds) and not is_depthwise(m)]
    producers = [side for side in producers if side in ties.sides]
    grouping, sides = _Grouping(ties, producers), defaultdict[int, list[Side]](list)
    for side, labels in ({s: uses[0] for s, uses in grouping.counted.items()} | ties.sides).items():
        for number in grouping.groups_in(labels):
            sides[number].append(side)
    groups: dict[int, ChannelGroup] = {}
    for root in producers:
        if (number := grouping.groups_in(ties.sides[root])[0]) not in groups:
            groups[number] = grouping.build(root, sides[number])

    def reached(labels: Tensor) -> list[ChannelGroup]:
        return [groups[number] for number in grouping.groups_in(labels) if number in groups]

    for labels, reason in ties.pinned:
        for group in reached(labels):
            group.obstacle = group.obstacle or reason
    for labels, reason in ties.mixed:
        for group in reached(labels):
            group.mixed = reason
    for labels, macs in ties.products:
        for group in reached(labels)[:1]:
            group.macs += macs
    holders = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    for group in groups.values():
        for name, kind, _ in group.members:
            if kind in ("in", "out") and any(holders[id(p)] > 1 for p in modules[name].parameters(recurse=False)):
                group.obstacle = f"{name} shares its weight"
        if group.obstacle is None and not group.layers(model, "in"):
            group.obstacle = "its channels are the model's output"
    return list(groups.values())


def scrambled(model: nn.Module) -> nn.Module:
    """A copy in which every channel matters and differs, so that no wrong edit can pass for a right one."""
    twin = _unmasked_copy(model)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in twin.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator).to(device_of(twin))
            if parameter.dim() > 1 and name.endswith("weight"):
                parameter.copy_(noise / math.sqrt(parameter[0].numel()))
            else:
                parameter.copy_(noise * 0.1 + (0 if name.endswith("bias") else 1))
        for module in twin.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.reset_running_stats()
    return twin
