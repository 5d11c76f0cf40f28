"""Removing or reordering the channels of single modules. A model's recipe replays its removals with these functions.

A "side" is a string that says which part of a module an edit changes. Its words in capitals stand for values:

    in, out                 the input or the output channels of a layer or a norm
    tensor NAME AXIS        one axis of a parameter or a buffer that the forward uses directly
    number NAME             an attribute that the forward uses as a size, such as `num_heads`
    size CALL PLACE WIDTH   a size that the forward passes to a call such as `view`: the call's number, the argument's
                            position, and the width before any cut; see `sizes.py`
    unflattened PLACE       the size at this position of an `nn.Unflatten`
    input HEIGHT WIDTH      the size to which the whole model scales its images
    window STEPS            how much of its padding the whole model keeps; see `resolution.Windowed`
    bypassed LENGTH         a whole block, which then returns its input, in a tuple of that length unless it is 0

For example, the cuts {"conv1": {"out": [0, 3]}, "conv2": {"in": [0, 3]}} remove two channels between two convs. A
model's "recipe" is the record of what was done to it, from which its shapes can be rebuilt.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from paring.errors import ParingError
from paring.graph.channels.attention import NarrowAttention, avoid_fused_encoders, has_plain_heads
from paring.graph.channels.sizes import override_size
from paring.graph.resolution import Resize, set_resolution
from paring.graph.trees import NamedTensors
from paring.graph.weights import WEIGHTED, TurnedLinear, as_linear_layers, groups_of, transposed_if_needed

Cuts = Mapping[str, Mapping[str, Sequence[int]]]
"""{module: {side: the channels to remove}}"""
PlainCuts = dict[str, dict[str, list[int]]]
"""Cuts as a recipe stores them."""


def is_depthwise(module: nn.Module) -> bool:
    """Return whether the module has one filter for each channel. A conv with a single channel is an ordinary one."""
    return isinstance(module, _ConvNd) and 1 < module.groups == module.in_channels == module.out_channels


def width_of(module: nn.Module, side: str) -> int | None:
    """Return the number of channels on one side, or None if this module's channels cannot be edited."""
    match side.split():
        case ["tensor", name, axis]:
            return int(getattr(module, name).shape[int(axis)])
        case ["unflattened", place]:
            return int(cast(Any, module).unflattened_size[int(place)])
        case ["number", name]:
            return int(getattr(module, name))
        case ["size", _, _, width]:
            return int(width)
    if isinstance(module, WEIGHTED) and "weight" not in module._parameters:
        return None  # the weight is computed, as under weight_norm
    if has_plain_heads(module) and side == "out":  # torch's own `MultiheadAttention`
        return int(3 * module.num_heads * module.head_dim)  # queries, keys and values
    match module:
        case _ConvNd():
            return module.in_channels if side == "in" else module.out_channels
        case nn.Linear():
            return module.in_features if side == "in" else module.out_features
        case _NormBase():
            return module.num_features
        case nn.GroupNorm():
            return module.num_channels
        case nn.LayerNorm() if len(module.normalized_shape) == 1:
            return module.normalized_shape[0]
        case nn.PReLU():
            return module.num_parameters
    return None


def _tensors(module: nn.Module) -> NamedTensors:
    """Return the module's own parameters and buffers, other than scalars."""
    return {name: t for name, t in (module._parameters | module._buffers).items() if t is not None and t.dim()}


