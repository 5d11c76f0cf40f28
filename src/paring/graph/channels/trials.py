"""Checking that channels can safely be cut out of a model, by trying it on a copy with random weights.

The copy runs once with those channels masked, and once with them really removed. Both must give the same results.

A "group" is a set of channels, across several modules, that must be removed together. Its `members` each name a module
and a "side" of it, such as "in" or "out". "Cuts" are {module: {side: the channels to remove}}.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paring.graph.calls import probe, same_output
from paring.graph.channels.attention import opened_attention
from paring.graph.channels.edits import Cuts, kept_channels, remove_channels, undone
from paring.graph.channels.groups import ChannelGroup, cuts_for
from paring.graph.inputs import Inputs
from paring.graph.modes import TorchFunction, function_name
from paring.graph.weights import WEIGHTED, channel_axis


class Ranking(TorchFunctionMode):
    """Sets `seen` if a model ranks its results, as a detector does. A rounding error can then reorder its output."""

    seen = False

    def __torch_function__(self, func: TorchFunction, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= function_name(func) in ("topk", "sort", "argsort", "nms")
        return func(*args, **(kwargs or {}))


def _silenced(gone: Sequence[int], module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Set these channels of a layer's input to zero, as a forward pre-hook."""
    x, *others = args
    index = x.new_tensor(gone, dtype=torch.long)
    return x.index_fill(channel_axis(module), index, 0), *others


def _normalised_without(gone: Sequence[int], norm: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Compute a group norm as if these channels were gone, as a forward hook."""
    kept = kept_channels(norm.num_channels, gone).to(output.device)
    weight, bias = (None if tensor is None else tensor[kept] for tensor in (norm.weight, norm.bias))
    return output.index_copy(1, kept, F.group_norm(args[0][:, kept], norm.num_groups, weight, bias, norm.eps))


def masked(model: nn.Module, cuts: Cuts) -> ExitStack:
    """Return a context in which no layer reads the channels in `cuts`, and no group norm counts them."""
    stack = ExitStack()
    stack.enter_context(opened_attention(model))  # makes attentions call their inner layers, so that hooks run
    for name, sides in cuts.items():
        module = model.get_submodule(name)
        if "in" in sides:
            stack.enter_context(module.register_forward_pre_hook(partial(_silenced, sides["in"])))
        # Only a group norm with several channels in a group lets the removed channels affect the others.
        elif isinstance(module, nn.GroupNorm) and module.num_groups < module.num_channels:
            stack.enter_context(module.register_forward_hook(partial(_normalised_without, sides["out"])))
    return stack


def _results(model: nn.Module, example: Inputs, cuts: Cuts) -> list[Tensor]:
    """Run the model with the channels in `cuts` masked, and return each layer's output without those channels.

    The model's own output comes last. It is left out if the model ranks its results.
    """
    results: list[Tensor] = []

    def record_output(name: str, layer: nn.Module, args: Any, output: Tensor) -> None:
        axis = channel_axis(layer)
        kept = kept_channels(output.shape[axis], cuts.get(name, {}).get("out", ()))
        results.append(output.index_select(axis, kept.to(output.device)))

    with masked(model, cuts) as stack, Ranking() as ranking:
        for name, layer in model.named_modules():
            if isinstance(layer, WEIGHTED):
                stack.enter_context(layer.register_forward_hook(partial(record_output, name)))
        output = probe(model, example)  # in evaluation, and flattened to one vector
    return results if ranking.seen else [*results, output]


def is_exact(trial: nn.Module, cuts: Cuts, example: Inputs) -> bool:
    """Return whether the model computes the same with the `cuts` made as with their channels masked.

    `trial` is a copy of the model with random weights, from `groups.scrambled`. It is left as it was.
    """
    expected = _results(trial, example, cuts)
    with undone(trial, list(cuts)):
        try:
            remove_channels(trial, cuts)
            actual = _results(trial, example, {})
        except Exception:  # a width written into the model's own forward can fail in any way
            return False
    return len(actual) == len(expected) and all(map(same_output, expected, actual))


def _quarter_of(group: ChannelGroup) -> Tensor:
    """Return a random quarter of the group's channels, at the same positions in each of its equal parts."""
    # `group.run` is the number of channels in one part.
    places = torch.randperm(group.run, generator=torch.Generator().manual_seed(0))
    return group.channels_at(places[: max(group.run // 4, 1)])


def verdicts(trial: nn.Module, groups: Sequence[ChannelGroup], example: Inputs) -> Iterator[bool]:
    """Yield whether each group is safe to cut. All are tried at once, and if that fails, each half is tried in turn.

    A single group that fails is changed in place and tried again, in up to two ways:

    1. Its `sizes`, which the forward passes to calls such as `view`, become members, so that a cut overrides them.
    2. Its "number" members, which are attributes such as `num_heads`, are dropped, so that a cut leaves them alone. The
       forward may use such an attribute for more than a size, for instance to work out a scale.
    """
    if not groups or is_exact(trial, cuts_for(groups, {group.root: _quarter_of(group) for group in groups}), example):
        yield from [True] * len(groups)
        return
    group = groups[0]
    if len(groups) > 1:
        middle = len(groups) // 2
        yield from verdicts(trial, groups[:middle], example)
        yield from verdicts(trial, groups[middle:], example)
    elif group.sizes:
        group.members = group.members + group.sizes
        group.sizes = []
        yield from verdicts(trial, groups, example)
    # The first word of a side is its kind, as in "number num_heads".
    elif {"size", "number"} <= {member.side.split()[0] for member in group.members}:  # it has both kinds
        group.members = [member for member in group.members if not member.side.startswith("number")]
        yield from verdicts(trial, groups, example)
    else:
        yield False
