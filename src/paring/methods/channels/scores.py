"""Scoring how much each channel of a group matters, so that those with the lowest scores can be removed.

A group is a set of channels that several modules share, so that a channel must be removed from all of them at once.
Those modules are its `members`: the `producers` write the channels, the `readers` take them as input, and there may be
norms in between. A group is named by its `root`, the first producer.

`member.totals` turns a value for each of the module's own channels into a sum for each of the group's channels.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from paring.graph.calls import device_of, in_mode
from paring.graph.channels.attention import opened_attention
from paring.graph.channels.groups import ChannelGroup
from paring.graph.inputs import Batch
from paring.graph.trees import NamedTensors, on_device
from paring.graph.weights import channel_axis, groups_of, transposed_if_needed
from paring.layers.recipe import note_fallback
from paring.scoring.classes import ClassScorer
from paring.scoring.scorer import Scorer, batch_loss

SCORES = ("l1", "bn_scale", "taylor", "obs")
Loss = Callable[[nn.Module, Any], Tensor]
"""A function that takes the model and a batch, and returns the loss on that batch."""


@torch.no_grad()
def weight_scores(model: nn.Module, group: ChannelGroup, score: str) -> Tensor:
    """Return a score for each of the group's channels, as its share of the group's total.

    With `score="bn_scale"` it comes from the scales of the batch norms, and otherwise from the L1 norms of the weights.
    """
    if score == "bn_scale":
        scales = []
        for member in group.members:
            norm = model.get_submodule(member.name)
            if isinstance(norm, _BatchNorm) and norm.affine:
                scales.append(member.totals(norm.weight.abs()))
        if scales:
            by_norm = torch.stack(scales)
            return by_norm.sum(0) / by_norm.sum().clamp_min(1e-30)
        note_fallback(model, group.root, "scored by L1: it has no batch norm")
    shares = []
    for member in (*group.producers.values(), *group.readers.values()):
        module = model.get_submodule(member.name)
        weight = module.get_parameter("in_proj_weight" if isinstance(module, nn.MultiheadAttention) else "weight")
        magnitude = transposed_if_needed(module, weight).abs().float()  # with the outputs on the first axis
        if member.side == "out":  # a producer, whose weight has a row for each channel
            l1_norms = member.totals(magnitude.flatten(1).sum(1))
        else:  # a reader, whose weight has a column for each channel
            # The axes are [conv groups, outputs of a group, inputs of a group, kernel positions].
            by_conv_group = magnitude.reshape(groups_of(module), -1, magnitude.shape[1], magnitude[0, 0].numel())
            l1_norms = member.totals(by_conv_group.sum((1, 3)).flatten())
        shares.append(l1_norms / l1_norms.sum().clamp_min(1e-30))
    return torch.stack(shares).mean(0)


def taylor_scores(model: nn.Module, groups: Sequence[ChannelGroup], batches: Iterable[Any], loss: Loss) -> NamedTensors:
    """Return the Taylor score of each group's channels (Molchanov et al., 2019).

    That is the first-order change in a sample's loss if the channel were zero, squared and summed over the samples.
    """
    gates: NamedTensors = {}

    def gate(name: str, module: nn.Module, args: Any) -> Tensor:
        """Multiply the layer's input by a gate of ones, one for each sample and channel.

        The gradient of such a one is, up to its sign, the first-order change in the loss if it were zero.
        """
        x: Tensor = args[0]
        axis = channel_axis(module) % x.dim()
        shape = [size if dim in (0, axis) else 1 for dim, size in enumerate(x.shape)]
        gates[name] = x.new_ones(shape, requires_grad=True)
        return x * gates[name]

    scores: dict[str, Any] = defaultdict(float)
    # `opened_attention` makes an attention call layers such as `out_proj`, so that their hooks run.
    with ExitStack() as hooks, in_mode(model, training=False), torch.enable_grad(), opened_attention(model):
        for name in {name for group in groups for name in group.readers}:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(gate, name)))
        for batch in batches:
            gates.clear()
            batch_total = loss(model, batch)  # this fills `gates`
            grads = torch.autograd.grad(batch_total, list(gates.values()), materialize_grads=True)
            change = {name: grad.flatten(1).float() for name, grad in zip(gates, grads, strict=True)}
            for group in groups:
                # A reader that did not run on this batch has no gate.
                by_reader = [member.totals(change[name]) for name, member in group.readers.items() if name in change]
                # Each is [samples, channels]. If their lengths differ, all are cut to the shortest.
                rows = min(map(len, by_reader))
                change_by_sample = torch.stack([values[:rows] for values in by_reader]).sum(0)
                scores[group.root] += change_by_sample.square().sum(0)
    return scores


def summed_loss(task: Scorer, model: nn.Module, batch: Batch) -> Tensor:
    """Sum the loss over the samples, so that the gradient for each does not depend on the size of its batch."""
    inputs, labels = batch[:2]
    return batch_loss(task, model, inputs, on_device(labels, device_of(model))) * len(labels)


CLASSIFICATION_LOSS = partial(summed_loss, ClassScorer())
