"""Changing modules for the length of a `with` block."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

Forward = Callable[..., Any]
Patch = AbstractContextManager[None]
"""A change that holds within a `with` block."""


@contextmanager
def temporarily(objects: Iterable[object], attribute: str, value: object) -> Iterator[None]:
    """Set the `attribute` of all `objects` to `value`, and give each its earlier value back when the context ends."""
    earlier = [(owner, getattr(owner, attribute)) for owner in objects]
    for owner, _ in earlier:
        setattr(owner, attribute, value)
    try:
        yield
    finally:
        for owner, earlier_value in earlier:
            setattr(owner, attribute, earlier_value)


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Give each module another `forward`, until the context ends."""
    earlier = {module: vars(module).get("forward") for module in forwards}  # None for the forward of its class
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            del vars(module)["forward"]
            if own is not None:
                vars(module)["forward"] = own
