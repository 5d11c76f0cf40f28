"""Making a graph's data flow show the operators that write to a tensor in place."""

from torch import fx, nn

from paring.graph.traces import UntraceableError, consumers, first_input, kind_of, module_of, operator_name

# These functions and methods give a view of their input. "getattr" stands for attributes such as `x.T`.
_VIEWS = ("narrow", "select", "expand", "expand_as", "view_as", "chunk", "split", "unbind", "t", "detach", "getattr")
# Operators of the kind "move", such as `reshape`, pass values on without changing them, and mostly give a view. Those
# with one of these words in their name give new memory instead.
_COPYING_WORDS = ("pool", "pad")
_NOT_IN_PLACE = ("and_", "or_", "is_", "not_", "requires_grad_")  # despite their last underscore


def _written_by(model: nn.Module, node: fx.Node) -> fx.Node | None:
    """Return the node whose tensor `node` writes to in place, if there is one."""
    out = node.kwargs.get("out")
    if isinstance(out, fx.Node):
        return out
    name = operator_name(model, node) if node.op in ("call_method", "call_function") else ""
    # An operator works in place by its name, as `add_` does, or by a flag, as `ReLU(inplace=True)` does.
    by_name = name.endswith("_") and not name.endswith("__") and name not in _NOT_IN_PLACE
    by_flag = node.kwargs.get("inplace") is True or getattr(module_of(model, node), "inplace", False) is True
    # An "identity", such as a dropout in evaluation, changes no value even if it is set to work in place.
    return first_input(node) if (by_name or by_flag) and kind_of(model, node) != "identity" else None


def _is_view(model: nn.Module, node: fx.Node) -> bool:
    """Return whether the node's result may share memory with its first input."""
    name = operator_name(model, node)
    only_moves = kind_of(model, node) in ("identity", "move") and not any(word in name for word in _COPYING_WORDS)
    return first_input(node) is not None and (only_moves or (node.op != "call_module" and name in _VIEWS))


def _aliases(model: nn.Module, node: fx.Node) -> set[fx.Node]:
    """Return the other tensors that may share memory with `node`."""
    root = node  # becomes the tensor that owns the memory
    while _is_view(model, root):
        root = root.all_input_nodes[0]
    aliases = [root]
    for alias in aliases:  # the list grows as views of views are found
        aliases += [user for user in consumers(alias) if _is_view(model, user) and first_input(user) is alias]
    return set(aliases) - {node}


def follow_writes(model: nn.Module, graph: fx.Graph, *, strict: bool = True) -> fx.Graph:
    """Change the graph in place, so that after a statement such as `y.add_(x)` the users of `y` read the sum's node.

    With `strict`, a write is refused if its result is also read through another view of the tensor, since no single
    node stands for that view's new values. Return the same graph.
    """
    for node in graph.nodes:  # nodes compare by their order in the graph
        target = _written_by(model, node)
        if target is None or target.op == "get_attr":  # a write to a parameter or a buffer is left as it is
            continue
        for user in consumers(target):
            if user > node:
                user.replace_input_with(target, node)
        if not strict:
            continue
        # A view that was made before the write and is read after it would still stand for the old values.
        earlier = [alias for alias in _aliases(model, target) if alias < node]
        if any(user > node for alias in earlier for user in consumers(alias)):
            raise UntraceableError(f"{operator_name(model, node)} writes to a tensor that is also read through a view")
    return graph
