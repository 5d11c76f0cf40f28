"""What each of torch's operators does to the channels of its operands.

Each channel has a label, which is a number from 1 up. Labels are "tied" if their channels must be removed together, and
"pinned" if their channels must stay where they are. A tensor's labels have a size of 1 on each axis along which they do
not vary, so those of a conv's output are [1, channels, 1, 1]. The module `ties` says more.

For example, if `a` has the labels [1, 2] and `b` has [3, 4], then `a + b` ties 1 to 3 and 2 to 4, and its result gets
[1, 2]. Concatenating the two along their channels ties nothing, and gives [1, 2, 3, 4].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from paring.graph.channels.ties import (
    FIXED_WIDTH,
    NO_CHANNEL,
    ReshapedChannels,
    Ties,
    along,
    varying_axes,
    without_repeats,
)
from paring.graph.modes import TorchFunction
from paring.graph.trees import tensor_list


class Source(NamedTuple):
    """A parameter or a buffer that a tensor was computed from, by its module's name and its own name there."""

    module: str
    tensor: str


FIXED = Source("", "fixed")
"""The source of a tensor whose width nothing can change, such as the model's input."""
_VIEWS = ("view", "_unsafe_view", "_reshape_alias")
_SPLITS = ("split", "split_with_sizes", "unsafe_split")
_MOVES = ("permute", "transpose", "t", "squeeze", "unsqueeze", "expand", "select", "unbind", "repeat", "unfold")
_REDUCTIONS = ("sum", "mean", "amax", "amin", "max", "min", "var", "std", "var_mean", "logsumexp", "argmax")
_SOFTMAXES = ("_softmax", "_log_softmax", "_safe_softmax")
_ONE_HEAD = "it is the one key or value head of all the queries"


def _axis_argument(args: Sequence[int], place: int, default: int = 0) -> int:
    """Return the axis that an operator is given at `place`. torch leaves out an argument that has its default."""
    return args[place] if len(args) > place else default


