"""Edits that let XNNPACK's partitioner take more of a graph, and take it correctly.

They work on ExecuTorch's own "edge" operators, so this module is imported only once ExecuTorch is.
"""

from typing import Any

from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import PassResult
from torch import fx

_aten = ops.edge.aten
_QUANTIZE = ops.edge.quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = ops.edge.quantized_decomposed.dequantize_per_tensor.default
# These only select or move values, so rounding before them gives the same as rounding after them.
_MOVES = (
    _aten.cat.default,
    _aten.max_pool2d.default,
    _aten.permute_copy.default,
    _aten.slice_copy.Tensor,
    _aten.unsqueeze_copy.default,
    _aten.view_copy.default,
)
# The least and the greatest rescaling that XNNPACK's integer sum and product take.
_SUM_RESCALINGS = (2**-10, 2**8)
_PRODUCT_RESCALINGS = (2**-16, 2**8)


def _rounding_after(node: fx.Node) -> Any:
    """Return the quantization that is the node's only user, or None."""
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].target == _QUANTIZE else None


def _round_before_move(graph: fx.Graph, move: fx.Node) -> None:
    """Give the move's operands the grid of its result, which XNNPACK needs if it is to move integers."""
    rounding = _rounding_after(move)
    if rounding is None or not any(operand.target == _DEQUANTIZE for operand in move.all_input_nodes):
        return
    grid = rounding.args[1:]
    for operand in move.all_input_nodes:
        is_on_grid = operand.target == _DEQUANTIZE and operand.args[1:] == grid
        if is_on_grid or not hasattr(operand.meta["val"], "shape"):  # an operand without a shape is a size
            continue
        with graph.inserting_before(move):
            levels = graph.call_function(_QUANTIZE, (operand, *grid))
            values = graph.call_function(_DEQUANTIZE, (levels, *grid))
        levels.meta["val"] = operand.meta["val"].to(grid[-1])  # the grid's last entry is the levels' type
        values.meta["val"] = operand.meta["val"]
        move.replace_input_with(operand, values)


def _has_integer_kernel(node: Any) -> bool:
    """Return whether XNNPACK's integer kernel takes the scales of this sum or product."""
    result_scale = _rounding_after(node).args[1]
    left, right = (operand.args[1] for operand in node.args[:2])
    if node.target == _aten.mul.Tensor:
        return bool(_PRODUCT_RESCALINGS[0] <= left * right / result_scale < _PRODUCT_RESCALINGS[1])
    return all(_SUM_RESCALINGS[0] <= scale / result_scale < _SUM_RESCALINGS[1] for scale in (left, right))


def _keep_in_float_if_needed(graph: fx.Graph, node: fx.Node) -> None:
    """Part a sum or a product from the rounding of its result, if its scales are too far apart for integers."""
    is_between_grids = _rounding_after(node) and all(getattr(x, "target", None) == _DEQUANTIZE for x in node.args[:2])
    if is_between_grids and not _has_integer_kernel(node):
        rounding = _rounding_after(node)
        with graph.inserting_before(rounding):
            unchanged = graph.call_function(_aten.clamp.default, (node, -3e38, 3e38))
        unchanged.meta["val"] = node.meta["val"]
        rounding.replace_input_with(node, unchanged)


def _infer_dynamic_size(view: Any) -> None:
    """Write a view's only dynamic size as -1, since XNNPACK takes no size that is computed at run time."""
    sizes = view.meta["val"].shape
    if sum(not isinstance(size, int) for size in sizes) == 1:
        view.update_arg(1, [size if isinstance(size, int) else -1 for size in sizes])


def _dequantize_for_each_user(graph: fx.Graph, node: fx.Node) -> None:
    """Give each user its own copy of a dequantization, which the partitioner merges into the user or keeps, whole."""
    for user in list(node.users)[1:]:
        with graph.inserting_before(user):
            user.replace_input_with(node, graph.node_copy(node))


def prepare_for_partitioner(module: fx.GraphModule) -> PassResult:
    """Make all the edits in place. This is a pass, as `to_edge_transform_and_lower` takes them."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target == _aten.view_copy.default:
            _infer_dynamic_size(node)
        if node.target == _aten.expand_copy.default and str(node.meta["val"].shape) == str(
            node.args[0].meta["val"].shape
        ):
            node.replace_all_uses_with(node.args[0])  # a product's operands are expanded even if that changes nothing
    graph.eliminate_dead_code()
    for node in reversed(list(graph.nodes)):
        if node.target in _MOVES:
            _round_before_move(graph, node)
        elif node.target in (_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor):
            _keep_in_float_if_needed(graph, node)
    for node in list(graph.nodes):
        if node.target == _DEQUANTIZE:
            _dequantize_for_each_user(graph, node)
    module.recompile()
    return PassResult(module, True)
