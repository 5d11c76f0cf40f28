"""Moving and averaging weights between models of one architecture.

Only the parameters and the batch norm (BN) statistics are averaged. The rest of a model's state, such as its pruning
masks and the ranges of its quantizers, is copied.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from paring.errors import ParingError, name_some
from paring.graph.states import assign_state
from paring.graph.trees import NamedTensors
from paring.layers.adoption import uncompiled


def averaged_tensors(model: nn.Module) -> NamedTensors:
    """Return the parameters and BN statistics, but no masks, ranges or counters. A shared tensor appears once."""
    statistics = [(name, x) for name, x in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    return {name: x.detach() for name, x in (*model.named_parameters(), *statistics) if x.is_floating_point()}


def require_same_layout(source: NamedTensors, target: NamedTensors, what: str) -> None:
    """Refuse two states that differ in names or shapes. `what` starts the message."""
    problems = [f"{name} is missing" for name in target if name not in source]
    problems += [f"{name} is unexpected" for name in source if name not in target]
    problems += [
        f"{name} is {tuple(source[name].shape)} instead of {tuple(tensor.shape)}"
        for name, tensor in target.items()
        if name in source and source[name].shape != tensor.shape
    ]
    if problems:
        raise ParingError(f"{what}: {name_some(problems)}")


@torch.no_grad()
def blend(source: NamedTensors, target: NamedTensors, decay: float) -> None:
    """Set each tensor of `target` to decay x target + (1 - decay) x source, matching them by name."""
    if not target:  # torch's `_foreach` functions refuse an empty list
        return
    targets = list(target.values())
    sources = [source[name].to(tensor) for name, tensor in target.items()]
    if decay == 0:
        torch._foreach_copy_(targets, sources)
    else:
        torch._foreach_lerp_(targets, sources, 1 - decay)


def sync_weights_to(source: nn.Module, target: nn.Module, decay: float = 0.0) -> None:
    """Blend the parameters and BN statistics of `source` into `target`, and copy its masks and ranges."""
    source, target = uncompiled(source), uncompiled(target)
    if source is target:
        raise ParingError("cannot sync a model to itself")
    if not 0 <= decay <= 1:
        raise ParingError(f"decay={decay} must be from 0 to 1")
    state = source.state_dict(keep_vars=True)
    require_same_layout(state, target.state_dict(), "the source has another architecture than the target")
    source_tensors = averaged_tensors(source)
    target_tensors = averaged_tensors(target)
    require_same_layout(source_tensors, target_tensors, "the source shares other tensors than the target")
    blend(source_tensors, target_tensors, decay)
    # The blended tensors are recognised by their memory, since the state dict lists a shared tensor under each name.
    blended = {tensor.data_ptr() for tensor in source_tensors.values()}
    assign_state(target, {name: tensor for name, tensor in state.items() if tensor.data_ptr() not in blended})


def get_weights(model: nn.Module) -> list[NDArray[Any]]:
    """Return copies of everything in the state dict, in its order. NumPy has no bfloat16, so that becomes float32."""
    tensors = model.state_dict().values()
    return [(t.float() if t.dtype == torch.bfloat16 else t).cpu().numpy().copy() for t in tensors]


def set_weights(model: nn.Module, weights: Sequence[NDArray[Any]]) -> None:
    """Load the arrays that `get_weights` gave. Nothing changes unless every array fits."""
    current = model.state_dict()
    if len(weights) != len(current):
        raise ParingError(f"the model holds {len(current)} arrays, but {len(weights)} were given")
    state = {name: torch.from_numpy(np.array(array)) for name, array in zip(current, weights, strict=True)}
    require_same_layout(state, current, "the arrays do not fit the model")
    assign_state(model, state)


def decay_with_warmup(decay: float, step: int) -> float:
    """Return a moving average's decay at `step`, lowered early on so that the average soon forgets where it started."""
    return min(decay, (1 + step) / (10 + step))  # the limit is 0.1 at step 0, and rises towards 1
