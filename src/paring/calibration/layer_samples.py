"""What one layer of a partly pruned model is given, and what it should give back."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, fx, nn

from paring.graph.calls import copy_of
from paring.graph.cursor import Cursor, steppable_graph
from paring.graph.inputs import Inputs
from paring.graph.traces import kind_of, sole_consumer
from paring.graph.walker import Walker
from paring.layers.adoption import adopt
from paring.layers.compressed import per_row
from paring.layers.folds import find_pairs
from paring.layers.norm import has_tail, norm_scale

Sample = tuple[Tensor, Tensor]
"""A layer's input in the model as pruned so far, and the output that it should give."""


class Sampler:
    """Walks the dense and the pruned model side by side."""

    def __init__(
        self, model: nn.Module, batches: Sequence[Inputs], memory_mb: float, dense: nn.Module | None = None
    ) -> None:
        """Take a copy of `model` as the default `dense`. Another one has more layers, so the two share no graph."""
        self.model = model
        self.dense = copy_of(model) if dense is None else dense
        self.batches = batches
        self.pairs = find_pairs(model, batches[0])
        self.graph = steppable_graph(model, batches[0]) if dense is None else None
        self.walkers: list[Walker] = []
        if self.graph is not None:
            self.cursors = [Cursor(m, self.graph, batches, memory_mb / 2) for m in (model, self.dense)]

    def _shortcut(self, node: fx.Node) -> tuple[fx.Node, Tensor] | None:
        """Return the earlier tensor that this layer's output is added to, and the factor that undoes its norm."""
        factor = torch.ones(())
        end = node
        if node.target in self.pairs:
            norm: Any = self.model.get_submodule(self.pairs[str(node.target)])
            if has_tail(norm):
                return None
            scale = norm_scale(norm)
            # A channel that its norm all but switches off cannot make up for anything.
            factor = scale / (scale.square() + (0.1 * scale.abs().median()).square() + 1e-20)
            end = next(iter(node.users))
        user = sole_consumer(end)
        while user is not None and kind_of(self.model, user) == "identity":
            end = user
            user = sole_consumer(end)
        if user is None or kind_of(self.model, user) != "add" or len(user.all_input_nodes) != 2:
            return None
        return next(other for other in user.all_input_nodes if other is not end), factor

    def _walked(self, name: str) -> Iterator[Sample]:
        """Yield the layer's samples from the walkers, which work on any model but know of no shortcut."""
        if not self.walkers:
            self.walkers = [Walker(m, self.batches, adopt(m).values()) for m in (self.model, self.dense)]
        layer, dense = (model.get_submodule(name) for model in (self.model, self.dense))
        for ours, theirs in zip_longest(self.walkers[0].calls(layer), self.walkers[1].calls(dense)):
            if ours is not None and theirs is not None and ours.args[0].shape == theirs.args[0].shape:
                yield ours.args[0], dense(*theirs.args, **theirs.kwargs)

    def _traced(self, node: fx.Node) -> Iterator[Sample]:
        """Yield the samples of the layer at `node` from the cursors. The target makes up for its shortcut's drift."""
        index = self.cursors[0].index
        source = node.all_input_nodes[0]
        shortcut = self._shortcut(node)
        keep = [source, node] if shortcut is None else [source, node, shortcut[0]]
        for cursor in self.cursors:
            cursor.advance(index[node])
        stop = max(index[kept] for kept in keep) + 1
        for ours, dense in zip(*(cursor.values(stop, keep) for cursor in self.cursors), strict=True):
            target = dense[node]
            if shortcut is not None:
                added, factor = shortcut
                if getattr(dense[added], "shape", None) == target.shape:
                    drift = dense[added] - ours[added]
                    target = target + drift * per_row(factor.to(drift.device), drift[0])
            yield ours[source], target

    def samples(self, name: str) -> Iterator[Sample]:
        """Yield a sample for each call of the layer, in every batch."""
        nodes = [] if self.graph is None else self.graph.find_nodes(op="call_module", target=name)
        if len(nodes) == 1 and self.cursors[0].index[nodes[0]] >= self.cursors[0].position:
            return self._traced(nodes[0])
        return self._walked(name)
