"""Compiling a training step: the forward pass, every term of the loss, and through them the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paring.callbacks.options import Keywords
from paring.graph.inputs import Inputs
from paring.graph.trees import map_tensors

Losses = tuple[Tensor, Tensor, Any]
"""The loss to minimise, the task's own loss, and the model's output. Only the first has a gradient."""
Step = Callable[[Inputs, Any], Losses]


def compiled_step(step: Step, *, in_cuda_graph: bool) -> Step:
    """Compile `step`. With `in_cuda_graph`, its forward and backward passes are each replayed from a CUDA graph.

    Compression methods still work on a compiled step. They change masks, quantization ranges and weights in place, so
    the compiled code reads the new values. When they change a flag, as when batch norms freeze, the compiler makes new
    code. That is why the compiler also records the CUDA graphs: a graph that Paring recorded by hand would go on
    replaying the old code.
    """
    torch.compiler.reset()  # the jobs of a sweep would otherwise use up the compiler's limit of recompilations
    options: Keywords = {
        "triton.cudagraphs": in_cuda_graph,
        "fallback_random": True,  # so that dropout draws the same random numbers as in an uncompiled run
    }
    compiled = torch.compile(step, options=options)
    if not in_cuda_graph:
        return compiled

    def replayed(inputs: Inputs, target: Any) -> Losses:
        torch.compiler.cudagraph_mark_step_begin()
        # The results are copied, because the next replay overwrites them while a callback may still hold them.
        copies: Losses = map_tensors(lambda _, result: result.clone(), compiled(inputs, target))
        return copies

    return replayed
