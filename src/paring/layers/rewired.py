"""A forward pass that runs the model's traced graph with quantizers on its tensors."""

import copy
import inspect
import operator
from collections.abc import Callable, Sequence
from itertools import groupby
from types import CodeType
from typing import Any

from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from paring.errors import ParingError
from paring.graph.calls import in_mode
from paring.graph.hooks import has_hooks, run_hooks, run_pre_hooks
from paring.graph.inputs import by_name, signature_of
from paring.graph.traces import UntraceableError, first_input, is_leaf, optional_arguments, trace, unusual_arguments
from paring.graph.trees import Call
from paring.graph.writes import follow_writes
from paring.layers.norm import open_tails
from paring.layers.recipe import Placement


def _compiled(graph: fx.Graph) -> Callable[..., Any]:
    code = graph.python_code("self")
    namespace = dict(code.globals)
    exec(code.src, namespace)  # generated just above from the live model, as fx.GraphModule does
    forward: Callable[..., Any] = namespace["forward"]
    return forward


def _checkpoint_again(graph: fx.Graph, nodes: list[fx.Node]) -> None:
    """Move `nodes`, which the forward ran under `torch.utils.checkpoint`, into a function that runs under it."""
    inner, taken = fx.Graph(), list[fx.Node]()
    made: dict[fx.Node, fx.Node] = {}

    def inside(node: fx.Node) -> fx.Node:
        if node not in made:
            with inner.inserting_before():
                made[node] = inner.placeholder(f"given{len(taken)}")
            taken.insert(0, node)
        return made[node]

    with graph.inserting_before(nodes[0]):
        for node in nodes:
            if node.op in ("call_module", "get_attr"):
                made[node] = inside(graph.create_node("get_attr", str(node.target)))
            if node.op == "call_module":
                args, kwargs = fx.map_arg((node.args, node.kwargs), inside)
                made[node] = inner.call_method("__call__", (made[node], *args), kwargs)
            elif node.op != "get_attr":
                made[node] = inner.node_copy(node, inside)
        results = [node for node in nodes if not set(node.users) <= set(nodes)]
        inner.output(tuple(made[node] for node in results))
        region = _compiled(inner)

        def checkpointed(*given: Any) -> Any:
            return checkpoint(region, None, *given, use_reentrant=False)

        whole = graph.call_function(checkpointed, tuple(taken))
        for index, node in enumerate(results):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (whole, index)))
    for node in reversed(nodes):
        graph.erase_node(node)


def _with_hooks(module: nn.Module, quantizer: nn.Module, x: Any) -> Any:
    args, kwargs = run_pre_hooks(module, (x,), {})
    return run_hooks(module, args, kwargs, quantizer(*args))


def _keep_hooks(graph: fx.Graph, activation: str, node: fx.Node) -> None:
    """Call the hooks of an activation around the quantizer at `node`, which computes it in its place."""
    with graph.inserting_before(node):
        modules = [graph.create_node("get_attr", path) for path in (activation, str(node.target))]
    for added in modules:
        added.meta["checkpoint"] = node.meta.get("checkpoint")
    node.op, node.target, node.args = "call_function", _with_hooks, (*modules, *node.args)


def _rewired(model: nn.Module, plan: Placement) -> Callable[..., Any]:
    # A plan of format 1 may name nodes of a hook that changes its block's output.
    for hooks in ("call", "inline"):
        graph = follow_writes(model, trace(model, hooks=hooks), strict=False)
        nodes = {
            node.meta.get("key"): node for node in (open_tails(model, graph) if plan.get("opened") else graph).nodes
        }
        if nodes.keys() >= {*plan["tensors"], *plan["restated"]}:
            break
    else:
        raise UntraceableError("it takes another path in training than in evaluation")
    placeholders = graph.find_nodes(op="placeholder")

    def follow(node: fx.Node, make: Callable[[], fx.Node]) -> fx.Node:
        with graph.inserting_after(placeholders[-1] if node.op == "placeholder" else node):
            after = make()
        after.meta["checkpoint"] = node.meta.get("checkpoint")
        node.replace_all_uses_with(after, lambda user: user is not after)
        return after

    for key, path in plan["restated"].items():
        with graph.inserting_before(nodes[key]):
            quantizer = graph.create_node("get_attr", path)
        quantizer.meta["checkpoint"] = nodes[key].meta.get("checkpoint")
        follow(nodes[key], lambda: graph.call_method("restate", (quantizer, nodes[key])))  # noqa: B023
    for key, path in plan["tensors"].items():
        node = nodes[key]
        after = follow(node, lambda: graph.call_module(path, (node,)))  # noqa: B023
        if plan["quantizers"][path]["ceiling"] is not None or "function" in plan["quantizers"][path]:
            after.args = (first_input(node),)
            if node.op == "call_module" and has_hooks(model.get_submodule(str(node.target))):
                _keep_hooks(graph, str(node.target), after)
            graph.erase_node(node)
    for node in graph.nodes:
        if node.op == "call_module" and node.target in plan["fed"]:
            node.update_kwarg("quantized", True)
    for region, members in groupby(list(graph.nodes), lambda node: node.meta.get("checkpoint")):
        if region is not None:
            _checkpoint_again(graph, list(members))
    return _compiled(graph)


class RewiredForward:
    """Set as `model.forward`, so the model keeps its class, attributes and parameter names.

    Tracing fixes the value of `self.training`, so there is one graph for each combination of modes in use, and of the
    blocks and activations that have hooks.
    """

    activations: Sequence[nn.Module] = ()  # which a pickle of format 1 lacks

    def __init__(self, model: nn.Module, plan: Placement) -> None:
        self.model, self.plan = model, plan
        self.containers = [module for module in model.modules() if not is_leaf(module)]
        self.activations = [m for m in model.modules() if type(m).__module__ == nn.ReLU.__module__]
        parameters = inspect.signature(type(model).forward).parameters
        self.required = len(parameters) - 1 - len(optional_arguments(model))
        self.graphs: dict[tuple[bool, ...], Callable[..., Any]] = {}
        for training in (True, False):
            with in_mode(model, training=training):
                self._current()

    def _current(self) -> Callable[..., Any]:
        modes = tuple([module.training for module in self.containers])
        hooked = [(bool(m._forward_pre_hooks), bool(m._forward_hooks)) for m in self.containers[1:]]
        modes += (*(flag for flags in hooked for flag in flags), *map(has_hooks, self.activations))
        if modes not in self.graphs:
            self.graphs[modes] = _rewired(self.model, self.plan)
        return self.graphs[modes]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != self.required:
            if unusual := unusual_arguments(self.model, args, kwargs):
                raise ParingError(
                    f"this model was quantized for calls without {unusual[0]}; "
                    "give quantize an example_input that has it, or placement='inputs'"
                )
            given, parameters = by_name(self.model, Call(*args, **kwargs)), signature_of(self.model).parameters
            args = tuple(given.get(name, parameter.default) for name, parameter in parameters.items())
        return self._current()(self.model, *args)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` names a forward by its code."""
        return RewiredForward.__call__.__code__

    def __deepcopy__(self, memo: dict[int, Any]) -> "RewiredForward":
        twin = memo[id(self)] = object.__new__(RewiredForward)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "graphs": {}}  # generated code cannot be pickled, and is made again on use
