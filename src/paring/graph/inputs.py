"""How a model is called."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.trees import Call

Inputs = Tensor | tuple[Any, ...] | Mapping[str, Any] | Call
"""What a model is called with: one tensor, a tuple of positional arguments, a dict or a `Call`."""


def signature_of(model: nn.Module) -> inspect.Signature:
    """Of the class's own forward, without `self`."""
    return inspect.signature(type(model).forward.__get__(model))


def as_call(model: nn.Module, inputs: Inputs) -> Call:
    """A dict is the argument of a forward that has only one, or that does not take its keys as keywords."""
    if isinstance(inputs, Call):
        return inputs
    if isinstance(inputs, Tensor):
        return Call(inputs)
    if type(inputs) is tuple:
        return Call(*inputs)
    signature = signature_of(model)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    if kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD] or not isinstance(inputs, Mapping | tuple):
        return Call(inputs)
    if isinstance(inputs, tuple):
        return Call(*inputs)
    try:
        signature.bind(**inputs)
    except TypeError:
        return Call(inputs)
    return Call(**inputs)


def by_name(model: nn.Module, inputs: Inputs) -> dict[str, Any]:
    """The arguments that are given, under the names and in the order of the forward's parameters."""
    given = as_call(model, inputs)
    try:
        return signature_of(model).bind(*given.args, **given.kwargs).arguments
    except TypeError as error:
        raise ParingError(f"the input does not fit {type(model).__name__}.forward: {error}") from error
