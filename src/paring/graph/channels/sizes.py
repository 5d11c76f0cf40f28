"""The sizes that a forward gives to `view`, `reshape` and `split`, and overriding those that a cut makes wrong.

`x.view(b, n, heads, c // heads)` takes the heads to fill the input's width, which no attribute can undo.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

SIZED = ("view", "reshape", "split")


def sizes_in(func: Callable[..., Any], args: tuple[Any, ...]) -> list[Any] | None:
    """None for a call that takes no sizes."""
    name = getattr(func, "__name__", "")
    if name not in SIZED or len(args) < 2:
        return None
    return list(args[1] if isinstance(args[1], list | tuple) else args[1:2] if name == "split" else args[1:])


class _Overriding(TorchFunctionMode):
    def __init__(self, sizes: dict[int, dict[int, int]]) -> None:
        super().__init__()
        self.sizes, self.calls, self.depth = sizes, 0, 0

    def descend(self, levels: int, *_: object) -> None:
        self.depth += levels

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.depth and (sizes := sizes_in(func, args)) is not None:
            sizes = [self.sizes.get(self.calls, {}).get(place, size) for place, size in enumerate(sizes)]
            self.calls += 1
            if isinstance(args[1], list | tuple):
                args = (args[0], sizes, *args[2:])
            else:
                args = (args[0], *sizes, *args[1 + len(sizes) :])
        return func(*args, **(kwargs or {}))


class ResizedForward:
    """Set as a module's `forward`. `sizes` is {the number of a call in that forward: {a place in it: the size}}."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.sizes = module, dict[int, dict[int, int]]()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode, hooks = _Overriding(self.sizes), []
        for inner in list(self.module.modules())[1:]:
            hooks.append(inner.register_forward_pre_hook(partial(mode.descend, 1), prepend=True))
            hooks.append(inner.register_forward_hook(partial(mode.descend, -1)))
        try:
            with mode:
                return type(self.module).forward(self.module, *args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()


def override_size(module: nn.Module, call: int, place: int, size: int) -> None:
    earlier, forward = vars(module).get("forward"), ResizedForward(module)
    forward.sizes = dict(earlier.sizes) if isinstance(earlier, ResizedForward) else {}
    forward.sizes[call] = {**forward.sizes.get(call, {}), place: size}
    vars(module)["forward"] = forward
