"""Running a model on sample inputs without leaving a trace on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Inputs = Tensor | tuple[Any, ...]
"""What a model is called with: one tensor, or a tuple of positional arguments."""


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def arguments(model: nn.Module, inputs: Inputs, *, copy: bool = True) -> tuple[Any, ...]:
    """On the model's device. They are copies, since a forward may write to its input (`x /= 255`)."""
    device = device_of(model)
    args = inputs if isinstance(inputs, tuple) else (inputs,)
    return tuple(tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=copy), args))


def call(model: nn.Module, inputs: Inputs) -> Any:
    return model(*arguments(model, inputs))


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Set every module's mode, and give each its own back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        module.training = training
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with in_mode(model, training=False), torch.no_grad():
        yield


def flat_output(output: Any) -> Tensor:
    """All the tensors in a model's output, as one vector."""
    return torch.cat([leaf.flatten().float() for leaf in tree_leaves(output) if isinstance(leaf, Tensor)])


def probe(model: nn.Module, inputs: Inputs) -> Tensor:
    with evaluating(model):
        return flat_output(call(model, inputs))


def same_output(first: Tensor, second: Tensor) -> bool:
    """Equal up to the rounding of float32 sums taken in another order (of TF32 sums, on a GPU)."""
    tolerance = 5e-3 if first.is_cuda else 1e-4
    return first.shape == second.shape and bool((first - second).abs().max() <= tolerance * first.abs().max())


def faster_layout(model: nn.Module, example: Tensor) -> torch.memory_format:
    """Move the model to channels-last if it runs that way (a `view` may not), and say which layout it has."""
    if example.dim() == 4 and all(parameter.dim() < 5 for parameter in model.parameters()):
        try:
            model.to(memory_format=torch.channels_last)
            probe(model, example.contiguous(memory_format=torch.channels_last))
            return torch.channels_last
        except RuntimeError:
            model.to(memory_format=torch.contiguous_format)
    return torch.contiguous_format
