"""The sets of channels that must be removed or reordered together.

In `conv3(conv1(x) + conv2(x))`, for example, output channel 5 of `conv1` can only be removed together with output
channel 5 of `conv2` and input channel 5 of `conv3`. These three "sides" are the members of one group. `conv1` and
`conv2` are its producers, and `conv3` is its reader.

A group is built in three steps, from what `follow_channels` records in one forward pass:

1. Each channel of each side has an integer "label". Labels are "tied" if their channels must go together, and "pinned"
   if their channels must stay in place.
2. Labels that are tied to each other form a "class". Above, the three channels 5 are one class.
3. Classes are joined into groups, and each class becomes one channel of its group.

A string, its "spec", tells the sides of one module apart. Besides "in" and "out", a spec that starts with "number" is
an attribute that counts channels, such as `num_heads`. One that starts with "size" is an argument of a call such as
`view`.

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
from paring.graph.channels.ties import NO_CHANNEL, Side, SideLabels, Ties, varying_axes, without_repeats
from paring.graph.inputs import Inputs
from paring.graph.trees import NamedTensors
from paring.graph.weights import WEIGHTED

_LAYERS = (*WEIGHTED, nn.MultiheadAttention)


class Member(NamedTuple):
    """One side of one module that belongs to a group. `name` is the module's name, and `side` is the side's spec.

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
    """The channels form this many consecutive parts, which must stay equal in size.

    Grouped convs, group norms and splits cause this. Before a conv with `groups=4`, 32 channels are 4 parts of 8.
    """
    obstacle: str | None = None  # why the channels can be neither removed nor reordered
    mixed: str | None = None
    """Why the channels can be reordered but not removed."""
    sizes: list[Member] = field(default_factory=list)
    """Sizes that the forward passes to calls such as `view`. They become members if a cut fails without them."""
    macs: int = 0
    """The multiply-adds of matrix products that shrink with the group but belong to no layer, as in an attention."""

    @property
    def run(self) -> int:
        """Return the length of one part, which is a run of consecutive channels."""
        return self.width // self.parts

    def channels_at(self, places: Tensor) -> Tensor:
        """Return the channels at these positions within each part. `places` has a row for each part, or one for all.

        With two parts of 8 channels, the positions [0, 3] give the channels [0, 3, 8, 11].
        """
        return (torch.arange(self.parts)[:, None] * self.run + places).flatten()


def cuts_for(groups: Iterable[ChannelGroup], removed: NamedTensors) -> PlainCuts:
    """Return the channels to remove from each module. `removed` has each group's channels to remove, by its `root`."""
    cuts: PlainCuts = {}
    for group in groups:
        gone = removed[group.root]
        if len(gone):
            for member in group.members:
                channels = member.channels[gone]  # with -1 as padding
                cuts.setdefault(member.name, {}).setdefault(member.side, []).extend(channels[channels >= 0].tolist())
    return cuts


def _unmasked_copy(model: nn.Module) -> nn.Module:
    """Return a copy of the model in evaluation mode, without its masks, and in float32 if it had half precision."""
    copied = widened(copy_of(model)).eval()
    for module in copied.modules():
        if getattr(module, "has_slots", False):  # it is one of Paring's layers, which can hold a mask
            module.register_buffer("mask", None)
    return copied


def _member(side: Side, group_channels: list[int], width: int) -> Member:
    """Return a side as a member of a group of `width` channels.

    For each channel of the side, `group_channels` has the group's channel that it belongs to, or -1 for none.
    """
    rows: list[list[int]] = [[] for _ in range(width)]
    for channel, group_channel in enumerate(group_channels):
        if group_channel >= 0:
            rows[group_channel].append(channel)
    row_lengths = map(len, rows)
    longest = max(1, *row_lengths)  # at least one column, even if all the rows are empty
    return Member(*side, torch.tensor([row + [-1] * (longest - len(row)) for row in rows]))


