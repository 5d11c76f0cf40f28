"""Reordering channels so that N:M masks keep more of the large weights. The model's output stays the same.

A group is a set of channels that must be reordered in several modules at once, such as one conv's outputs and the next
conv's inputs. Each of those is a member of the group.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from paring.algorithms.permutation import search_permutation
from paring.formats.nm import require_pattern
from paring.graph.calls import probe, same_output
from paring.graph.channels.edits import gather_channels, undone, width_of
from paring.graph.channels.groups import ChannelGroup, channel_groups, scrambled
from paring.graph.inputs import Inputs
from paring.layers.adoption import uncompiled
from paring.layers.compressed import masked_layers
from paring.layers.masks import Layers, keep_zeros
from paring.layers.pruners import prunable_layers
from paring.layers.selection import LayerTypes
from paring.system.progress import Progress, counted


def _reorder(model: nn.Module, group: ChannelGroup, order: Tensor) -> None:
    """Put the group's channels in this order, in every member."""
    for name, side, channels in group.members:  # the side says which channels, such as the inputs or the outputs
        module = model.get_submodule(name)
        # Row c of `channels` lists the module's own channels that belong to the group's channel c, padded with -1.
        is_real = channels >= 0
        index = torch.arange(width_of(module, side) or 0)  # the channels outside the group stay where they are
        index[channels[is_real]] = channels[order][is_real]
        gather_channels(module, side, index)  # the module's channel i becomes what was its channel `index[i]`


def _energies(group: ChannelGroup, to_prune: Layers, m: int) -> list[Tensor]:
    """Return the squared weights of each layer of `to_prune` that reads the group, as shares of the layer's total.

    Each tensor is [rows, the group's channels]. A layer counts only if it reads the channels in order, from the start
    of a block of `m`.
    """
    energies = []
    for name, _, channels in group.readers.values():
        first = int(channels[0, 0])
        if name in to_prune and first % m == 0 and channels.flatten().equal(torch.arange(group.width) + first):
            energy = to_prune[name].raw_weight.detach().float().square()
            energy = energy / energy.sum().clamp_min(1e-30)
            # Take the group's input channels as the columns, with a row for each output and position of the kernel.
            energies.append(energy[:, first : first + group.width].movedim(1, -1).flatten(0, -2))
    return energies


def permute_channels(
    model: nn.Module,
    example_input: Inputs,
    n: int = 2,
    m: int = 4,
    *,
    exclude: Collection[str] = (),
    layer_types: LayerTypes | None = None,
    progress: Progress | None = None,
) -> list[str]:
    """Reorder channels in place, ahead of N:M pruning. Returns the layers whose outputs were reordered.

    Each order is first tried on a copy with random weights, and dropped if it changes that copy's output.
    """
    require_pattern(n, m)
    model = uncompiled(model)
    to_prune = prunable_layers(
        model, exclude=exclude, layer_types=layer_types, min_inputs=m, example_input=example_input
    )
    keep_zeros(model)  # gives masks to the layers that were pruned elsewhere, so that they are skipped below
    trial = scrambled(model)  # the copy with random weights
    masked = masked_layers(model)
    expected = probe(trial, example_input)  # its output, as one vector
    reordered = []
    for group in counted(channel_groups(model, example_input), "Reordering channels", progress):
        # Skip a group that cannot be reordered, or that is divided into parts, as by a grouped conv. Also skip one with
        # a member that is masked already, since another order would scatter the groups or blocks of that mask.
        if group.obstacle or group.parts > 1 or any(member.name in masked for member in group.members):
            continue
        energies = _energies(group, to_prune, m)
        if not energies:
            continue
        order = search_permutation(torch.cat(energies), n, m)
        if order is None:
            continue
        with undone(trial, [member.name for member in group.members]):  # undoes the edit afterwards
            _reorder(trial, group, order)
            safe = same_output(expected, probe(trial, example_input))
        if safe:
            _reorder(model, group, order)
            reordered.append(group.root)  # the first layer that writes these channels
    return reordered
