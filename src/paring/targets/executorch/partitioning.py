"""Edits that let XNNPACK's partitioner take more of a graph, and take it correctly.

The partitioner picks the parts of a graph that XNNPACK will run. The edits work on ExecuTorch's own "edge" operators,
so this module can be imported only after `import_executorch` has run.

A "grid" is the set of values that a quantization rounds to. A node's `meta["val"]` is a stand-in for its result, with
the same shape and type. Each new node must be given one.
"""

from typing import Any

from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import PassResult
from torch import fx

from paring.targets.executorch.operators import scale_of

_aten = ops.edge.aten
_QUANTIZE = ops.edge.quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = ops.edge.quantized_decomposed.dequantize_per_tensor.default
# These "moves" only select or rearrange values, so rounding before them gives the same as rounding after them.
_MOVES = (
    _aten.cat.default,
    _aten.max_pool2d.default,
    _aten.permute_copy.default,
    _aten.slice_copy.Tensor,
    _aten.unsqueeze_copy.default,
    _aten.view_copy.default,
)
# XNNPACK's integer kernels limit the ratio of their operands' scales to their result's scale. For a sum, each operand's
# scale counts by itself. For a product, the two scales are multiplied.
_LEAST_SUM_RATIO = 2**-10
_LEAST_PRODUCT_RATIO = 2**-16
_RATIO_LIMIT = 2**8
_HUGE = 3e38  # near the largest float32, so that clamping to it changes nothing


def _rounding_after(node: fx.Node) -> Any:
    """Return the quantization that is the node's only user, or None."""
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].target == _QUANTIZE else None


def _round_before_move(graph: fx.Graph, move: fx.Node) -> None:
    """Round the move's operands to the grid of its result. XNNPACK moves integers only if they all share one grid."""
    rounding = _rounding_after(move)
    has_rounded_operand = any(operand.target == _DEQUANTIZE for operand in move.all_input_nodes)
    if rounding is None or not has_rounded_operand:
        return
    grid = rounding.args[1:]  # the scale, the zero point, the lowest and the highest level, and the levels' type
    level_type = grid[-1]
    for operand in move.all_input_nodes:
        is_on_grid = operand.target == _DEQUANTIZE and operand.args[1:] == grid
        if is_on_grid or not hasattr(operand.meta["val"], "shape"):  # an operand without a shape is a size
            continue
        with graph.inserting_before(move):
            levels = graph.call_function(_QUANTIZE, (operand, *grid))
            values = graph.call_function(_DEQUANTIZE, (levels, *grid))
        levels.meta["val"] = operand.meta["val"].to(level_type)
        values.meta["val"] = operand.meta["val"]
        move.replace_input_with(operand, values)


def _has_integer_kernel(node: Any) -> bool:
    """Return whether XNNPACK's integer kernel takes the scales of this sum or product."""
    result_scale = scale_of(_rounding_after(node))
    left_scale, right_scale = map(scale_of, node.args[:2])
    if node.target == _aten.mul.Tensor:
        return bool(_LEAST_PRODUCT_RATIO <= left_scale * right_scale / result_scale < _RATIO_LIMIT)
    return all(_LEAST_SUM_RATIO <= scale / result_scale < _RATIO_LIMIT for scale in (left_scale, right_scale))


def _keep_in_float_if_needed(graph: fx.Graph, node: fx.Node) -> None:
    """Make a sum or a product run in float if its scales are too far apart for the integer kernel.

    XNNPACK picks that kernel if the result is rounded right away, so a clamp that changes nothing is put in between.
    """
    rounding = _rounding_after(node)
    # An operand may be a plain number, which has no `target`.
    has_rounded_operands = all(getattr(operand, "target", None) == _DEQUANTIZE for operand in node.args[:2])
    if rounding is not None and has_rounded_operands and not _has_integer_kernel(node):
        with graph.inserting_before(rounding):
            unchanged = graph.call_function(_aten.clamp.default, (node, -_HUGE, _HUGE))
        unchanged.meta["val"] = node.meta["val"]
        rounding.replace_input_with(node, unchanged)


def _infer_dynamic_size(view: Any) -> None:
    """Write a view's only dynamic size as -1, since XNNPACK takes no size that is computed at run time."""
    sizes = view.meta["val"].shape
    new_shape = [size if isinstance(size, int) else -1 for size in sizes]  # a dynamic size is a symbol, and no int
    if new_shape.count(-1) == 1:
        view.update_arg(1, new_shape)  # the arguments are the tensor and its new shape


def _keeps_shape(node: Any) -> bool:
    """Return whether the node's result has the shape of its first operand.

    The shapes are compared as text. Comparing dynamic sizes with `==` could add a condition on them to the program.
    """
    operand = node.args[0]
    return str(node.meta["val"].shape) == str(operand.meta["val"].shape)


def _dequantize_for_each_user(graph: fx.Graph, node: fx.Node) -> None:
    """Give each user of a dequantization its own copy of it.

    The partitioner either merges a dequantization into its user's integer kernel, or keeps it as an operator. It cannot
    do the first for one user and the second for another.
    """
    for user in list(node.users)[1:]:  # the first user keeps the original
        with graph.inserting_before(user):
            user.replace_input_with(node, graph.node_copy(node))


def prepare_for_partitioner(module: fx.GraphModule) -> PassResult:
    """Make all the edits in place. This is one of the `transform_passes` of `to_edge_transform_and_lower`."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target == _aten.view_copy.default:
            _infer_dynamic_size(node)
        # torch expands the operands of a matrix product even if that changes nothing. Such an expansion is dropped.
        if node.target == _aten.expand_copy.default and _keeps_shape(node):
            node.replace_all_uses_with(node.args[0])
    graph.eliminate_dead_code()
    # This goes backwards, since rounding a move's operand gives the node before it a rounded result.
    for node in reversed(list(graph.nodes)):
        if node.target in _MOVES:
            _round_before_move(graph, node)
        elif node.target in (_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor):
            _keep_in_float_if_needed(graph, node)
    for node in list(graph.nodes):
        if node.target == _DEQUANTIZE:
            _dequantize_for_each_user(graph, node)
    module.recompile()
    return PassResult(module, modified=True)
