"""Removing or reordering the channels of single modules. The recipe replays removals from here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from paring.errors import ParingError

Cuts = Mapping[str, Mapping[str, Sequence[int]]]
"""{module: {"in" | "out": the channels to remove}}"""
_SIZES = ("in_channels", "out_channels", "groups", "in_features", "out_features", "num_features",
          "num_parameters", "normalized_shape")  # fmt: skip


def is_depthwise(module: nn.Module) -> bool:
    """One filter for each channel. A conv with a single channel is an ordinary one."""
    return isinstance(module, nn.Conv1d | nn.Conv2d) and 1 < module.groups == module.in_channels == module.out_channels


def width_of(module: nn.Module, side: str) -> int | None:
    """The number of channels on one side, or None if this module's channels cannot be edited."""
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear) and "weight" not in module._parameters:
        return None  # it is computed, as under weight_norm
    if isinstance(module, nn.Conv1d | nn.Conv2d):
        return module.in_channels if side == "in" else module.out_channels
    if isinstance(module, nn.Linear):
        return module.in_features if side == "in" else module.out_features
    if isinstance(module, _BatchNorm):
        return module.num_features
    if isinstance(module, nn.LayerNorm) and len(module.normalized_shape) == 1:
        return module.normalized_shape[0]
    return module.num_parameters if isinstance(module, nn.PReLU) else None


def _tensors(module: nn.Module) -> list[Tensor]:
    return [t for t in (*module.parameters(recurse=False), *module.buffers(recurse=False)) if t.dim()]


def _by_group(index: Tensor, width: int, groups: int) -> Tensor:
    """[groups, kept in each], counted from the start of each conv group."""
    owner = index // (width // groups)
    if len(index) % groups or not owner.equal(torch.arange(groups).repeat_interleave(len(index) // groups)):
        raise ParingError("each group of a grouped conv must keep the same number of its own channels")
    return (index % (width // groups)).reshape(groups, -1)


def gather_channels(module: nn.Module, side: str, index: Tensor) -> None:
    """Keep the channels in `index`, in that order. The Parameter objects stay the same."""
    width = width_of(module, side)
    assert width is not None
    depthwise, groups = is_depthwise(module), int(getattr(module, "groups", 1))
    local = None if depthwise else _by_group(index, width, groups)
    for tensor in _tensors(module):
        if side == "out":
            tensor.data = tensor.data[index.to(tensor.device)]
        elif tensor.dim() > 1 and local is not None:
            parts = zip(tensor.data.chunk(groups), local.to(tensor.device), strict=True)
            tensor.data = torch.cat([part[:, kept] for part, kept in parts])
        tensor.grad = None
    if isinstance(module, nn.LayerNorm):
        module.normalized_shape = (len(index),)
    names = ["in_channels", "out_channels", "groups"] if depthwise else [f"{side}_channels", f"{side}_features"]
    for name in (*names, "num_features", "num_parameters"):
        if name in vars(module):
            setattr(module, name, len(index))


def remove_channels(model: nn.Module, cuts: Cuts) -> None:
    for name, sides in cuts.items():
        module = model.get_submodule(name)
        for side, removed in sides.items():
            gone = set(removed)
            kept = [channel for channel in range(width_of(module, side) or 0) if channel not in gone]
            gather_channels(module, side, torch.tensor(kept, dtype=torch.long))


@contextmanager
def undone(model: nn.Module, names: Sequence[str]) -> Iterator[None]:
    """Take back whatever edits are made to the named modules within."""
    modules = [model.get_submodule(name) for name in names]
    tensors = [(tensor, tensor.data) for module in modules for tensor in _tensors(module)]
    sizes = [{key: value for key, value in vars(module).items() if key in _SIZES} for module in modules]
    try:
        yield
    finally:
        for tensor, data in tensors:
            tensor.data = data
        for module, size in zip(modules, sizes, strict=True):
            vars(module).update(size)
