"""The sets of channels that must be removed or reordered together.

In `conv3(conv1(x) + conv2(x))`, for example, output channel 5 of `conv1` can only be removed together with output
channel 5 of `conv2` and input channel 5 of `conv3`. These three "sides" are the members of one group. `conv1` and
`conv2` are its producers, and `conv3` is its reader.

The groups are built from what `follow_channels` records in one forward pass. It gives each channel of each side a
number, its "label", and "ties" the labels of channels that must go together. It "pins" those that must stay in place.
An attribute that the forward uses as a size, such as `num_heads`, is a side too, of the kind "number". So is a size
that it passes to a call such as `view`, of the kind "size".

An unknown operator is assumed to work on each channel alone. That may be wrong, so callers try each edit before they
trust it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from paring.errors import ParingError
from paring.graph.calls import copy_of, widened
from paring.graph.channels.edits import PlainCuts, is_depthwise
from paring.graph.channels.flow import follow_channels
from paring.graph.channels.ties import Side, SideLabels, Ties, squeezed, varying
from paring.graph.inputs import Inputs
from paring.graph.trees import NamedTensors
from paring.graph.weights import WEIGHTED

_LAYERS = (*WEIGHTED, nn.MultiheadAttention)


class Member(NamedTuple):
    """One side of one module, as a part of a group.

    Row c of `channels` lists the module's channels that belong to the group's channel c. Rows are padded with -1.
    """

    name: str
    side: str
    channels: Tensor

    def totals(self, values: Tensor) -> Tensor:
        """Turn a value for each of the module's channels, on the last axis, into a sum for each of the group's."""
        # The padding index -1 picks the zero that is appended here.
        return nn.functional.pad(values, (0, 1))[..., self.channels].sum(-1)


@dataclass
class ChannelGroup:
    """Channels of several modules that must be removed or reordered together.

    One channel of the group may stand for many channels of a layer: a whole attention head, say, or the channels that a
    pixel shuffle turns into neighbouring pixels. `root` is the name of the first layer whose outputs are in the group,
    and `width` is the group's number of channels.
    """

    root: str
    width: int
    members: list[Member] = field(default_factory=list)
    producers: dict[str, Member] = field(default_factory=dict)
    """The members that are the outputs of a conv, a linear layer or an attention, by name."""
    readers: dict[str, Member] = field(default_factory=dict)
    """The members that are the inputs of such a layer."""
    parts: int = 1
    """Grouped convs, group norms and splits divide the channels into this many parts, which must stay equal in size."""
    obstacle: str | None = None  # why the channels can be neither removed nor reordered
    mixed: str | None = None
    """Why the channels can be reordered but not removed."""
    sizes: list[Member] = field(default_factory=list)
    """Sizes that the forward passes to calls such as `view`. They become members if a cut fails without them."""
    macs: int = 0
    """The MACs of the matrix products that shrink with the group but belong to no layer, such as an attention's."""

    @property
    def run(self) -> int:
        """Return the number of channels in each of the parts."""
        return self.width // self.parts

    def channels_at(self, places: Tensor) -> Tensor:
        """Return the channels at these positions within each part. `places` has a row for each part, or one for all."""
        return (torch.arange(self.parts)[:, None] * self.run + places).flatten()


def cuts_for(groups: Iterable[ChannelGroup], removed: NamedTensors) -> PlainCuts:
    """Return the channels to remove from each module. `removed` has each group's channels to remove, by its `root`."""
    cuts: PlainCuts = {}
    for group in groups:
        gone = removed[group.root]
        if len(gone):
            for member in group.members:
                channels = member.channels[gone]
                cuts.setdefault(member.name, {}).setdefault(member.side, []).extend(channels[channels >= 0].tolist())
    return cuts


def _unmasked_copy(model: nn.Module) -> nn.Module:
    """Return a float32 copy of the model in evaluation, without its masks."""
    copied = widened(copy_of(model)).eval()
    for module in copied.modules():
        if getattr(module, "has_slots", False):  # it is one of Paring's layers, which can hold a mask
            module.register_buffer("mask", None)
    return copied