def _by_group(index: Tensor, width: int, groups: int) -> Tensor:
    """Return the kept channels as [groups, kept in each], counted from the start of each conv group."""
    per_group = width // groups
    group_of_channel = index // per_group
    # With three groups that each keep two channels, this must be [0, 0, 1, 1, 2, 2]. If the number of kept channels is
    # no multiple of the number of groups, the two tensors differ in length.
    if not group_of_channel.equal(torch.arange(groups).repeat_interleave(len(index) // groups)):
        raise ParingError("each group of a grouped conv must keep the same number of its own channels")
    return (index % per_group).reshape(groups, -1)


def _gather_tensors(module: nn.Module, side: str, index: Tensor, width: int) -> None:
    """Keep the channels in `index`, of `width` in all, in each of a layer's or a norm's parameters and buffers."""
    depthwise = is_depthwise(module)
    by_group = None if depthwise else _by_group(index, width, groups_of(module))
    # A transposed conv and a `TurnedLinear` store their weight as [inputs, outputs]. Such a weight is transposed, cut,
    # and transposed back.
    transposed = not depthwise and (isinstance(module, TurnedLinear) or getattr(module, "transposed", False))
    for name, tensor in _tensors(module).items():
        is_transposed_weight = transposed and name == "weight"
        values = transposed_if_needed(module, tensor.data) if is_transposed_weight else tensor.data
        if side == "out":
            values = values[index.to(tensor.device)]
        elif tensor.dim() > 1 and by_group is not None:  # only a weight has inputs, and each group keeps its own
            groups = zip(values.chunk(len(by_group)), by_group.to(tensor.device), strict=True)
            values = torch.cat([filters[:, kept] for filters, kept in groups])
        tensor.data = transposed_if_needed(module, values).contiguous() if is_transposed_weight else values
        tensor.grad = None


def _set_width(module: nn.Module, side: str, width: int) -> None:
    """Set the attributes that state the number of channels on one side of a layer or a norm."""
    if isinstance(module, nn.LayerNorm):
        module.normalized_shape = (width,)
    elif isinstance(module, nn.GroupNorm) and module.num_groups == module.num_channels:  # a group for each channel
        module.num_groups = width
    if is_depthwise(module):
        names = ["in_channels", "out_channels", "groups"]
    else:
        names = [f"{side}_channels", f"{side}_features"]
    for name in (*names, "num_features", "num_parameters", "num_channels"):
        if name in vars(module):
            setattr(module, name, width)


def gather_channels(module: nn.Module, side: str, index: Tensor) -> None:
    """Keep the channels in `index`, in that order. The Parameter objects stay the same."""
    count = len(index)
    match side.split():
        case ["tensor", name, axis]:
            tensor = getattr(module, name)
            index = index.to(tensor.device)
            tensor.data = tensor.data.index_select(int(axis), index)
            tensor.grad = None
            # Only an embedding's columns are ever cut. A table of relative-position biases has one for each head.
            if isinstance(module, nn.Embedding):
                module.embedding_dim = count
                mask = module._buffers.get("mask")  # a pruned weight's mask must lose the same columns
                if mask is not None:
                    mask.data = mask.data.index_select(1, index)
        case ["unflattened", place]:
            sizes = list(cast(Any, module).unflattened_size)
            sizes[int(place)] = count
            cast(Any, module).unflattened_size = tuple(sizes)
        case ["number", name]:
            setattr(module, name, count)
        case ["size", call, place, _]:
            override_size(module, int(call), int(place), count)
        case _:
            width = width_of(module, side)
            assert width is not None
            _gather_tensors(module, side, index, width)
            _set_width(module, side, count)
            if isinstance(module, nn.MultiheadAttention) and count < width:
                # torch's own forward requires the heads together to be as wide as the input.
                cast(Any, module).forward = NarrowAttention(module)


def kept_channels(width: int, removed: Sequence[int]) -> Tensor:
    """Return the indices below `width` that are not in `removed`."""
    return torch.tensor(sorted(set(range(width)).difference(removed)), dtype=torch.long)


class Bypassed(nn.Module):
    """Returns its input, in place of a removed block. It keeps the plain attributes, which the parent may read."""

    length: int
    """The number of items in the tuple that it returns, or 0 for a bare tensor."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        states = args[0] if args else next(iter(kwargs.values()))
        if self.length == 0:
            return states
        other_outputs = [None] * (self.length - 1)
        return (states, *other_outputs)


def remove_channels(model: nn.Module, cuts: Cuts) -> None:
    """Make the cuts in place."""
    as_linear_layers(model)  # transformers' `Conv1D` layers become subclasses of `nn.Linear`
    for name, sides in cuts.items():
        module = model.get_submodule(name)
        # Numbers change last, because `width_of` works out an attention's width from its old number of heads.
        for side in sorted(sides, key=lambda side: side.startswith("number")):
            match side.split():
                case ["input", height, width]:
                    set_resolution(module, int(height), int(width))
                case ["window", steps]:
                    vars(module)["window"] = int(steps)  # an assignment would fail on a buffer of that name
                case ["bypassed", length]:
                    # The block stays the same object, but loses its children, parameters and buffers.
                    module.__class__ = Bypassed
                    vars(module).update(length=int(length), _modules={}, _parameters={}, _buffers={})
                case _:
                    channel_count = width_of(module, side) or 0  # if it has no width, `gather_channels` raises
                    gather_channels(module, side, kept_channels(channel_count, sides[side]))
    if any(isinstance(vars(module).get("forward"), NarrowAttention) for module in model.modules()):
        avoid_fused_encoders(model)


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    """Return the module's attributes. Dicts, such as `_modules`, are copied, since an edit may change them in place."""
    return {key: value.copy() if isinstance(value, dict) else value for key, value in vars(module).items()}


def snapshot(modules: Sequence[nn.Module]) -> Callable[[], None]:
    """Return a function that restores the modules' present classes, attributes and shapes.

    No tensor is copied, so values that are changed in place are not restored. Hooks that were added meanwhile stay,
    except for a `Resize`, which is the hook that the side "input" adds.
    """
    states = [(module, type(module), _attributes_of(module)) for module in modules]
    tensors = [(tensor, tensor.data) for module in modules for tensor in _tensors(module).values()]

    def restore() -> None:
        for tensor, data in tensors:
            tensor.data = data
        for module, module_class, state in states:
            hooks = {key: value for key, value in vars(module).items() if "_hooks" in key}
            for key, hook in list(module._forward_pre_hooks.items()):
                if isinstance(hook, Resize) and key not in state["_forward_pre_hooks"]:
                    del module._forward_pre_hooks[key]
            module.__class__ = module_class
            vars(module).clear()
            vars(module).update(state | hooks)

    return restore


@contextmanager
def undone(model: nn.Module, names: Sequence[str]) -> Iterator[None]:
    """Undo, when the context ends, the edits that were made to the named modules within it."""
    restore = snapshot([model.get_submodule(name) for name in names])
    try:
        yield
    finally:
        restore()
