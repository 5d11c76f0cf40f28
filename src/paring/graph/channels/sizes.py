"""The sizes that a forward gives to `view`, `reshape` and `split`, and overriding those that a cut makes wrong.

`x.view(b, n, heads, c // heads)` takes the heads to fill the input's width, which no attribute can undo.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from paring.graph.channels.modes import NestingMode, TorchFunction

Overrides = dict[int, dict[int, int]]
"""{the number of a call in a forward: {a place in that call's sizes: the size}}"""


def sizes_in(func: TorchFunction, args: tuple[Any, ...]) -> list[Any] | None:
    """Return the sizes that a call of `view`, `reshape` or `split` is given, or None for any other call."""
    name = getattr(func, "__name__", "")
    if name not in ("view", "reshape", "split") or len(args) < 2:
        return None
    if isinstance(args[1], list | tuple):
        return list(args[1])
    return [args[1]] if name == "split" else list(args[1:])


class _Overriding(NestingMode):
    """Replaces sizes in the calls that one forward makes itself, but not in those of its inner modules."""

    def __init__(self, sizes: Overrides) -> None:
        super().__init__()
        self.sizes = sizes
        self.calls = 0

    def __torch_function__(self, func: TorchFunction, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sizes = sizes_in(func, args)
        if sizes is not None and not self.depth:
            sizes = [self.sizes.get(self.calls, {}).get(place, size) for place, size in enumerate(sizes)]
            self.calls += 1
            if isinstance(args[1], list | tuple):
                args = (args[0], sizes, *args[2:])
            else:
                args = (args[0], *sizes, *args[1 + len(sizes) :])
        return func(*args, **(kwargs or {}))


@dataclass(eq=False)
class ResizedForward:
    """A module's `forward` with other sizes."""

    module: nn.Module
    sizes: Overrides

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _, *inner = self.module.modules()
        with _Overriding(self.sizes).around(inner):
            return type(self.module).forward(self.module, *args, **kwargs)


def override_size(module: nn.Module, call: int, place: int, size: int) -> None:
    """Make the module's forward pass `size` at one place of one of its calls."""
    earlier = vars(module).get("forward")
    sizes = dict(earlier.sizes) if isinstance(earlier, ResizedForward) else {}  # a snapshot may hold the earlier one
    sizes[call] = {**sizes.get(call, {}), place: size}
    vars(module)["forward"] = ResizedForward(module, sizes)
