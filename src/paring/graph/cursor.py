"""Running a traced model in pieces, so that what precedes a layer is computed once."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from paring.graph.calls import arguments, evaluating, flat_output, probe, same_output, without_tf32
from paring.graph.inputs import Inputs
from paring.graph.resolution import resize_of
from paring.graph.traces import module_of, trace

_BATCHES_AT_ONCE = 32  # that are handed to the mapper
Values = dict[fx.Node, Any]
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


def _may_write(model: nn.Module, node: fx.Node) -> bool:
    """Return whether the node may change a tensor in place. A function that is not torch's or Paring's may."""
    module = module_of(model, node)
    if module is not None:
        return any(getattr(inner, "inplace", False) for inner in module.modules())
    if node.op not in ("call_function", "call_method"):
        return False
    name = getattr(node.target, "__name__", str(node.target))
    home = getattr(node.target, "__module__", None) or "torch"
    if node.op == "call_function" and not home.startswith(("torch", "_operator", "builtins", "paring.")):
        return True
    return bool(name.endswith("_") or name == "setitem" or node.kwargs.get("inplace") or "out" in node.kwargs)


def _tensors(values: Values) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(list(values.values())) if isinstance(leaf, Tensor)]


def _copied(values: Values) -> Values:
    """Return a copy of the values, in which tensors that share memory still do."""
    tensors = _tensors(values)
    any_shared = len({tensor.untyped_storage().data_ptr() for tensor in tensors}) < len(tensors)
    memo: dict[int, Any] = {}

    def copy_tensor(tensor: Tensor) -> Tensor:
        return copy.deepcopy(tensor.detach(), memo) if any_shared else tensor.clone()

    return {node: tree_map_only(Tensor, copy_tensor, value) for node, value in values.items()}


class Cursor:
    """Holds, for each batch, the values that are live at one point of the graph.

    Where those would take more than `memory_mb`, it stays at an earlier point and recomputes from there.
    The caller sets the mode and switches gradients off. `mapper` goes over the batches, in threads if it likes.
    """

    def __init__(
        self, model: nn.Module, graph: fx.Graph, batches: Sequence[Inputs], memory_mb: float, mapper: Mapper = map
    ) -> None:
        self.model = model
        self.batches = batches
        self.mapper = mapper
        self.budget = memory_mb * 2**20
        self.nodes = list(graph.nodes)
        self.index = {node: position for position, node in enumerate(self.nodes)}
        self.last_use = {
            node: max((self.index[user] for user in node.users), default=position)
            for node, position in self.index.items()
        }
        self.interpreter = fx.Interpreter(model, graph=graph)
        self.inputs = graph.find_nodes(op="placeholder")
        self.position = max(self.index[node] for node in self.inputs) + 1
        self.stored: list[Values] = []
        """Empty while the cursor is at the model's inputs, which are not held."""
        self.last_write = max((i for node, i in self.index.items() if _may_write(model, node)), default=-1)

    def _held(self, batch: int) -> Values:
        """Return one batch's values at the cursor's position."""
        if self.stored:
            return self.stored[batch]
        return dict(zip(self.inputs, arguments(self.model, self.batches[batch], copy=False), strict=True))

    def _each(self, work: Callable[[int], Values], first: int = 0) -> Iterator[Values]:
        """Yield the result of `work` for each batch from number `first` on."""
        for start in range(first, len(self.batches), _BATCHES_AT_ONCE):
            yield from self.mapper(work, range(start, min(start + _BATCHES_AT_ONCE, len(self.batches))))

    def run(self, values: Values, start: int, stop: int, keep: Collection[fx.Node] = ()) -> Values:
        """Run nodes `start` to `stop` - 1 from `values`, which stay as they are. `keep` adds to the result."""
        interpreter = copy.copy(self.interpreter)
        env = interpreter.env = _copied(values) if start <= self.last_write else dict(values)
        kept = {node: values[node] for node in keep if node in values}
        for position, node in enumerate(self.nodes[start:stop], start):
            env[node] = interpreter.run_node(node)
            if node in keep:
                kept |= _copied({node: env[node]}) if position < self.last_write else {node: env[node]}
            for used in node.all_input_nodes:
                if self.last_use[used] == position:
                    del env[used]
        return {**env, **kept}

    def advance(self, stop: int) -> None:
        """Move to just before node `stop`, if the values there fit in the budget."""
        if stop <= self.position:
            return

        def move(batch: int) -> Values:
            return self.run(self._held(batch), self.position, stop)

        (first,) = self.mapper(move, [0])
        size = sum(tensor.nbytes for tensor in _tensors(first))
        if size * len(self.batches) <= self.budget:
            # Each batch's old values are replaced as soon as it has moved, so that both sets are never held.
            moved = self.stored or [first] * len(self.batches)
            moved[0] = first
            for batch, values in enumerate(self._each(move, 1), 1):
                moved[batch] = values
            self.stored = moved
            self.position = stop

    def values(self, stop: int, keep: Collection[fx.Node] = ()) -> Iterator[Values]:
        """Yield, for each batch, the values that are live just before node `stop`, and those of `keep`."""
        if stop <= self.position:
            return map(self._held, range(len(self.batches)))
        return self._each(lambda batch: self.run(self._held(batch), self.position, stop, keep))


def steppable_graph(model: nn.Module, example: Inputs) -> fx.Graph | None:
    """Return the model's graph in evaluation, if running that in pieces is the same as calling the model."""
    hooks = [hook for m in model.modules() for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())]
    if any(hook is not resize_of(model) for hook in hooks):
        return None  # a hook may carry a value from one piece to the next, which no cursor would hold
    try:
        with evaluating(model), without_tf32():
            graph = trace(model, example)
            cursor = Cursor(model, graph, [example], memory_mb=0)
            (values,) = cursor.values(len(cursor.nodes))
    except Exception:  # the forward is the user's code, and may have taken another path for proxies
        return None
    # Tracing turns `x += y` into `x = x + y`, which shows if x has another name.
    return graph if same_output(probe(model, example), flat_output(values[cursor.nodes[-1]])) else None
