"""What a forward pass shows about channels: which go together, which must stay, and which must stay equal in number.

Each channel of each side of a module, such as its inputs or its outputs, has a label, which is a number from 1 up. The
label 0 marks values that belong to no channel. Labels are "tied" if their channels must be removed together, and
"pinned" if their channels must stay where they are. A "class" is a set of labels that are all tied to each other.

For example, if one conv has the output labels [1, 2] and another has [3, 4], adding their outputs ties 1 to 3 and 2 to
4. The classes are then {1, 3} and {2, 4}.

A tensor of labels has as many dimensions as the tensor that it describes, with a size of 1 on each axis along which the
labels do not vary. So the labels of a conv's output are [1, channels, 1, 1].
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

NO_CHANNEL = 0
"""The label of values that belong to no channel. It is never tied, so it is also a class of its own."""
FIXED_WIDTH = "its channels are tied to a tensor of a fixed width"


class Side(NamedTuple):
    """Something in one module that has channels or counts them, such as its inputs or its outputs."""

    name: str  # the module's name in the model
    spec: str  # which of its sides: "in", "out", "number num_heads", or another of those that `edits.py` lists


SideLabels = dict[Side, Tensor]
"""The labels of each side's channels."""


@dataclass
class ReshapedChannels:
    """The labels of a channel axis that a view has split into several axes, such as heads and their width.

    Only one of those axes can shrink.
    """

    labels: Tensor
    inferred_axis: int | None = None
    """The axis that the forward left to be inferred, with -1."""


def varying_axes(labels: Tensor) -> list[int]:
    """Return the axes along which the labels may vary: those longer than 1."""
    return [axis for axis, size in enumerate(labels.shape) if size > 1]


def along(labels: Tensor, axis: int, rank: int) -> Tensor:
    """Return the labels shaped for a tensor of `rank` dimensions, whose channels lie along `axis`."""
    shape = [1] * rank
    shape[axis] = -1
    return labels.reshape(shape)


def without_repeats(labels: Tensor) -> Tensor:
    """Return the labels with a size of 1 on each axis along which they are all the same."""
    for axis in varying_axes(labels):
        # A stride of 0 means that the axis was broadcast, so its labels need no comparing.
        if not labels.stride(axis) or (labels == labels.narrow(axis, 0, 1)).all():
            labels = labels.narrow(axis, 0, 1)
    return labels.contiguous()


class Ties:
    """Hands out labels, and collects what constrains them."""

    def __init__(self) -> None:
        self.count = 1
        """The number of labels so far, counting the label 0. It is also the next label to hand out."""
        self.sides: SideLabels = {}
        self.pairs = [torch.zeros(2, 0).long()]
        """Each is [2, pairs]: labels whose channels go or stay together."""
        self.pinned: list[tuple[Tensor, str]] = []
        """The labels of channels that can be neither removed nor reordered, and the reason."""
        self.mixed: list[Tensor] = []
        """The labels of channels that can be reordered, but whose removal would change the others."""
        self.balanced: list[list[Tensor]] = []
        """Each entry has the labels of several chunks of channels, such as a conv's groups, that must shrink alike."""
        self.reshaped: list[ReshapedChannels] = []
        self.sizes: list[tuple[Side, Tensor, int]] = []
        """The sizes in the forward that count channels, such as the `num_heads` that it passes to `view`.

        Each entry is the side that stands for the size, a tensor's labels, and the axis whose length the size gives.
        """
        self.products: list[tuple[Tensor, int]] = []
        """For each matrix product that belongs to no layer, the labels that it shrinks with, and its multiply-adds."""

    def labels_of(self, name: str, spec: str, width: int) -> Tensor:
        """Return the labels of one side of a module. The first call makes them."""
        side = Side(name, spec)
        if side not in self.sides:
            self.sides[side] = torch.arange(self.count, self.count + width)
            self.count += width
        return self.sides[side]

    def pin(self, labels: Tensor | None, reason: str) -> None:
        """Record that these channels can be neither removed nor reordered."""
        if labels is not None:
            self.pinned.append((labels, reason))

    def tie(self, first: Tensor, second: Tensor) -> Tensor:
        """Tie each label in `first` to the label at the same place in `second`.

        A label that meets `NO_CHANNEL` is pinned instead. The two tensors are broadcast against each other. Return
        `first` in that common shape.
        """
        pair = torch.stack(torch.broadcast_tensors(first, second))
        flat = pair.flatten(1)
        both_are_channels = (flat != NO_CHANNEL).all(0)
        self.pairs.append(flat[:, both_are_channels])
        if not both_are_channels.all():
            self.pin(flat[:, ~both_are_channels], FIXED_WIDTH)
        return pair[0]

    def collapse(self, labels: Tensor, axes: list[int]) -> Tensor:
        """Tie all the labels that lie along `axes`, and return one for each such set."""
        for axis in axes:
            if labels.shape[axis] > 1:
                labels = self.tie(labels.narrow(axis, 0, 1), labels).narrow(axis, 0, 1)
        return labels

    def _classes(self) -> Tensor:
        """Return, for each label, the lowest one that it is tied to. This is union-find on all the pairs at once."""
        lowest = torch.arange(self.count)
        pairs = torch.cat(self.pairs, 1)
        while True:
            left, right = lowest[pairs]
            if left.equal(right):
                return lowest
            # For each pair, point the higher of the two classes at the lower. Then follow such pointers to their ends.
            lowest.scatter_reduce_(0, left.maximum(right), left.minimum(right), "amin")
            while not lowest[lowest].equal(lowest):
                lowest = lowest[lowest]

    def resolve(self) -> Tensor:
        """Return the class of each label, as the lowest label in that class.

        First, channels that a view has split into several axes are left with one axis that can shrink, by tying their
        labels along the others. That axis is the one which the forward left to be inferred, or else the longest.
        """
        classes = self._classes()
        for view in self.reshaped:
            axes = varying_axes(without_repeats(classes[view.labels]))
            if len(axes) > 1:
                longest = max(axes, key=lambda axis: view.labels.shape[axis])
                shrinking = view.inferred_axis if view.inferred_axis in axes else longest
                self.collapse(view.labels, [axis for axis in axes if axis != shrinking])
                classes = self._classes()
        return classes
