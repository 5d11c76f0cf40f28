"""The sizes that a forward gives to `view`, `reshape` and `split`, and overriding those that a cut makes wrong.

Take an attention with 4 heads of 16 channels, whose forward reads `c = 64` from its input and then calls
`q.view(b, n, heads, c // heads)`. Once a head is cut, `q` has 48 channels, but `c` is still 64:

    before the cut     q.view(b, n, 4, 16)
    with heads = 3     q.view(b, n, 3, 21)    fails, and no value of `heads` gives the right sizes
    overridden         q.view(b, n, 3, 16)

So the module gets a `ResizedForward`, which runs the same code, but replaces sizes as the calls are made. If this
`view` is the forward's first call with sizes, the overrides are `{0: {2: 3, 3: 16}}`.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from paring.graph.modes import NestingMode, TorchFunction, function_name

Overrides = dict[int, dict[int, int]]
"""{the number of a call with sizes, from 0 in each forward: {a position in that call's sizes: the new size}}"""


def sizes_in(func: TorchFunction, args: tuple[Any, ...]) -> list[Any] | None:
    """Return the sizes that a call of `view`, `reshape` or `split` is given, or None for any other call."""
    name = function_name(func)
    if name not in ("view", "reshape", "split") or len(args) < 2:
        return None
    if isinstance(args[1], list | tuple):
        return list(args[1])
    return [args[1]] if name == "split" else list(args[1:])  # a split's next argument is its axis


@dataclass(eq=False)
class _Overriding(NestingMode):
    """Replaces sizes in the calls that one forward makes itself, but not in the calls that its inner modules make."""

    overrides: Overrides
    calls = 0  # how many calls with sizes the forward has made so far

    def __torch_function__(self, func: TorchFunction, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sizes = sizes_in(func, args)
        if sizes is not None and not self.depth:  # `depth` counts the inner modules that are running
            sizes = [self.overrides.get(self.calls, {}).get(place, size) for place, size in enumerate(sizes)]
            self.calls += 1
            if isinstance(args[1], list | tuple):  # as in `x.view((2, 3))` or `x.split([2, 3], 1)`
                args = (args[0], sizes, *args[2:])
            else:  # as in `x.view(2, 3)`, or in `x.split(2, 1)`, whose 1 is the axis and stays
                args = (args[0], *sizes, *args[1 + len(sizes) :])
        return func(*args, **(kwargs or {}))


@dataclass(eq=False)
class ResizedForward:
    """Stands in for a module's `forward`. It runs the class's forward, with the overrides in `sizes`."""

    module: nn.Module
    sizes: Overrides

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _, *inner = self.module.modules()  # the first is the module itself
        with _Overriding(self.sizes).around(inner):  # enters the mode, and has it track the inner modules
            return type(self.module).forward(self.module, *args, **kwargs)


def override_size(module: nn.Module, call: int, place: int, size: int) -> None:
    """Make the module's forward use `size` at position `place` in the sizes of its call number `call`."""
    earlier = module.forward
    # The earlier overrides are copied and not changed, since an `edits.snapshot` of the model may still hold them.
    sizes = dict(earlier.sizes) if isinstance(earlier, ResizedForward) else {}
    sizes[call] = {**sizes.get(call, {}), place: size}
    module.forward = ResizedForward(module, sizes)