class OperatorTies(Ties):
    """Collects the ties that operators make, by giving labels to the results of each one.

    A tensor that has no labels has `sources` instead: the parameters and buffers that it was computed from, outside any
    layer. If the tensor later meets labelled channels, its sources must shrink with those channels.
    """

    def __init__(self) -> None:
        super().__init__()
        self.labels: Any = WeakIdKeyDictionary()  # for each tensor that has channels, their labels
        self.sources: Any = WeakIdKeyDictionary()  # for each other tensor, a set of `Source`
        self.shapes: dict[Source, torch.Size] = {}
        """The shape of each source."""
        self.tables: set[Source] = set()
        """The sources that are embeddings. An embedding may shrink only if it holds a bias for each head, as in T5."""

    def mark(self, tensor: Tensor, labels: Tensor | None) -> None:
        """Give a tensor its labels. If there are none, or only one for all its values, its width counts as fixed."""
        if labels is not None:
            labels = without_repeats(labels)
            if labels.numel() > 1:
                self.labels[tensor] = labels
                return
        self.pin(labels, "its channels are used as a whole")
        self.labels.pop(tensor, None)
        self.sources[tensor] = {FIXED}

    def _tie_sources(self, labels: Tensor, axis: int, other: Tensor) -> None:
        """Tie the sources of `other` to `labels` along `axis`, or pin the labels if a source cannot shrink.

        `other` is an operand that has no labels, but as many values along that axis as there are labels.
        """
        size = labels.shape[axis]
        # Attention scores are [batch, heads, queries, keys].
        varies_on_head_axis = labels.dim() == 4 and axis == 1 and varying_axes(labels) == [1]
        # `products` has the labels and the MACs of each matrix product outside a layer, such as an attention's.
        labels_are_heads = varies_on_head_axis and any(torch.isin(labels, heads).all() for heads, _ in self.products)
        for source in sorted(self.sources.get(other, ())):  # a set's order would vary from one process to the next
            if source in self.tables:  # an embedding can shrink only if it has one column for each attention head
                can_shrink = labels_are_heads and self.shapes[source][1] == size
            else:
                can_shrink = source != FIXED
            if not can_shrink:
                self.pin(labels, FIXED_WIDTH)
                continue
            axes = [index for index, length in enumerate(self.shapes[source]) if length == size]
            if axes:
                # The last axis of that size is taken for the channels. Its labels go by a name like "tensor bias 0".
                source_labels = self.labels_of(source.module, f"tensor {source.tensor} {axes[-1]}", size)
                self.tie(labels, along(source_labels, axis, labels.dim()))

    def aligned(self, name: str, operands: Sequence[Tensor], shape: Sequence[int]) -> Tensor | None:
        """Return the labels of a result of `shape`, if the operator works on each channel alone, as an addition does.

        The operands' labels are tied to each other, and to the sources of the operands that have no labels. `name` is
        the operator's name.
        """
        result: Tensor | None = None
        for x in operands:
            if x not in self.labels:
                continue
            added_axes = len(shape) - x.dim()  # broadcasting adds them in front
            labels = self.labels[x][(None,) * added_axes]  # each None adds an axis of size 1
            if added_axes < 0 or any(labels.shape[axis] != shape[axis] for axis in varying_axes(labels)):
                self.pin(labels, f"its channels pass through {name}, which cannot be followed")
            else:
                result = labels if result is None else self.tie(result, labels)
        if result is None:
            return None
        for x in operands:
            if x in self.labels:
                continue
            added_axes = len(shape) - x.dim()
            is_vector_of_norm = x.dim() == 1 and "norm" in name
            for axis in varying_axes(result):
                # A norm's vectors lie along the channels, wherever those are. Other operands broadcast from the end.
                operand_axis = 0 if is_vector_of_norm else axis - added_axes
                if operand_axis >= 0 and x.shape[operand_axis] == shape[axis]:
                    self._tie_sources(result, axis, x)
        return result

    def mix(self, labels: Tensor, axes: Sequence[int]) -> Tensor | None:
        """Return the labels that are left after a sum along `axes`.

        If the labels also vary along another axis, as in a sum within each head, the summed channels are tied together.
        Otherwise None is returned, and all the channels are recorded as mixed: they can be reordered, but removing one
        would change the others.
        """
        summed = [axis for axis in varying_axes(labels) if axis in {asked % labels.dim() for asked in axes}]
        if summed != varying_axes(labels):
            return self.collapse(labels, summed)
        self.mixed.append(labels)
        return None

    def _product(self, left: Tensor, right: Tensor, result: Tensor) -> Tensor | None:
        """Return the labels of a matrix product. The channels that it sums over are tied together."""
        remaining = []  # each labelled operand's labels, once the summed axis is collapsed
        for x, summed_axis, other in ((left, -1, right), (right, -2, left)):
            labels = self.labels.get(x)
            if labels is None:
                continue
            if labels.shape[summed_axis] > 1 and other not in self.labels:
                self.pin(labels, "its channels are multiplied by a matrix that is not a layer's")
            else:
                remaining.append(self.collapse(labels, [summed_axis]))
        if not remaining:
            return None
        first, last = remaining[0], remaining[-1]  # the same, if only one operand has labels
        self.products.append((first, result.numel() * left.shape[-1]))
        # In a batched product, the left operand may have a label for each head, and the right one a single shared head.
        if first.dim() == 3 and len(first) > len(last):
            self.pin(last, _ONE_HEAD)
            return first
        return self.tie(first, last)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, *masks: Tensor) -> Tensor | None:
        """Return the labels of a fused attention's result, which has one label for each head.

        The query, the key and the value are [..., heads, length, width of a head], so axis -3 has the heads.
        """
        heads = [self.collapse(self.labels[x], [-2, -1]) for x in (query, key, value) if x in self.labels]
        if not heads:
            return None
        first, *others = heads
        head_count = first.shape[-3]
        for labels in others:
            key_head_count = labels.shape[-3]  # of the key or of the value
            if key_head_count == 1 and head_count > 1:
                self.pin(labels, _ONE_HEAD)
            else:
                query_heads_per_key_head = max(head_count // key_head_count, 1)
                self.tie(first, labels.repeat_interleave(query_heads_per_key_head, -3))
        macs = query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        self.products.append((first, macs))
        for mask in masks:
            if head_count > 1 and mask.dim() > 2 and mask.shape[-3] == head_count:  # the mask has a slice for each head
                self._tie_sources(first, first.dim() - 3, mask)
        return first

    def _concatenated(self, parts: Sequence[Tensor], axis: int, result: Tensor) -> Tensor | None:
        """Return the labels of a concatenation. Along the channels, a part without labels gets `NO_CHANNEL`."""
        axis %= result.dim()
        parts = [x for x in parts if x.dim() == result.dim()]  # `cat` also accepts an empty vector, and skips it
        known = [self.labels[x] for x in parts if x in self.labels]
        # If the parts are joined along another axis than their channels, those are tied as they are in an addition.
        if not any(labels.shape[axis] > 1 for labels in known):
            return self.aligned("cat", parts, [1 if index == axis else n for index, n in enumerate(result.shape)])
        shapes = [labels.narrow(axis, 0, 1).shape for labels in known]  # each with a length of 1 along `axis`
        shape = torch.broadcast_shapes(*shapes)
        # Each part's labels get that common shape, but with the part's own length along `axis`.
        spread = [
            self.labels.get(x, torch.tensor(NO_CHANNEL)).expand(*shape[:axis], x.shape[axis], *shape[axis + 1 :])
            for x in parts
        ]
        return torch.cat(spread, axis)

    def _shuffled(self, name: str, labels: Tensor, factor: int) -> Tensor | None:
        """Return the labels after a shuffle. Channels that trade places with each other, or with pixels, are tied."""
        axis = 1 if name == "channel_shuffle" else labels.dim() - 3  # the others take [..., channels, height, width]
        if varying_axes(labels) != [axis]:
            self.pin(labels, f"its channels pass through {name} along another axis")
            return None
        if name == "pixel_unshuffle":
            moved = labels.repeat_interleave(factor**2)  # each channel becomes factor**2 channels
        elif name == "pixel_shuffle":  # each run of factor**2 channels becomes one channel
            moved = self.collapse(labels.reshape(-1, factor**2), [1])
        else:  # a channel shuffle interleaves `factor` groups, so the channels at the same place in each are tied
            moved = self.collapse(labels.reshape(factor, -1), [0]).repeat_interleave(factor)
        return along(moved, axis, labels.dim())

    def _moved(self, func: TorchFunction, name: str, args: Any, kwargs: Any) -> list[Tensor]:
        """Return the labels after an operator that only moves or selects values, by applying it to the labels too.

        If the operator splits the channels, each part must later lose the same share of its channels, which is recorded
        in `self.balanced`. If it takes a slice of the channels, the same holds for the slice and the whole tensor.
        """
        labels = self.labels[args[0]]
        parts = tensor_list(func(labels.expand_as(args[0]), *args[1:], **kwargs))
        moved = list(map(without_repeats, parts))
        if name in _SPLITS and labels.shape[_axis_argument(args, place=2)] > 1:  # it splits along the channels
            self.balanced.append(moved)
        elif name == "slice":
            axis = _axis_argument(args, place=1)
            if labels.shape[axis] > max(parts[0].shape[axis], 1):  # the slice leaves some channels out
                self.balanced.append([labels, *moved])
        return moved

    def _reduced(self, labels: Tensor, later_args: Any, result: Tensor) -> Tensor | None:
        """Return the labels after a reduction.

        `later_args` are the operator's arguments from its axes on. If they name no axis, all axes are reduced.
        """
        # The test of the exact type keeps a flag from being taken for an axis, since a bool is an int too.
        axes = [axis for axis in tree_leaves(later_args[:1]) if type(axis) is int] or list(range(labels.dim()))
        remaining = self.mix(labels, axes)
        # Unless the reduction has kept its axes (`keepdim`), the labels lose them too.
        return remaining if remaining is None or result.dim() == labels.dim() else remaining.squeeze(axes)

    def _follow(self, func: TorchFunction, name: str, args: Any, kwargs: Any, results: list[Tensor]) -> list[Any]:
        """Return the labels for the results of an operator that has a labelled operand.

        The list is in the order of `results`, and may be shorter: later results get no labels. An operator that has no
        case here is assumed to work on each channel alone.
        """
        x = args[0]
        result = results[0]
        operands = tensor_list((args, kwargs))
        if name == "cat":
            return [self._concatenated(x, _axis_argument(args, place=1), result)]
        if name == "stack":
            labels = self.aligned(name, x, x[0].shape)
            return [None if labels is None else labels.unsqueeze(_axis_argument(args, place=1))]
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            return [self._product(operands[-2], operands[-1], result)]  # any added term comes first
        if name.startswith("_scaled_dot_product"):
            return [self._attention(*operands)]
        if name.startswith("new_"):  # such as `new_zeros`, which takes no values from its operand
            self.sources[result] = set()
            return []
        if isinstance(x, Tensor) and x in self.labels:
            x_labels = self.labels[x]
            if name in _VIEWS and result.dtype == x.dtype:  # a change of the shape, and not of the type
                viewed = without_repeats(x_labels.expand_as(x).reshape(result.shape))
                if len(varying_axes(viewed)) > 1:  # the channels now span several axes, such as heads and their width
                    self.reshaped.append(ReshapedChannels(viewed))
                return [viewed]
            if name in (*_SPLITS, *_MOVES, "slice"):
                return self._moved(func, name, args, kwargs)
            if name in ("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"):
                return [self._shuffled(name, x_labels, args[1])]
            if name == "glu":
                values, gates = x_labels.expand_as(x).chunk(2, _axis_argument(args, place=1, default=-1))
                return [self.tie(values, gates)]
            if name in _REDUCTIONS and len(operands) == 1:  # with two tensors, `max` and `min` are elementwise
                return [self._reduced(x_labels, args[1:], result)] * len(results)
            if name == "linalg_vector_norm":  # its arguments are the tensor, the norm's order, and then the axes
                return [self._reduced(x_labels, args[2:], result)]
            if name in _SOFTMAXES or "layer_norm" in name or "rms_norm" in name:
                # The second argument is a softmax's axis, or the shape of the last axes that a norm works on.
                self.mix(x_labels, [args[1]] if name in _SOFTMAXES else range(-len(args[1]), 0))
                within_heads = len(varying_axes(x_labels)) > 1  # all heads then share the norm's weight
                # The operator's name is left out, so that `aligned` broadcasts the norm's vectors from the last axis.
                return [self.aligned("", [x] if within_heads else operands, result.shape)]
            if "convolution" in name:
                self.pin(x_labels, "its channels enter a conv that is not a layer")
                return [None]
        return [self.aligned(name, operands, result.shape)]

    def _concatenated_vectors(self, parts: list[Tensor]) -> Tensor | None:
        """Return labels for a concatenation of vector parameters, such as BEiT's biases for queries, keys and values.

        Return None unless each part has exactly one source, and the same shape as that source.
        """
        vectors = []
        for x in parts:
            sources = self.sources.get(x, ())
            if len(sources) != 1 or x.dim() != 1:
                return None
            (source,) = sources
            if self.shapes.get(source) != x.shape:
                return None
            vectors.append(source)
        return torch.cat([self.labels_of(v.module, f"tensor {v.tensor} 0", self.shapes[v][0]) for v in vectors])

    def apply(self, func: TorchFunction, args: Any, kwargs: Any, output: Any) -> None:
        """Give labels or sources to the results of one operator."""
        name = func.__name__.partition(".")[0]  # "add" for the overload "add.Tensor"
        results = tensor_list(output)
        operands = tensor_list((args, kwargs))
        if results and results[0].numel() and any(x in self.labels for x in operands):
            for result, labels in zip(results, self._follow(func, name, args, kwargs, results), strict=False):
                self.mark(result, labels)
            return
        if name == "cat":
            labels = self._concatenated_vectors(operands)
            if labels is not None:
                self.mark(results[0], labels)
                return
        sources: set[Source] = set()
        for x in operands:
            # An operand has labels here only if the operator gives no tensor, or an empty one.
            self.pin(self.labels.get(x), f"its channels end in {name}")
            if not name.startswith("new_"):
                sources.update(self.sources.get(x, ()))
        for result in results:
            self.sources[result] = {FIXED} if FIXED in sources else sources
