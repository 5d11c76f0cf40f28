"""The sets of channels that must be removed or reordered together, from Torch-Pruning's dependency graph.

The graph is a guess about operators that it does not know, so callers try each edit before they trust it.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.calls import copy_of, device_of, widened
from paring.graph.channels.edits import is_depthwise, width_of
from paring.graph.dependencies import Dependencies, UnfollowableError
from paring.graph.inputs import Inputs
from paring.progress import Progress, counted


class Member(NamedTuple):
    """One side of one module. Row c of `channels` holds its channels that belong to the group's channel c."""

    name: str
    side: str
    channels: Tensor


@dataclass
class ChannelGroup:
    root: str
    width: int
    members: list[Member] = field(default_factory=list)
    parts: int = 1
    """Grouped convs split the channels into this many runs, which must stay equal in size."""
    obstacle: str | None = None

    def layers(self, model: nn.Module, side: str) -> list[Member]:
        """The convs and linear layers that produce ("out") or consume ("in") these channels."""
        kinds = (nn.Conv1d, nn.Conv2d, nn.Linear)
        return [m for m in self.members if m.side == side and isinstance(model.get_submodule(m.name), kinds)]


def _add_member(group: ChannelGroup, name: str, module: nn.Module, side: str, pairs: set[tuple[int, int]]) -> None:
    counts = Counter(root for root, _ in pairs)
    width = width_of(module, side)
    if width is None:
        group.obstacle = f"its channels pass through {name or 'a bare parameter'}, which cannot be resized"
    elif len(counts) != group.width or len(set(counts.values())) != 1 or max(c for _, c in pairs) >= width:
        group.obstacle = f"its channels do not map one to one onto those of {name}"
    else:
        channels = torch.tensor([channel for _, channel in sorted(pairs)]).reshape(group.width, -1)
        group.members.append(Member(name, side, channels))
        if not is_depthwise(module):
            group.parts = math.lcm(group.parts, int(getattr(module, "groups", 1)))


def _unmasked_copy(model: nn.Module) -> nn.Module:
    twin = widened(copy_of(model)).eval()
    for layer in (module for module in twin.modules() if getattr(module, "has_slots", False)):
        layer.register_buffer("mask", None)
    return twin


def channel_groups(model: nn.Module, example_input: Inputs, progress: Progress | None = None) -> list[ChannelGroup]:
    linked = (getattr(m, "norm", None) or m.weight_quantizer for m in model.modules() if getattr(m, "has_slots", False))
    if any(part is not None for part in linked):
        raise ParingError("edit channels before fold_bn and quantize")
    twin = _unmasked_copy(model).requires_grad_()
    names = {module: name for name, module in twin.named_modules()}
    holders = Counter(id(p) for module in twin.modules() for p in module.parameters(recurse=False))
    widest = max(width_of(module, side) or 0 for module in names for side in ("in", "out"))
    dependencies = Dependencies(twin, example_input, widest)
    roots = [m for m in names if isinstance(m, nn.Conv1d | nn.Conv2d | nn.Linear) and not is_depthwise(m)]
    groups: list[ChannelGroup] = []
    covered: set[str] = set()
    for root in counted(roots, "Following channels", progress):
        if names[root] in covered or root not in dependencies or width_of(root, "out") is None:
            continue
        group = ChannelGroup(names[root], width_of(root, "out") or 0)
        groups.append(group)
        try:
            reached = dependencies.reach(root, group.width)
        except UnfollowableError:
            group.obstacle = "Torch-Pruning cannot follow its channels"
            continue
        found: dict[tuple[nn.Module, str], set[tuple[int, int]]] = {}
        for (module, outputs), channels in reached.items():
            if isinstance(module, nn.Parameter):
                group.obstacle = "its channels meet a bare parameter, which cannot be resized"
            elif module in names and getattr(module, "num_parameters", None) != 1:
                side = "in" if module in roots and not outputs else "out"
                found.setdefault((module, side), set()).update((ours, its) for its, ours in channels.items())
        for (module, side), pairs in found.items():
            _add_member(group, names[module], module, side, pairs)
            if any(holders[id(p)] > 1 for p in module.parameters(recurse=False)):
                group.obstacle = f"{names[module]} shares its weight"
            if side == "out":
                covered.add(names[module])
        if group.obstacle is None and not group.layers(model, "in"):
            group.obstacle = "its channels are the model's output"
    return groups


def scrambled(model: nn.Module) -> nn.Module:
    """A copy in which every channel matters and differs, so that no wrong edit can pass for a right one."""
    twin = _unmasked_copy(model)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in twin.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator).to(device_of(twin))
            if parameter.dim() > 1 and name.endswith("weight"):
                parameter.copy_(noise / math.sqrt(parameter[0].numel()))
            else:
                parameter.copy_(noise * 0.1 + (0 if name.endswith("bias") else 1))
        for module in twin.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.reset_running_stats()
    return twin
