"""Letting attention use its causal kernel, in place of a mask that says the same.

While transformers is traced, it builds a whole causal mask and passes that to `scaled_dot_product_attention`. With a
mask, torch cannot use its fastest kernels, nor skip the masked half of the scores.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_SIZE = torch.ops.aten.sym_size.int
_MOST_AXES = 4  # a whole number up to this may be an axis; a larger one may be the width of a sliding window
_END_OF_SLICE = 2**63 - 1


def _steps_to(mask: fx.Node) -> set[fx.Node] | None:
    """Return the nodes that compute the mask, or None if it depends on more than the inputs' sizes."""
    steps = set()
    waiting = [mask]
    while waiting:
        node = waiting.pop()
        if node.op != "call_function":  # it is an input or a weight
            return None
        if node not in steps and node.target is not _SIZE:
            waiting += node.all_input_nodes
        steps.add(node)
    return steps


def _at_traced_sizes(mask: fx.Node, steps: set[fx.Node]) -> Tensor:
    """Compute the mask for inputs of the sizes with which the graph was traced."""
    values: dict[fx.Node, Any] = {}
    for node in mask.graph.nodes:
        if node in steps and node.target is _SIZE:
            values[node] = node.meta["val"].node.hint  # a symbolic size's hint is its value in the traced example
        elif node in steps:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
    return values[mask]  # type: ignore[no-any-return]


def _is_causal(mask: fx.Node) -> bool:
    """Return whether the mask lets each position see itself and all earlier ones, and no others, at every length."""
    steps = _steps_to(mask)
    if steps is None:
        return False
    has_fixed_length = isinstance(mask.meta["val"].shape[-1], int)
    numbers = [value for node in steps for value in tree_leaves([*node.args, dict(node.kwargs)]) if type(value) is int]
    may_have_window = any(_MOST_AXES < abs(number) < _END_OF_SLICE for number in numbers)
    if may_have_window and not has_fixed_length:  # a window would show only at lengths above its width
        return False
    traced = _at_traced_sizes(mask, steps)
    rows, columns = traced.shape[-2:]
    # A mask of one row is broadcast to all positions. And a narrow window shows only on more rows than its width.
    fewest_rows = 2 if has_fixed_length else _MOST_AXES + 2
    if rows != columns or rows < fewest_rows or traced.dtype != torch.bool:
        return False
    return traced.equal(torch.ones_like(traced).tril())


def drop_causal_masks(program: torch.export.ExportedProgram) -> None:
    """Replace each attention's mask by `is_causal=True`, where the two are sure to mean the same."""
    graph = program.graph_module.graph
    is_causal: dict[fx.Node, bool] = {}  # the layers mostly share one mask
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        if len(node.args) < 4 or node.args[3] is None:
            continue
        query, key, value, mask = node.args[:4]
        if mask not in is_causal:
            is_causal[mask] = mask.meta["val"].dim() >= 2 and _is_causal(mask)
        if is_causal[mask] and len(node.args) == 4:  # further arguments would be the dropout and `is_causal` itself
            node.args = query, key, value, None, 0.0, True
    graph.eliminate_dead_code()
    program.graph_module.recompile()