def _member(side: Side, places: list[int], width: int) -> Member:
    """Return a side as a member of a group of `width` channels.

    For each channel of the side, `places` has the group's channel that it belongs to, or -1 if it belongs to none.
    """
    rows: list[list[int]] = [[] for _ in range(width)]
    for channel, place in enumerate(places):
        if place >= 0:
            rows[place].append(channel)
    most = max(1, *map(len, rows))
    return Member(*side, torch.tensor([row + [-1] * (most - len(row)) for row in rows]))


class _Grouping:
    """Joins classes into groups. A class is a set of labels that are tied together, and becomes one channel of a group.

    Classes join the same group if they are outputs of the same layer, if they lie in parts that must stay equal in
    size, or if one number or size in the forward says how many of them there are, as `num_heads` does for the heads.
    """

    def __init__(self, ties: Ties, producers: list[Side]) -> None:
        self.ties = ties
        self.classes = ties.resolve()  # for each label its class, which is named by its lowest label
        self.counted: dict[Side, list[Tensor]] = defaultdict(list)
        """For each of the forward's numbers and sizes, the classes along the axis that it counts, in each use."""
        self.steady: SideLabels = {}
        """The classes of each size that counts channels but that no cut changes, such as the width of one head."""
        for side, labels, axis in ties.sizes:
            classes = self.classes[labels]
            if axis in varying(squeezed(classes)):
                # Take one class for each position along the counted axis, such as one for each head.
                self.counted[side].append(classes.movedim(axis, 0).flatten(1)[:, 0])
            elif side.side.startswith("size"):
                self.steady[side] = classes
        self.parts_of_class: dict[int, list[int]] = defaultdict(list)
        """For each class, the numbers of the parts that it lies in. Classes in the same parts are interchangeable."""
        self.group_of = self._join(producers)
        """The number of each label's group."""

    def _join(self, producers: list[Side]) -> Tensor:
        """Put the classes of each set of parts into one group, and return the number of each label's group.

        It also fills `self.parts_of_class`. If one of a set's parts holds values that belong to no channel, and so
        cannot shrink, all the channels of that set are pinned.
        """
        # Each set is a list of parts, and each part is a tensor of classes. A producer's outputs are a set of one part.
        sets = [[self.classes[part.flatten()] for part in parts] for parts in self.ties.parts]
        sets += [[self.classes[self.ties.sides[side]]] for side in producers]
        sets += self.counted.values()
        joined = Ties()  # a second union-find, in which classes are tied into groups
        joined.count = self.ties.count
        for parts in sets:
            all_classes = torch.cat(parts)
            joined.tie(all_classes[all_classes > 0], all_classes.amax())  # tie them all to one of them
            if len(parts) > 1 and not all_classes.all():  # class 0 marks values that belong to no channel
                self.ties.pin(all_classes, "its channels are split or grouped together with a tensor of a fixed width")
        for number, part in enumerate(chain(*sets)):
            for label_class in part.tolist():
                self.parts_of_class[label_class].append(number)
        return joined.resolve()[self.classes]

    def groups_in(self, labels: Tensor) -> list[int]:
        """Return the numbers of the groups that these labels belong to."""
        return list(self.group_of[labels].unique().tolist())

    def build(self, number: int, root: str, sides: SideLabels) -> ChannelGroup:
        """Return the group that has this number, and whose first producer is `root`.

        `sides` has the labels of each of its members.
        """
        # Classes that lie in the same parts are interchangeable, and become a run of neighbouring channels.
        runs: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for label_class in self.classes[self.group_of == number].unique().tolist():
            runs[tuple(self.parts_of_class[label_class])].append(label_class)
        order = list(chain(*runs.values()))
        # The group's parts are all of one size, so runs of 8 and 16 channels give three parts of 8.
        group = ChannelGroup(root, width=len(order), parts=len(order) // math.gcd(*map(len, runs.values())))
        channel_of = torch.full((self.ties.count,), -1)  # for each class its channel in this group, or -1
        channel_of[order] = torch.arange(len(order))
        for side, labels in sides.items():
            member = _member(side, channel_of[self.classes[labels]].tolist(), group.width)
            if side.side.startswith("size"):
                group.sizes.append(member)
            else:
                group.members.append(member)
        for side, classes in self.steady.items():
            if (channel_of[classes] >= 0).any():
                group.sizes.append(_member(side, [], group.width))  # it has no channels, so a cut takes none from it
        return group


def _groups_from(ties: Ties, producers: list[Side]) -> list[ChannelGroup]:
    """Return the groups that hold the producers' outputs, each once, with any reason why they cannot be cut."""
    grouping = _Grouping(ties, producers)
    sides: dict[int, SideLabels] = defaultdict(dict)
    # `counted` holds classes. They can serve as labels here, since a class is named by one of its labels.
    first_uses = {side: uses[0] for side, uses in grouping.counted.items()}
    for side, labels in (first_uses | ties.sides).items():
        for number in grouping.groups_in(labels):
            sides[number][side] = labels
    groups = {}
    for root in producers:
        number = grouping.groups_in(ties.sides[root])[0]
        if number not in groups:
            groups[number] = grouping.build(number, root.name, sides[number])

    def reached(labels: Tensor) -> list[ChannelGroup]:
        return [groups[number] for number in grouping.groups_in(labels) if number in groups]

    for labels, reason in ties.pinned:
        for group in reached(labels):
            group.obstacle = group.obstacle or reason
    for labels in ties.mixed:
        for group in reached(labels):
            group.mixed = "its channels are normalised or summed together, so removing one would change the others"
    for labels, macs in ties.products:
        for group in reached(labels)[:1]:  # a product's MACs count for one group only
            group.macs += macs
    return list(groups.values())


def channel_groups(model: nn.Module, example_input: Inputs) -> list[ChannelGroup]:
    """Return the model's groups of channels. One that cannot be edited has the reason in its `obstacle`."""
    modules = dict(model.named_modules())
    for module in modules.values():
        # One of Paring's layers has a `norm` once a batch norm is folded into it.
        if getattr(module, "has_slots", False) and (getattr(module, "norm", None) or module.weight_quantizer):
            raise ParingError("edit channels before fold_bn and quantize")
    ties = follow_channels(_unmasked_copy(model), example_input)
    producers = [
        Side(name, "out")
        for name, module in modules.items()
        if isinstance(module, _LAYERS) and not is_depthwise(module) and (name, "out") in ties.sides
    ]
    groups = _groups_from(ties, producers)
    owner_counts = Counter(p for module in modules.values() for p in module.parameters(recurse=False))
    for group in groups:
        for member in group.members:
            name, side, _ = member
            if side not in ("in", "out"):
                continue
            if isinstance(modules[name], _LAYERS):
                layers = group.readers if side == "in" else group.producers
                layers[name] = member
            if any(owner_counts[p] > 1 for p in modules[name].parameters(recurse=False)):
                group.obstacle = f"{name} shares its weight"
        if not group.obstacle and not group.readers:
            group.obstacle = "its channels are the model's output"
    return groups


def scrambled(model: nn.Module) -> nn.Module:
    """Return a copy of the model with random parameters, on which to try edits.

    Every channel then matters and differs from the others, so that no wrong edit can pass for a right one.
    """
    copied = _unmasked_copy(model)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in copied.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() > 1 and name.endswith("weight"):
                parameter.copy_(noise / math.sqrt(parameter[0].numel()))
            else:
                parameter.copy_(noise * 0.1 + (0 if name.endswith("bias") else 1))
        for module in copied.modules():
            if isinstance(module, _BatchNorm):
                module.reset_running_stats()
    return copied
