"""A forward pass that runs the model's traced graph with quantizers on its tensors.

A plan (`Placement`) says where the quantizers go. It names each tensor by a key, which its node in the graph carries,
and each quantizer by its path in the model.
"""

import copy
import operator
from collections.abc import Sequence
from itertools import groupby
from types import CodeType
from typing import Any

from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from paring import migrations
from paring.errors import ParingError
from paring.graph.calls import in_mode
from paring.graph.hooks import has_hooks, run_hooks, run_pre_hooks
from paring.graph.inputs import in_order, signature_of
from paring.graph.patching import Forward
from paring.graph.traces import UntraceableError, first_input, is_leaf, non_default_arguments, optional_arguments, trace
from paring.graph.trees import Call
from paring.graph.writes import follow_writes
from paring.layers.norm import open_tails
from paring.layers.recipe import Placement


def _compiled(graph: fx.Graph) -> Forward:
    """Return the graph as a Python function."""
    code = graph.python_code("self")
    namespace = dict(code.globals)
    exec(code.src, namespace)  # generated just above from the live model, as fx.GraphModule does
    forward: Forward = namespace["forward"]
    return forward


def _checkpoint_again(graph: fx.Graph, nodes: list[fx.Node]) -> None:
    """Move `nodes` out of `graph` into a function, and call that under `torch.utils.checkpoint`.

    The model's own forward ran these nodes under a checkpoint, which tracing does not keep. The function has no access
    to the model, so its modules and attributes are fetched outside it, and passed in as arguments.
    """
    # Turn each call of a module into a fetch of the module, which stays outside, and a call of its `__call__`.
    for node in nodes:
        if node.op == "call_module":
            node.args = (_fetch_before(node, str(node.target)), *node.args)
            node.op = "call_method"
            node.target = "__call__"
    # The arguments are the outside nodes that the region reads. The results are its nodes that are read outside it.
    arguments = sorted({operand for node in nodes for operand in node.all_input_nodes} - set(nodes))
    results = [node for node in nodes if not set(node.users) <= set(nodes)]

    inner = fx.Graph()
    counterparts = {node: inner.placeholder(node.name) for node in arguments}
    for node in nodes:
        counterparts[node] = inner.node_copy(node, counterparts.__getitem__)
    inner.output([counterparts[node] for node in results])
    region = _compiled(inner)

    def checkpointed(*values: Any) -> Any:
        # A compiled graph takes the model as its first argument. This one does not use it, and gets None.
        return checkpoint(region, None, *values, use_reentrant=False)

    with graph.inserting_before(nodes[-1]):  # by then, all the arguments have been fetched
        region_call = graph.call_function(checkpointed, tuple(arguments))
        for index, node in enumerate(results):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (region_call, index)))
    for node in reversed(nodes):
        graph.erase_node(node)


def _with_hooks(module: nn.Module, quantizer: nn.Module, x: Any) -> Any:
    """Call `quantizer` on `x` between the forward hooks of `module`."""
    args, kwargs = run_pre_hooks(module, (x,), {})
    return run_hooks(module, args, kwargs, quantizer(*args))


def _fetch_before(node: fx.Node, path: str) -> fx.Node:
    """Insert a node that fetches the module at `path`, before `node`."""
    with node.graph.inserting_before(node):
        return node.graph.create_node("get_attr", path)


def _insert_after(node: fx.Node, op: str, target: str, *args: fx.Node) -> fx.Node:
    """Insert a call after `node` and in its checkpointed region, and give its result to all that read `node`."""
    graph = node.graph
    # A placeholder is an input of the graph. All the inputs must come first, so the call goes after the last of them.
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node):
        added = graph.create_node(op, target, args)
    added.meta["checkpoint"] = node.meta.get("checkpoint")
    node.replace_all_uses_with(added, lambda user: user is not added)
    return added


def _keep_hooks(activation: str, node: fx.Node) -> None:
    """Make `node`, which calls a quantizer in place of the module `activation`, run that module's hooks too."""
    node.args = (_fetch_before(node, activation), _fetch_before(node, str(node.target)), *node.args)
    node.op = "call_function"
    node.target = _with_hooks


