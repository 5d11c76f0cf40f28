"""What each of torch's operators does to the channels of its operands."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from paring.graph.channels.ties import FIXED_WIDTH, Grid, Side, Ties, squeezed, varying

FIXED = Side("", "fixed")
"""The source of a tensor whose width nothing can change, such as the model's input."""
_VIEWS = ("view", "_unsafe_view", "_reshape_alias")
_SPLITS = ("split", "split_with_sizes", "unsafe_split")
_MOVES = ("permute", "transpose", "t", "squeeze", "unsqueeze", "expand", "select", "unbind", "repeat", "unfold")
_REDUCTIONS = ("sum", "mean", "amax", "amin", "max", "min", "var", "std", "var_mean", "logsumexp", "argmax")
_SOFTMAXES = ("_softmax", "_log_softmax", "_safe_softmax")
_ONE_HEAD = "it is the one key or value head of all the queries"
_MIXED = "its channels are normalised or summed together, so removing one would change the others"


class Operators:
    """Gives each result its labels. A tensor without any has sources: the bare parameters that it was made from."""

    def __init__(self, ties: Ties) -> None:
        self.ties = ties
        self.labels: Any = WeakIdKeyDictionary()
        self.sources: Any = WeakIdKeyDictionary()
        self.shapes: dict[Side, torch.Size] = {}
        """Of each source, whose `side` is its name in its module."""
        self.tables: dict[Side, int] = {}
        """The width of each embedding. One may shrink where it holds a bias for each head, as in T5."""

    def mark(self, tensor: Tensor, labels: Tensor | None) -> None:
        if labels is not None and (labels := squeezed(labels)).numel() > 1:
            self.labels[tensor] = labels
            return
        self.ties.pin(labels, "its channels are used as a whole")
        self.labels.pop(tensor, None)
        self.sources[tensor] = {FIXED}

    def whole(self, tensor: Tensor) -> Tensor:
        labels: Tensor = self.labels[tensor].expand(tensor.shape)
        return labels

    def holds_heads(self, labels: Tensor) -> bool:
        return any(torch.isin(labels, heads).all() for heads, _ in self.ties.products)

    def meet(self, labels: Tensor, axis: int, other: Tensor) -> None:
        """`other`, which has no labels, is as long as `axis`, so its sources must shrink with it."""
        size = labels.shape[axis]
        of_heads = labels.dim() == 4 and varying(labels) == [axis] == [1] and self.holds_heads(labels)
        for source in self.sources.get(other, ()):
            if of_heads and self.tables.get(source) == size:
                own = self.ties.labels_of(source.name, "tensor weight 1", size)
                self.ties.tie(labels, own.reshape(-1, 1, 1))
            elif source == FIXED or source in self.tables:
                self.ties.pin(labels, FIXED_WIDTH)
            elif axes := [index for index, length in enumerate(self.shapes[source]) if length == size]:
                own = self.ties.labels_of(source.name, f"tensor {source.side} {axes[-1]}", size)
                self.ties.tie(labels, own.reshape([-1 if index == axis else 1 for index in range(labels.dim())]))

    def aligned(self, name: str, operands: Sequence[Tensor], shape: Sequence[int]) -> Tensor | None:
        """The labels of a result of `shape`, each of whose channels comes from that channel of the operands."""
        result = None
        for x in (x for x in operands if x in self.labels):
            labels = self.labels[x]
            labels = labels.reshape([1] * (len(shape) - x.dim()) + list(labels.shape))
            if x.dim() > len(shape) or any(labels.shape[axis] != shape[axis] for axis in varying(labels)):
                self.ties.pin(labels, f"its channels pass through {name}, which cannot be followed")
            else:
                result = labels if result is None else self.ties.tie(result, labels)
        if result is not None:
            for x, axis in ((x, axis) for x in operands if x not in self.labels for axis in varying(result)):
                place = 0 if x.dim() == 1 and "norm" in name else axis - len(shape) + x.dim()
                if place >= 0 and x.shape[place] == shape[axis]:
                    self.meet(result, axis, x)
        return result

    def mix(self, labels: Tensor, axes: Sequence[int]) -> Tensor | None:
        """The labels that are left after a sum along `axes`. A sum within each head ties that head's channels."""
        summed = [axis for axis in varying(labels) if axis in {axis % labels.dim() for axis in axes}]
        if summed != varying(labels):
            return self.ties.collapse(labels, summed)
        self.ties.mixed.append((labels.flatten(), _MIXED))
        return None

    def _product(self, left: Tensor, right: Tensor, result: Tensor) -> Tensor | None:
        sides = []
        for x, axis, other in ((left, -1, right), (right, -2, left)):
            if x in self.labels and self.labels[x].shape[axis] > 1 and other not in self.labels:
                self.ties.pin(self.labels[x], "its channels are multiplied by a matrix that is not a layer's")
            elif x in self.labels:
                sides.append(self.ties.collapse(self.labels[x], [axis]))
                if len(sides) == 1:
                    self.ties.products.append((sides[0].flatten(), result.numel() * left.shape[-1]))
        if len(sides) == 2 and sides[0].dim() == 3 and sides[0].shape[0] > sides[1].shape[0]:
            self.ties.pin(sides.pop(), _ONE_HEAD)
        return self.ties.tie(*sides) if len(sides) == 2 else sides[0] if sides else None

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, masks: Sequence[Tensor]) -> Tensor | None:
        heads = [self.ties.collapse(self.labels[x], [-2, -1]) for x in (query, key, value) if x in self.labels]
        for labels in heads[1:]:  # fewer key heads serve several query heads each
            if heads[0].shape[-3] > labels.shape[-3] == 1:
                self.ties.pin(labels, _ONE_HEAD)
            else:
                self.ties.tie(heads[0], labels.repeat_interleave(max(heads[0].shape[-3] // labels.shape[-3], 1), -3))
        macs = query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        self.ties.products.extend((labels.flatten(), macs) for labels in heads[:1])
        for mask in (m for m in masks if heads and m.dim() > 2 and m.shape[-3] == heads[0].shape[-3] > 1):
            self.meet(heads[0], heads[0].dim() - 3, mask)
        return heads[0] if heads else None

    def _joined(self, parts: Sequence[Tensor], axis: int, result: Tensor) -> Tensor | None:
        axis, parts = axis % result.dim(), [x for x in parts if x.dim() == result.dim()]
        known = [self.labels[x] for x in parts if x in self.labels]
        if not any(labels.shape[axis] > 1 for labels in known):
            return self.aligned("cat", parts, [1 if index == axis else n for index, n in enumerate(result.shape)])
        shape = list(torch.broadcast_shapes(*(labels.narrow(axis, 0, 1).shape for labels in known)))
        spread = [
            self.labels.get(x, torch.tensor(0)).expand(*shape[:axis], x.shape[axis], *shape[axis + 1 :]) for x in parts
        ]
        return torch.cat(spread, axis)

    def _shuffled(self, name: str, x: Tensor, factor: int, result: Tensor) -> Tensor | None:
        """Channels that trade places with each other, or with pixels, go in matching sets."""
        labels: Tensor = self.labels[x]
        axis = 1 if name == "channel_shuffle" else x.dim() - 3
        if varying(labels) != [axis]:
            self.ties.pin(labels, f"its channels pass through {name} along another axis")
            return None
        if name == "pixel_unshuffle":
            moved = labels.flatten().repeat_interleave(factor**2)
        elif name == "pixel_shuffle":
            moved = self.ties.collapse(labels.reshape(-1, factor**2), [1])
        else:
            moved = self.ties.collapse(labels.reshape(factor, -1), [0]).flatten().repeat_interleave(factor)
        return moved.reshape([-1 if index == axis else 1 for index in range(result.dim())])

    def _moved(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any, results: list[Tensor]) -> Any:
        x = args[0]
        if name in _VIEWS:
            labels = squeezed(self.whole(x).reshape(results[0].shape))
            self.ties.grids.extend([Grid(labels)] * (len(varying(labels)) > 1))
            return [labels]
        moved = [squeezed(part) for part in tree_leaves(func(self.whole(x), *args[1:], **kwargs))]
        axis = args[2] if name in _SPLITS and len(args) > 2 else args[1] if name == "slice" and len(args) > 1 else 0
        if name in _SPLITS and self.labels[x].shape[axis] > 1:
            self.ties.parts.append(moved)
        elif name == "slice" and self.labels[x].shape[axis] > max(results[0].shape[axis], 1):
            self.ties.parts.append([self.labels[x], moved[0]])
        return moved

    def _follow(self, func: Callable[..., Any], args: Any, kwargs: Any, results: list[Tensor]) -> Sequence[Any]:
        name, x, result = func.__name__.partition(".")[0], args[0], results[0]
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name == "cat":
            return [self._joined(x, args[1] if len(args) > 1 else 0, result)]
        if name == "stack":
            axis = (args[1] if len(args) > 1 else 0) % result.dim()
            labels = self.aligned(name, x, x[0].shape)
            return [None if labels is None else labels.unsqueeze(axis)]
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            return [self._product(operands[-2], operands[-1], result)]
        if name.startswith("_scaled_dot_product"):
            return [self._attention(operands[0], operands[1], operands[2], operands[3:])]
        if name.startswith("new_"):
            self.sources[result] = set()
            return []
        if isinstance(x, Tensor) and x in self.labels:
            if name in (*_VIEWS, *_SPLITS, *_MOVES, "slice") and result.dtype == x.dtype:
                return self._moved(func, name, args, kwargs, results)  # type: ignore[no-any-return]
            if name in ("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"):
                return [self._shuffled(name, x, args[1], result)]
            if name == "glu":
                self.ties.tie(*(halves := self.whole(x).chunk(2, args[1] if len(args) > 1 else -1)))
                return halves[:1]
            if (name in _REDUCTIONS and len(operands) == 1) or name == "linalg_vector_norm":
                given = args[1 + (name == "linalg_vector_norm") :]
                axes = [axis % x.dim() for axis in tree_leaves(given[:1]) if type(axis) is int] or list(range(x.dim()))
                left = self.mix(self.labels[x], axes)
                return [left if left is None or result.dim() == x.dim() else left.squeeze(axes)] * len(results)
            if name in _SOFTMAXES or "layer_norm" in name or "rms_norm" in name:
                self.mix(self.labels[x], [args[1]] if name in _SOFTMAXES else range(-len(args[1]), 0))
                within = len(varying(self.labels[x])) > 1  # its weight is then shared by all heads
                return [self.aligned("", [x] if within else operands, result.shape)]
            if "convolution" in name:
                self.ties.pin(self.labels[x], "its channels enter a conv that is not a layer")
                return [None]
        return [self.aligned(name, operands, result.shape)]

    def _of_vectors(self, parts: list[Tensor]) -> Tensor | None:
        """Label bare vectors that are joined, as BEiT's biases for queries, keys and values are."""
        owners = [self.sources.get(x, ()) for x in parts]
        if any(
            len(own) != 1 or [self.shapes.get(*own)] != [x.shape] or x.dim() != 1
            for own, x in zip(owners, parts, strict=True)
        ):
            return None
        return torch.cat([self.ties.labels_of(s.name, f"tensor {s.side} 0", self.shapes[s][0]) for (s,) in owners])

    def apply(self, func: Callable[..., Any], args: Any, kwargs: Any, output: Any) -> None:
        results = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if results and results[0].numel() and any(x in self.labels for x in operands):
            for result, labels in zip(results, self._follow(func, args, kwargs, results), strict=False):
                self.mark(result, labels)
            return
        if func.__name__.startswith("cat.") and (labels := self._of_vectors(operands)) is not None:
            return self.mark(results[0], labels)
        sources = set() if func.__name__.startswith("new_") else {s for x in operands for s in self.sources.get(x, ())}
        for x in operands:
            self.ties.pin(self.labels.get(x), f"its channels end in {func.__name__.partition('.')[0]}")
        for result in results:
            self.sources[result] = {FIXED} if FIXED in sources else sources
