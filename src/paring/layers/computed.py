"""Weights that torch computes from other parameters: by `parametrize`, or by the older hooks such as `weight_norm`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from paring.graph.calls import in_mode


def source_of(module: nn.Module) -> Any:
    """What computes the module's `weight`, or None. Any other computed tensor also gives None."""
    if parametrize.is_parametrized(module):
        lists: Any = module.parametrizations
        return lists["weight"] if list(lists) == ["weight"] else None
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm | SpectralNorm) and hook.name == "weight":
            return hook
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == "weight":
            return hook
    return None


def originals_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters behind the weight, the largest first."""
    own = ("weight_orig", "weight_v", "weight_g", "parametrizations.")
    found = [(name, parameter) for name, parameter in module.named_parameters() if name.startswith(own)]
    return dict(sorted(found, key=lambda entry: -entry[1].numel()))


def computed_weight(module: nn.Module) -> Tensor:
    """Reading it changes nothing: a spectral norm takes its step in `advance`."""
    source: Any = source_of(module)
    if isinstance(source, nn.Module):
        with in_mode(source, training=False):
            weight: Tensor = source()
    elif isinstance(source, BasePruningMethod):
        weight = source.apply_mask(module)
    else:
        weight = source.compute_weight(module, *[False] * isinstance(source, SpectralNorm))
    return weight


@torch.no_grad()
def advance(module: nn.Module) -> None:
    """What a forward pass in training does to the state of a parametrization."""
    if isinstance(source := source_of(module), nn.Module) and next(source.buffers(), None) is not None:
        source()


@torch.no_grad()
def state_giving(module: nn.Module, weight: Tensor) -> dict[str, Tensor]:
    """The values of the originals and buffers from which `weight` would be computed, as far as there are any."""
    source, names = source_of(module), list(originals_of(module))
    step = source[0] if isinstance(source, nn.Module) and len(source) == 1 else source  # type: ignore[arg-type,index]
    if type(step).__name__.endswith("WeightNorm"):
        norm = torch.norm_except_dim(weight, 2, step.dim)
        direction, length = ("weight_v", "weight_g") if step is source else (names[0][:-1] + end for end in "10")
        return {direction: torch.where(norm > 0, weight, 1.0), length: norm}
    if type(step).__name__.endswith("SpectralNorm") and weight.dim() > 1:
        prefix = "weight" if step is source else "parametrizations.weight.0."
        left, right = (module.get_buffer(f"{prefix}_{name}") for name in "uv")
        return {names[0]: weight, f"{prefix}_u": left / (left @ weight.movedim(step.dim, 0).flatten(1) @ right)}
    return {names[0]: weight} if module.get_parameter(names[0]).shape == weight.shape else {}
