"""Tensors that have a shape and no values, for the parts of a forward pass whose results are not needed.

A "tree" is a tensor, or any nesting of containers that hold tensors. A `Call` is a tree of `args` and `kwargs`.
"""

from typing import Any

import torch
from torch import Tensor

from paring.graph.modes import function_name
from paring.graph.trees import Call, map_tensors, tensor_list, tensors_in

Keys = frozenset[object]
"""Keys that each stand for a value from earlier in the forward pass."""


class Absent(Tensor):
    """A placeholder for a tensor. Whatever is computed from a placeholder is a placeholder too.

    `sources` has keys that say which earlier values it stands for. A result has the sources of all its operands. So if
    `a` has the sources {1} and `b` has {2}, then `a + b` is a placeholder in the sum's shape, with the sources {1, 2}.

    The shapes are worked out on torch's `meta` device, whose tensors hold no data.
    """

    sources: Keys = frozenset()
    value: Tensor | None = None
    """Once this is set, every operation uses it in place of the placeholder."""

    home = torch.device("cpu")
    """The device that it reports in place of `meta`, so that a mask which is made on `x.device` has real values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run `func` on the meta device and return placeholders, unless all the placeholders have values by now."""
        call = filled(Call(*args, **(kwargs or {})))
        placeholders = placeholders_in(call)
        if not placeholders:
            return func(*call.args, **call.kwargs)
        home = placeholders[0].home
        if getattr(func, "__self__", None) is Tensor.device:  # the getter of `x.device`
            return home
        sources = sources_of(call)
        blanks = map_tensors(lambda _, tensor: _blank(tensor), call)
        meta_args = map(_on_meta, blanks.args)
        meta_kwargs = {key: _on_meta(value) for key, value in blanks.kwargs.items()}
        result = func(*meta_args, **meta_kwargs)
        # A function works in place if it assigns to items, or if it returns its own first argument, as `add_` does.
        in_place = function_name(func) == "__setitem__" or (args and result is blanks.args[0])
        if in_place:  # the first argument now depends on all the operands, and any value that it had is out of date
            if not isinstance(args[0], Absent):
                raise RuntimeError("an absent value would be written to a real tensor")
            args[0].sources = sources
            args[0].value = None
        if not tensors_in(result):  # the result is a plain value, such as a shape
            return result
        return map_tensors(lambda _, tensor: _placeholder(tensor, sources, home), result)


def placeholders_in(tree: Any) -> list[Absent]:
    return [tensor for tensor in tensor_list(tree) if isinstance(tensor, Absent)]


def _on_meta(argument: Any) -> Any:
    """Replace an argument that is a device by the meta device."""
    return torch.device("meta") if isinstance(argument, torch.device) else argument


def _blank(tensor: Tensor) -> Tensor:
    """Return a plain tensor of the same shape, strides and type on the meta device."""
    with torch._C.DisableTorchFunctionSubclass():  # or reading a placeholder's shape would come back here
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _placeholder(tensor: Tensor, sources: Keys, home: torch.device | None = None) -> Tensor:
    """Return a placeholder in the shape of `tensor`. It reports the device `home`, or else that of `tensor`."""
    blank = _blank(tensor).as_subclass(Absent)
    blank.sources = sources
    blank.home = home or (tensor.home if isinstance(tensor, Absent) else tensor.device)
    return blank


def outline(tree: Any, sources: Keys = frozenset()) -> Any:
    """Return a copy of `tree` with a placeholder that has these `sources` in place of each tensor.

    A boolean mask keeps its values, because a forward may look at them to choose its path.
    """

    def outlined(_: object, tensor: Tensor) -> Tensor:
        is_mask = not isinstance(tensor, Absent) and tensor.dtype == torch.bool
        return tensor.clone() if is_mask else _placeholder(tensor, sources)

    return map_tensors(outlined, filled(tree))


def filled(tree: Any) -> Any:
    """Return `tree` with each placeholder that has been given a value replaced by that value."""
    return map_tensors(lambda _, x: x.value if isinstance(x, Absent) and x.value is not None else x, tree)


def sources_of(tree: Any) -> Keys:
    """Return the sources of all the placeholders in `tree`."""
    return frozenset(source for placeholder in placeholders_in(tree) for source in placeholder.sources)
