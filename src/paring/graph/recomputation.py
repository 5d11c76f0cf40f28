"""Making a module that updates its buffers fit for `torch.utils.checkpoint`, which runs it twice."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

_CALLS_KEPT = 64  # of one module, between its forward passes and their backward pass


def checkpoint_region() -> object:
    """Return an object that identifies the non-reentrant checkpoint that this code runs under, or None outside one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and "_checkpoint_hook" in getattr(hooks[0], "__qualname__", "") else None


def _cloned(buffers: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
    return {name: None if buffer is None else buffer.clone() for name, buffer in buffers.items()}


@contextmanager
def _as_in_the_first_run(x: Tensor, modules: list[nn.Module], again: bool) -> Iterator[None]:
    """Record the buffers that the call on `x` finds or, if it runs `again`, lend it a copy of those."""
    key = x.shape, float(x.detach().float().sum())  # tells apart the calls of a module that has several
    present = [dict(module._buffers) for module in modules]
    for module, buffers in zip(modules, present, strict=True):
        calls = vars(module).setdefault("_checkpointed_calls", {})
        if again:
            before = calls.get(key) or next(reversed(calls.values()), buffers)
            module._buffers.update(_cloned(before))
        else:
            calls.pop(key, None)
            calls[key] = _cloned(buffers)
            if len(calls) > _CALLS_KEPT:
                del calls[next(iter(calls))]
    try:
        yield
    finally:
        for module, buffers in zip(modules, present, strict=True):
            module._buffers.update(buffers)


def repeatable(x: Tensor, *modules: nn.Module | None) -> AbstractContextManager[None]:
    """Return a context in which a recomputation of the call on `x` starts from the buffers that the call found.

    The recomputation changes none of them.
    """
    training = [module for module in modules if module is not None and module.training]
    if not training or torch.compiler.is_compiling():
        return nullcontext()
    again = torch._C._current_graph_task_id() != -1  # a backward pass is under way
    if again or not torch.is_grad_enabled() or checkpoint_region() is not None:
        return _as_in_the_first_run(x, training, again)
    return nullcontext()
