"""Simplifying a freshly exported graph, by rewrites that change no result.

torch's own optimiser takes any constant within 1e-8 of zero for zero, and any within 1e-5 of one for one. It would
delete the `+ 1e-9` that keeps a logarithm finite. The runtimes remove additions of an exact zero by themselves.
"""

import onnx_ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules.common import _no_op


def simplify(model: onnx_ir.Model) -> None:
    """Fold constants, apply the exact rewrites, and store each constant once, in place."""
    inexact = {id(rule) for rule in _no_op.rules} - {id(_no_op.dropout_zero_rule), id(_no_op.dropout_inference_rule)}
    exact = [rule for rule in rewriter._DEFAULT_REWRITE_RULES if id(rule) not in inexact]
    passes.InlinePass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    passes.RemoveUnusedNodesPass()(model)
    rewriter.RewritePass(exact)(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    onnx_ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedFunctionsPass(),  # type: ignore[no-untyped-call]
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),  # an output may have the name of an operator's result, as `embedding` does
    )(model)
