"""The sets of channels that must be removed or reordered together, from Torch-Pruning's dependency graph.

The graph is a guess about operators that it does not know, so callers try each edit before they trust it.
"""

import copy
import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from paring.errors import ParingError
from paring.layers.channel_edits import is_depthwise, width_of
from paring.layers.compressed import masked_layers
from paring.layers.recipe import recipe_of
from paring.layers.running import Inputs, arguments, device_of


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


def _bound_index_maps(graph: Any, widest: int) -> None:
    """Around a transformer's reshapes the index maps feed on each other, until memory runs out."""

    def bounded(mapping: Callable[[list[Any]], list[Any]], indices: list[Any]) -> list[Any]:
        if len(mapped := mapping(indices)) > widest or any(not 0 <= index.idx < widest for index in mapped):
            raise OverflowError
        return mapped

    for node in graph.module2node.values():
        for dependency in node.dependencies:
            dependency.index_mapping = [m and partial(bounded, m) for m in dependency.index_mapping]


def _unmasked_copy(model: nn.Module) -> nn.Module:
    twin = copy.deepcopy(model).eval()
    for layer in masked_layers(twin).values():
        layer.mask = None
    return twin


def channel_groups(model: nn.Module, example_input: Inputs) -> list[ChannelGroup]:
    import torch_pruning

    if recipe_of(model).keys() & {"fold", "quant"}:
        raise ParingError("edit channels before fold_bn and quantize")
    twin = _unmasked_copy(model).requires_grad_()
    names = {module: name for name, module in twin.named_modules()}
    holders = Counter(id(p) for module in twin.modules() for p in module.parameters(recurse=False))
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        graph = torch_pruning.DependencyGraph().build_dependency(twin, arguments(twin, example_input), verbose=False)

    _bound_index_maps(graph, max(width_of(module, side) or 0 for module in names for side in ("in", "out")))
    groups: list[ChannelGroup] = []
    covered: set[str] = set()
    for root, name in names.items():
        plain = isinstance(root, nn.Conv1d | nn.Conv2d | nn.Linear) and not is_depthwise(root)
        if not plain or name in covered or root not in graph.module2node:
            continue
        group = ChannelGroup(name, width_of(root, "out") or 0)
        groups.append(group)
        try:
            prune = graph.get_pruner_of_module(root).prune_out_channels
            # It would work out its index maps again for each group, slowly and without the bounds.
            with patch.object(torch_pruning.dependency.index_mapping, "update_index_mapping"):
                items = graph.get_pruning_group(root, prune, list(range(group.width))).items
        except Exception:  # its index maps fail in many ways on reshapes that it does not know
            group.obstacle = "Torch-Pruning cannot follow its channels"
            continue
        found: dict[tuple[nn.Module, str], set[tuple[int, int]]] = {}
        for item in items:
            module = item.dep.target.module
            if isinstance(module, nn.Parameter):
                group.obstacle = "its channels meet a bare parameter, which cannot be resized"
            elif module in names and item.idxs and getattr(module, "num_parameters", None) != 1:
                two_sided = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear) and not is_depthwise(module)
                side = "in" if two_sided and not graph.is_out_channel_pruning_fn(item.dep.handler) else "out"
                found.setdefault((module, side), set()).update(zip(item.root_idxs, item.idxs, strict=True))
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