def _planned_graph(model: nn.Module, plan: Placement) -> tuple[fx.Graph, dict[str | None, fx.Node]]:
    """Trace the model in its present mode. Return the graph, and its nodes by the keys that `plan` uses.

    If some keys are missing, the plan may be of an older format, so the model is traced again as it was then.
    """
    # `hooks` says how the trace treats the modules' hooks: it calls them, or as in the older format traces into them.
    for hooks in ("call", migrations.HOOKS_INLINE):
        # After an in-place statement such as `y.add_(x)`, `follow_writes` makes the later users of `y` read its node.
        graph = follow_writes(model, trace(model, hooks=hooks), strict=False)
        if plan.get("opened"):  # the activations inside folded norms, as timm has them, get nodes of their own
            open_tails(model, graph)
        nodes = {node.meta.get("key"): node for node in graph.nodes}
        if nodes.keys() >= {*plan["tensors"], *plan["restated"]}:
            return graph, nodes
    raise UntraceableError("it takes another path in training than in evaluation")


def _rewired(model: nn.Module, plan: Placement) -> Forward:
    """Return the model's forward in its present mode, with the quantizers that `plan` places."""
    graph, nodes = _planned_graph(model, plan)
    # A restated tensor only moves values that are rounded already, as a reshape does. It is marked, and not rounded.
    for key, path in plan["restated"].items():
        node = nodes[key]
        _insert_after(node, "call_method", "restate", _fetch_before(node, path), node)
    for key, path in plan["tensors"].items():
        node = nodes[key]
        quantized = _insert_after(node, "call_module", path, node)
        spec = plan["quantizers"][path]
        if spec["ceiling"] is not None or "function" in spec:  # the quantizer computes the activation itself
            quantized.args = (first_input(node),)  # so it reads the activation's input, and the activation is erased
            if node.op == "call_module" and has_hooks(model.get_submodule(str(node.target))):
                _keep_hooks(str(node.target), quantized)
            graph.erase_node(node)
    for node in graph.find_nodes(op="call_module"):
        if node.target in plan["fed"]:  # the graph has quantized its input, so the layer need not
            node.update_kwarg("quantized", True)
    # Neighbouring nodes with the same mark "checkpoint" ran under one checkpoint in the original forward. Nodes that
    # only fetch an attribute are left out, since they must stay outside the checkpointed function.
    operators = [node for node in graph.nodes if node.op != "get_attr"]
    for region, members in groupby(operators, lambda node: node.meta.get("checkpoint")):
        if region is not None:
            _checkpoint_again(graph, list(members))
    return _compiled(graph)


class RewiredForward:
    """Stands in as `model.forward`, so that the model keeps its class, attributes and parameter names.

    A trace fixes which containers are training, and which containers and activations have hooks. So a graph is traced
    for each such combination that is used. A container is a module that the trace goes into, and so is not a leaf.
    """

    activations: Sequence[nn.Module] = ()  # this default serves an object that was pickled without the attribute

    def __init__(self, model: nn.Module, plan: Placement) -> None:
        self.model = model
        self.plan = plan
        self.containers = [module for module in model.modules() if not is_leaf(module)]
        # These are all the modules from torch.nn.modules.activation.
        self.activations = [m for m in model.modules() if type(m).__module__ == nn.ReLU.__module__]
        # This is the number of the forward's arguments that are not optional.
        self.required = len(signature_of(model).parameters) - len(optional_arguments(model))
        self.graphs: dict[object, Forward] = {}
        for training in (True, False):
            with in_mode(model, training=training):
                self._current_graph()  # called for its effect: it traces the graph for this mode now

    def _current_graph(self) -> Forward:
        """Return the graph for the present modes and hooks, which is traced on first use."""
        training = [module.training for module in self.containers]
        # The first container is the model itself, whose hooks run outside its forward.
        hooked = [(bool(m._forward_pre_hooks), bool(m._forward_hooks)) for m in self.containers[1:]]
        key = (*training, *hooked, *map(has_hooks, self.activations))
        if key not in self.graphs:
            self.graphs[key] = _rewired(self.model, self.plan)
        return self.graphs[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A graph is traced with the optional arguments at their defaults, so a call may not give them other values.
        if kwargs or len(args) != self.required:
            non_default = non_default_arguments(self.model, args, kwargs)
            if non_default:
                raise ParingError(
                    f"this model was quantized for calls without {non_default[0]}; "
                    "give quantize an example_input that has it, or placement='inputs'"
                )
            args = in_order(self.model, Call(*args, **kwargs))
        return self._current_graph()(self.model, *args)

    @property
    def __code__(self) -> CodeType:
        """Return the code of `__call__`, since `torch.export` names a forward by its code."""
        return RewiredForward.__call__.__code__

    def __deepcopy__(self, memo: dict[int, Any]) -> "RewiredForward":
        """Copy the traced graphs too, which `__getstate__` would drop."""
        duplicate = memo[id(self)] = object.__new__(RewiredForward)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "graphs": {}}  # generated code cannot be pickled, and is made again on use
