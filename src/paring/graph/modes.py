"""Shared parts of the torch function modes, which intercept the calls that a forward makes to torch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

TorchFunction = Callable[..., Any]
"""A function or a basic operator of torch, as a mode gets it."""


def function_name(operator: object) -> str:
    """Return the name of a torch function, or of the target of a traced node, which may be a name already."""
    return str(getattr(operator, "__name__", operator))


@dataclass(eq=False)
class Watcher(TorchFunctionMode):
    """Calls `note` after each torch function, with that function, its arguments and its result.

    `note` gets the arguments as one sequence: the positional ones, and then the values of the keyword arguments. If
    `keywords` is false, it gets only the positional ones.
    """

    note: Callable[[TorchFunction, Any, Any], None]
    keywords: bool = True

    def __torch_function__(self, func: TorchFunction, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.note(func, [*args, *kwargs.values()] if self.keywords else args, result)
        return result


class NestingMode(TorchFunctionMode):
    """Knows, at each call of a torch function, whether the call comes from inside one of some given modules.

    Those are the `inner` modules that are passed to `around`. The call comes from one of them if `depth` is above 0.
    """

    depth = 0
    """How many of the inner modules are running."""

    def _change_depth(self, change: int, *_hook_arguments: object) -> None:
        self.depth += change

    @contextmanager
    def around(self, inner: Iterable[nn.Module]) -> Iterator[None]:
        """Enter this mode, and keep `depth` at the number of the modules in `inner` that are running.

        A module that raises an error counts as finished too.
        """
        with ExitStack() as hooks, self:
            for module in inner:
                hooks.enter_context(module.register_forward_pre_hook(partial(self._change_depth, 1), prepend=True))
                hooks.enter_context(module.register_forward_hook(partial(self._change_depth, -1), always_call=True))
            yield
