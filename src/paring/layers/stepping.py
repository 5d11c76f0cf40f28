"""Running a traced model in pieces, so that what precedes a layer is computed once."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from paring.layers.norm import FoldedBatchNorm
from paring.layers.running import Inputs, arguments
from paring.layers.tracing import first_input, kind_of, module_of

Values = dict[fx.Node, Any]
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


class Cursor:
    """Holds, for each batch, the values that are live at one point of the graph.

    Where those would take more than `memory_mb`, it stays at an earlier point and recomputes from there.
    The caller sets the mode and switches gradients off. `mapper` goes over the batches, in threads if it likes.
    """

    def __init__(
        self, model: nn.Module, graph: fx.Graph, batches: Sequence[Inputs], memory_mb: float, mapper: Mapper = map
    ) -> None:
        self.model, self.nodes, self.budget, self.mapper = model, list(graph.nodes), memory_mb * 2**20, mapper
        self.index = {node: position for position, node in enumerate(self.nodes)}
        self.last_use = {n: max((self.index[user] for user in n.users), default=i) for n, i in self.index.items()}
        self.interpreter = fx.Interpreter(model, graph=graph)
        inputs = graph.find_nodes(op="placeholder")
        self.position = max(self.index[node] for node in inputs) + 1
        defaults = {node: node.args[0] for node in inputs if node.args}
        self.stored: list[Values] = [
            {**defaults, **dict(zip(inputs, arguments(model, batch), strict=False))} for batch in batches
        ]
        self.overwritten = {source for node in self.nodes for source in self._overwrites(node)}

    def _overwrites(self, node: fx.Node) -> Iterator[fx.Node]:
        """The values that `node` may write to: its first input, and those that this is a view of."""
        module, name = module_of(self.model, node), getattr(node.target, "__name__", str(node.target))
        in_place = node.kwargs.get("inplace") or name.endswith("_") or name in ("setitem", "iadd", "imul")
        if in_place or (module is not None and any(getattr(m, "inplace", False) for m in module.modules())):
            source = first_input(node)
            while source is not None:
                yield source
                folded = isinstance(module_of(self.model, source), FoldedBatchNorm)
                viewed = folded or kind_of(self.model, source) in ("identity", "move")
                source = first_input(source) if viewed else None

    def run(self, values: Values, start: int, stop: int, keep: Collection[fx.Node] = ()) -> Values:
        """Run nodes `start` to `stop` - 1 from `values`, which stay as they are. `keep` adds to the result."""

        def guard(node: fx.Node, value: Any) -> Any:
            return tree_map_only(Tensor, Tensor.clone, value) if node in self.overwritten else value

        interpreter = copy.copy(self.interpreter)
        env = interpreter.env = {node: guard(node, value) for node, value in values.items()}
        kept = {node: values[node] for node in keep if node in values}
        for position, node in enumerate(self.nodes[start:stop], start):
            env[node] = interpreter.run_node(node)
            if node in keep:
                kept[node] = guard(node, env[node])
            for used in node.all_input_nodes:
                if self.last_use[used] == position:
                    del env[used]
        return {**env, **kept}

    def advance(self, stop: int) -> None:
        """Move to just before node `stop`, if the values there fit in the budget."""
        if stop <= self.position:
            return

        def move(batch: int) -> None:
            self.stored[batch] = self.run(self.stored[batch], self.position, stop)

        (first,) = self.mapper(lambda stored: self.run(stored, self.position, stop), self.stored[:1])
        size = sum(leaf.nbytes for leaf in tree_leaves(list(first.values())) if isinstance(leaf, Tensor))
        if size * len(self.stored) <= self.budget:
            self.stored[0] = first
            list(self.mapper(move, range(1, len(self.stored))))
            self.position = stop

    def values(self, stop: int, keep: Collection[fx.Node] = ()) -> Iterator[Values]:
        """For each batch, the values live just before node `stop`."""
        if stop <= self.position:
            return iter(self.stored)
        return iter(self.mapper(lambda stored: self.run(stored, self.position, stop, keep), self.stored))