class _Grouping:
    """Joins classes of tied labels into groups. A class is named by its lowest label, and a group by its lowest class.

    A "chunk" is a tensor of classes, and a "balance" is a list of chunks that must all lose the same share of their
    channels. All the classes of a balance join the same group. There are three sources of balances:

    - A grouped conv, a group norm or a split has a chunk for each of the pieces into which it divides the channels.
    - The outputs of one producer are a single chunk.
    - A side that counts channels, such as `num_heads`, has a chunk for each time that the forward uses it.
    """

    def __init__(self, ties: Ties, producers: list[Side]) -> None:
        self.ties = ties
        self.classes = ties.resolve()  # the class of each label
        self.counted: dict[Side, list[Tensor]] = defaultdict(list)
        """For each side that counts channels, the classes along the axis that it counts, in each use."""
        self.constant_sizes: SideLabels = {}
        """The classes of each size that counts channels but that no cut changes, such as the width of one head."""
        for side, labels, axis in ties.sizes:
            classes = self.classes[labels]
            if axis in varying_axes(without_repeats(classes)):  # the classes differ along the axis, so it can shrink
                # Take one class for each position along the counted axis, such as one for each head.
                self.counted[side].append(classes.movedim(axis, 0).flatten(1)[:, 0])
            elif side.spec.startswith("size"):
                self.constant_sizes[side] = classes
        self.chunks_of_class: dict[int, list[int]] = defaultdict(list)
        """For each class, the indices of the chunks that it lies in."""
        self.group_of = self._join(producers)
        """The id of each label's group."""

    def _join(self, producers: list[Side]) -> Tensor:
        """Put the classes of each balance into one group, and return the id of each label's group.

        It also fills `self.chunks_of_class`, and pins the channels of a balance that cannot shrink.
        """
        # These are the three sources of balances, in the order in which the docstring of `_Grouping` lists them.
        balances = [[self.classes[labels.flatten()] for labels in entry] for entry in self.ties.balanced]
        balances += [[self.classes[self.ties.sides[side]]] for side in producers]
        balances += self.counted.values()
        joined = Ties()  # a second union-find, in which classes are tied into groups
        joined.count = self.ties.count
        for chunks in balances:
            all_classes = torch.cat(chunks)
            # `NO_CHANNEL` marks values that no cut can remove, such as the model's input in a concatenation.
            is_channel = all_classes != NO_CHANNEL
            joined.tie(all_classes[is_channel], all_classes.amax())  # tie them all to one of them
            if len(chunks) > 1 and not is_channel.all():
                self.ties.pin(all_classes, "its channels are split or grouped together with a tensor of a fixed width")
        for index, chunk in enumerate(chain(*balances)):
            for label_class in chunk.tolist():
                self.chunks_of_class[label_class].append(index)
        return joined.resolve()[self.classes]

    def groups_in(self, labels: Tensor) -> list[int]:
        """Return the ids of the groups that these labels belong to."""
        return list(self.group_of[labels].unique().tolist())

    def build(self, group_id: int, root: str, sides: SideLabels) -> ChannelGroup:
        """Return the group that has this id, and whose first producer is `root`.

        `sides` has the labels of each of its members.
        """
        # Classes that lie in the same chunks are interchangeable: to remove either keeps the balances equally well.
        interchangeable: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for label_class in self.classes[self.group_of == group_id].unique().tolist():
            interchangeable[tuple(self.chunks_of_class[label_class])].append(label_class)
        order = list(chain(*interchangeable.values()))  # interchangeable classes become consecutive channels
        # A part of the group holds only interchangeable classes, and all parts have one length. So one set of 8
        # interchangeable classes and another of 16 give three parts of 8.
        set_sizes = map(len, interchangeable.values())
        group = ChannelGroup(root, width=len(order), parts=len(order) // math.gcd(*set_sizes))
        channel_of = torch.full((self.ties.count,), -1)  # for each class its channel in this group, or -1
        channel_of[order] = torch.arange(len(order))
        for side, labels in sides.items():
            member = _member(side, channel_of[self.classes[labels]].tolist(), group.width)
            if side.spec.startswith("size"):
                group.sizes.append(member)
            else:
                group.members.append(member)
        for side, classes in self.constant_sizes.items():
            if (channel_of[classes] >= 0).any():  # some of its classes are in this group
                group.sizes.append(_member(side, [], group.width))  # it has no channels, so a cut takes none from it
        return group


def _groups_from(ties: Ties, producers: list[Side]) -> list[ChannelGroup]:
    """Return the groups that hold the producers' outputs, each once, with any reason why they cannot be cut."""
    grouping = _Grouping(ties, producers)
    sides: dict[int, SideLabels] = defaultdict(dict)
    # `counted` holds classes. They can serve as labels here, since a class is named by one of its labels.
    first_uses = {side: uses[0] for side, uses in grouping.counted.items()}
    for side, labels in (first_uses | ties.sides).items():
        for group_id in grouping.groups_in(labels):
            sides[group_id][side] = labels
    groups = {}
    for root in producers:
        group_id = grouping.groups_in(ties.sides[root])[0]  # a producer's outputs all lie in one group
        if group_id not in groups:
            groups[group_id] = grouping.build(group_id, root.name, sides[group_id])

    def groups_with(labels: Tensor) -> list[ChannelGroup]:
        return [groups[group_id] for group_id in grouping.groups_in(labels) if group_id in groups]

    for labels, reason in ties.pinned:
        for group in groups_with(labels):
            group.obstacle = group.obstacle or reason
    for labels in ties.mixed:
        for group in groups_with(labels):
            group.mixed = "its channels are normalised or summed together, so removing one would change the others"
    for labels, macs in ties.products:
        touched = groups_with(labels)
        if touched:  # a product's multiply-adds count for one group only
            touched[0].macs += macs
    return list(groups.values())


def channel_groups(model: nn.Module, example_input: Inputs) -> list[ChannelGroup]:
    """Return the model's groups of channels. One that cannot be edited has the reason in its `obstacle`."""
    modules = dict(model.named_modules())
    for module in modules.values():
        # `has_slots` marks Paring's own layers. Such a layer has a `norm` once a batch norm is folded into it.
        if getattr(module, "has_slots", False) and (getattr(module, "norm", None) or module.weight_quantizer):
            raise ParingError("edit channels before fold_bn and quantize")
    ties = follow_channels(_unmasked_copy(model), example_input)
    # A depthwise conv is not a producer, since it passes on the channels that it reads. Nor is a layer whose outputs
    # got no labels, such as one that never ran.
    producers = [
        Side(name, "out")
        for name, module in modules.items()
        if isinstance(module, _LAYERS) and not is_depthwise(module) and (name, "out") in ties.sides
    ]
    groups = _groups_from(ties, producers)
    owner_counts = Counter(p for module in modules.values() for p in module.parameters(recurse=False))
    for group in groups:
        for member in group.members:
            name, spec, _ = member
            if spec not in ("in", "out"):  # the side is something else, such as an attribute that counts channels
                continue
            if isinstance(modules[name], _LAYERS):
                layers = group.readers if spec == "in" else group.producers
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
                parameter.copy_(noise / math.sqrt(parameter[0].numel()))  # by the fan-in, to keep the outputs' size
            else:  # a bias lies near 0, and anything else, such as a norm's weight, near 1
                parameter.copy_(noise * 0.1 + (0 if name.endswith("bias") else 1))
        for module in copied.modules():
            if isinstance(module, _BatchNorm):
                module.reset_running_stats()
    return copied
