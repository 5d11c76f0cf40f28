"""Weights that torch computes from other parameters: by `parametrize`, or by the older hooks such as `weight_norm`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from paring.graph.calls import in_mode
from paring.graph.trees import NamedTensors


def source_of(module: nn.Module) -> Any:
    """Return the list of parametrizations, which is a module, or the hook that computes the module's `weight`.

    It is None if there is none, or if any other tensor of the module is parametrized.
    """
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
    """Return the parameters from which the weight is computed, the largest first."""
    # These are the names that torch gives them: under pruning or a spectral norm, a weight norm, and `parametrize`.
    prefixes = ("weight_orig", "weight_v", "weight_g", "parametrizations.")
    originals = [(name, parameter) for name, parameter in module.named_parameters() if name.startswith(prefixes)]
    return dict(sorted(originals, key=lambda entry: -entry[1].numel()))


def computed_weight(module: nn.Module) -> Tensor:
    """Compute the weight without changing any state. A spectral norm's power iteration is left to `advance`."""
    source = source_of(module)
    if isinstance(source, nn.Module):  # a list of parametrizations, and not a hook
        with in_mode(source, training=False):
            weight: Tensor = source()
    elif isinstance(source, BasePruningMethod):
        weight = source.apply_mask(module)
    elif isinstance(source, SpectralNorm):
        weight = source.compute_weight(module, do_power_iteration=False)
    else:  # the hook of `weight_norm`
        weight = source.compute_weight(module)
    return weight


@torch.no_grad()
def advance(module: nn.Module) -> None:
    """Update the state of a parametrization, as a forward pass in training does."""
    source = source_of(module)
    if isinstance(source, nn.Module) and next(source.buffers(), None) is not None:
        source()  # the call updates those buffers, such as a spectral norm's vectors


@torch.no_grad()
def state_giving(module: nn.Module, weight: Tensor) -> NamedTensors:
    """Return the parameters and buffers from which torch would compute `weight`, by their names in `module`.

    For a parametrization other than a weight norm or a spectral norm this is only a guess, and may be empty.
    """
    source = source_of(module)
    names = list(originals_of(module))
    is_hook = not isinstance(source, nn.Module)
    # `step` is the only parametrization in torch's list, or the hook.
    step = source[0] if isinstance(source, nn.Module) and len(source) == 1 else source  # type: ignore[arg-type,index]
    if type(step).__name__.endswith("WeightNorm"):
        norm = torch.norm_except_dim(weight, pow=2, dim=step.dim)
        length = "weight_g" if is_hook else "parametrizations.weight.original0"
        direction = "weight_v" if is_hook else "parametrizations.weight.original1"
        # The direction is divided by its own norm, so a row of zeros gets ones there. Its length of 0 keeps it zero.
        return {direction: torch.where(norm > 0, weight, 1.0), length: norm}
    if type(step).__name__.endswith("SpectralNorm") and weight.dim() > 1:
        prefix = "weight" if is_hook else "parametrizations.weight.0."
        u = module.get_buffer(f"{prefix}_u")
        v = module.get_buffer(f"{prefix}_v")
        # The weight is divided by u' W v, so u is scaled to make that divisor 1.
        return {names[0]: weight, f"{prefix}_u": u / (u @ weight.movedim(step.dim, 0).flatten(1) @ v)}
    return {names[0]: weight} if module.get_parameter(names[0]).shape == weight.shape else {}
