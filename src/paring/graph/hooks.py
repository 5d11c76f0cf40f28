"""Calling a module's forward hooks as torch does, for a graph that runs the module's operators without calling it."""

from typing import Any

from torch import nn


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def run_pre_hooks(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return a call's arguments as the module's forward pre-hooks leave them."""
    args, kwargs = tuple(args), dict(kwargs)
    for key, hook in list(module._forward_pre_hooks.items()):
        if key in module._forward_pre_hooks_with_kwargs:  # such a hook returns both, or None to change nothing
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        else:
            result = hook(module, args)
            if result is not None:
                args = result if isinstance(result, tuple) else (result,)
    return args, kwargs


def run_hooks(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """Return a call's output as the module's forward hooks leave it."""
    for key, hook in list(module._forward_hooks.items()):
        hook_arguments = (args, dict(kwargs), output) if key in module._forward_hooks_with_kwargs else (args, output)
        result = hook(module, *hook_arguments)
        if result is not None:
            output = result
    return output
