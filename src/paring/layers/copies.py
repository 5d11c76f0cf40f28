"""Copying the model that a caller passes, so that compression leaves the caller's own untouched."""

from typing import Any, cast

import torch
from torch import fx, nn

from paring.errors import ParingError
from paring.graph.calls import copy_of
from paring.layers.adoption import uncompiled
from paring.layers.compressed import compressed_layers


def _as_plain_module(module: nn.Module) -> None:
    """Give an `fx.GraphModule` an ordinary class, since a copy of one loses the attributes that Paring gives it."""
    if isinstance(module, fx.GraphModule):
        forward = type(module).forward
        for key in ("_graph", "_code", "_lineno_map", "meta"):  # what torch.fx keeps besides the generated forward
            vars(module).pop(key, None)
        plain_class = type(type(module).__name__, (nn.Module,), {"forward": forward})
        cast(Any, module).__class__ = plain_class


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the model within any wrappers for compiling, for devices, or for Ultralytics' commands."""
    model = uncompiled(model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    # The train() of Ultralytics' wrapper starts a training run instead of setting the mode.
    if type(model).__module__.startswith("ultralytics") and hasattr(model, "predictor"):
        return model.get_submodule("model")
    return model


def own_copy(model: nn.Module) -> nn.Module:
    """Return a plain copy of the caller's model on the CPU, ready to train."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ParingError(f"`model` must be an nn.Module with a forward in Python, but is a {type(model).__name__}")
    model = _unwrapped(model)
    if compressed_layers(model):
        raise ParingError("`model` is compressed already; pass the dense one, or start=FOLDER to go on from a run")
    try:
        copy = copy_of(model).cpu()
    except (TypeError, RuntimeError) as error:
        raise ParingError(f"Paring works on a copy of `model`, but copy.deepcopy fails on it: {error}") from error
    for module in copy.modules():
        _as_plain_module(module)
    if not any(parameter.requires_grad for parameter in copy.parameters()):  # it was frozen for inference
        for parameter in copy.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
    return copy.train()
