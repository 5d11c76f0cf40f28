"""Changing modules for the length of a `with` block."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

Forward = Callable[..., Any]
Patch = AbstractContextManager[None]
"""A change that holds within a `with` block."""


@contextmanager
def temporarily(objects: Iterable[object], attribute: str, value: object) -> Iterator[None]:
    """Set the `attribute` of all `objects` to `value`, and give each its earlier value back when the context ends."""
    with ExitStack() as undo:
        for owner in objects:
            undo.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, value)
        yield


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Give each module another `forward`, until the context ends."""
    # `vars(module)` has a forward only if one was set on the module itself, which then hides that of its class.
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, earlier_forward in earlier.items():
            del vars(module)["forward"]
            if earlier_forward is not None:
                vars(module)["forward"] = earlier_forward
