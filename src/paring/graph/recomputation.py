"""Making a module that updates its buffers fit for `torch.utils.checkpoint`, which runs it twice.

Activation checkpointing runs a forward pass again during the backward pass. A module that keeps running statistics
would update them twice, and its second output could differ from its first. `repeatable` prevents both.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from paring.graph.trees import cloned

_CALLS_KEPT = 64  # the most calls of one module whose buffers are kept for the backward pass


def checkpoint_region() -> object:
    """Return an object that identifies the non-reentrant checkpoint that this code runs under, or None outside one."""
    # Such a checkpoint installs a (pack, unpack) pair of hooks for saved tensors, so its pack hook identifies it.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)  # True: also while tracing
    return hooks[0] if hooks and "_checkpoint_hook" in getattr(hooks[0], "__qualname__", "") else None


@contextmanager
def _as_in_the_first_run(x: Tensor, modules: list[nn.Module], recomputing: bool) -> Iterator[None]:
    """Make the recomputation of a call on `x` see the same buffers as its first run.

    In the first run, record a copy of the modules' buffers. In the recomputation, give the modules a copy of that
    record, and put their present buffers back afterwards.
    """
    key = x.shape, float(x.detach().float().sum())  # a fingerprint of the input, to tell a module's calls apart
    present = {module: dict(module._buffers) for module in modules}
    for module, buffers in present.items():
        records = vars(module).setdefault("_checkpointed_calls", {})  # the buffers before each call, by its key
        if recomputing:
            # If this call was not recorded, take the latest record, or else the present buffers.
            before = records.get(key) or next(reversed(records.values()), buffers)
            module._buffers.update(cloned(before))
        else:
            records.pop(key, None)  # so that this record goes to the end of the dict, as the latest
            records[key] = cloned(buffers)
            if len(records) > _CALLS_KEPT:
                del records[next(iter(records))]  # the oldest
    try:
        yield
    finally:
        for module, buffers in present.items():
            module._buffers.update(buffers)


def repeatable(x: Tensor, *modules: nn.Module | None) -> AbstractContextManager[None]:
    """Return a context for a call on `x` that updates the buffers of `modules`, and that a checkpoint may run again.

    Within it, the second run starts from the buffers that the first run found, and its own updates are discarded.
    """
    training = [module for module in modules if module is not None and module.training]
    if not training or torch.compiler.is_compiling():
        return nullcontext()
    recomputing = torch._C._current_graph_task_id() != -1  # a backward pass is under way
    # A first run must be recorded too. A reentrant checkpoint makes it with gradients off, and `checkpoint_region`
    # detects a non-reentrant one.
    if recomputing or not torch.is_grad_enabled() or checkpoint_region() is not None:
        return _as_in_the_first_run(x, training, recomputing)
    return nullcontext()
