"""Turning the forms in which a model's inputs may come into the arguments of its forward."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.trees import Call

Inputs = Tensor | tuple[Any, ...] | Mapping[str, Any] | Call
"""What a model is called with: one tensor, a tuple of positional arguments, a dict, or a `Call`.

A `Call` holds both positional and keyword arguments.
"""
Batch = tuple[Any, Any]
"""What the model is called with, and the labels: a tensor, or a `Targets` that wraps any other structure."""


def signature_of(model: nn.Module) -> inspect.Signature:
    """Return the signature of the class's own forward, without `self`."""
    return inspect.signature(type(model).forward.__get__(model))  # `__get__` binds `self`, as for any method


def takes_one_argument(model: nn.Module) -> bool:
    kinds = [parameter.kind for parameter in signature_of(model).parameters.values()]
    return kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD]


def as_call(model: nn.Module, inputs: Inputs) -> Call:
    """Return `inputs` as the arguments of the model's forward.

    - A plain tuple is unpacked into positional arguments.
    - A named tuple is unpacked too, unless the forward has only one parameter.
    - A dict becomes keywords, unless the forward has only one parameter, or does not take those keywords.
    - Whatever is not unpacked is passed whole, as the only argument.
    """
    if isinstance(inputs, Call):
        return inputs
    if type(inputs) is tuple:
        return Call(*inputs)
    if isinstance(inputs, Mapping | tuple) and not takes_one_argument(model):
        if isinstance(inputs, tuple):  # a named tuple
            return Call(*inputs)
        with suppress(TypeError):
            signature_of(model).bind(**inputs)  # raises TypeError if the forward does not take these keywords
            return Call(**inputs)
    return Call(inputs)


def by_name(model: nn.Module, inputs: Inputs) -> dict[str, Any]:
    """Return the arguments that are given, under the names and in the order of the forward's parameters."""
    call = as_call(model, inputs)
    try:
        return signature_of(model).bind(*call.args, **call.kwargs).arguments
    except TypeError as error:
        raise ParingError(f"the input does not fit {type(model).__name__}.forward: {error}") from error


def in_order(model: nn.Module, inputs: Inputs) -> tuple[Any, ...]:
    """Return one value for each of the forward's parameters. Those that are not given have their defaults."""
    passed = by_name(model, inputs)
    return tuple(passed.get(name, parameter.default) for name, parameter in signature_of(model).parameters.items())


def first_two_samples(inputs: Inputs) -> Inputs:
    """Return two samples of a batch that is one tensor. Any other batch stays whole, as its batch axes are unknown."""
    return inputs[:2] if isinstance(inputs, Tensor) else inputs
