"""Helpers with which the compression callbacks work inside a user's own Trainer and LightningModule."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from paring.errors import ParingError
from paring.layers.compressed import COMPRESSED_TYPES


def share_buffers(model: nn.Module, trainer: Trainer) -> None:
    """Copy rank 0's float32 buffers, which hold norms' statistics and quantizers' ranges, to every other rank."""
    if trainer.world_size <= 1:
        return
    buffers = [buffer for buffer in model.buffers() if buffer.dtype == torch.float32]
    if buffers:
        flat = torch.cat([buffer.flatten() for buffer in buffers])
        torch.distributed.broadcast(flat, src=0)
        for buffer, part in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
            buffer.copy_(part.reshape(buffer.shape))


def module_name(pl_module: LightningModule, given: str | None) -> str:
    """Return the path of the module to compress.

    That is `given` if the user named one, or else the only child that has layers, or else '' for the whole module.
    """
    if given is not None:
        return given
    layer_types = tuple(COMPRESSED_TYPES)  # the classes of layers that can be compressed
    with_layers = [
        name for name, child in pl_module.named_children() if any(isinstance(m, layer_types) for m in child.modules())
    ]
    # The only child with layers is the model, provided that it is neither a single layer nor an uncallable container.
    if len(with_layers) == 1 and not isinstance(
        pl_module.get_submodule(with_layers[0]), (*layer_types, nn.ModuleList, nn.ModuleDict)
    ):
        return with_layers[0]
    # The whole module is compressed. Without a `forward` of its own it cannot be called, and is refused.
    if type(pl_module).forward is LightningModule.forward:
        raise ParingError("give the LightningModule a forward, or name the attribute to compress with module=")
    return ""


def after_next(pl_module: LightningModule, hook: str, work: Callable[..., None]) -> None:
    """Run `work` once, right after the next call of the module's method `hook`, and with the same arguments.

    This is for the moments at which Lightning calls no hook of a callback.
    """
    original = getattr(pl_module, hook)

    def wrapper(*args: Any, **kwargs: Any) -> None:
        delattr(pl_module, hook)  # the wrapper removes itself
        original(*args, **kwargs)
        work(*args, **kwargs)

    setattr(pl_module, hook, wrapper)


def require_supported(trainer: Trainer) -> None:
    """Refuse a precision or a strategy under which compression would not work."""
    if trainer.precision.endswith("-true") and trainer.precision != "32-true":
        raise ParingError(f"precision={trainer.precision} is not supported; use 32-true, bf16-mixed or 16-mixed")
    # Refuse a strategy that spawns or forks its processes. Only plain DDP's start method, "popen", works.
    if getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise ParingError("ddp_spawn and ddp_notebook would hand back an uncompressed model; use strategy='ddp'")
