"""The tensors in nested arguments and results.

A tree is a tensor, or a container that may hold further trees. A path is the keys that lead to one of its tensors: in
`{"boxes": [a, b]}`, the tensor `b` has the path `("boxes", 1)`.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError

LABEL_KEYS = ("labels", "label", "target", "y")
"""Where a batch that is a dict holds its labels."""
TreePath = tuple[str | int, ...]
NamedTensors = dict[str, Tensor]
"""Tensors by their names: a state dict, a mask or a score for each layer, or a model's named outputs."""


class Call:
    """The arguments of one call, which unlike a tuple may include keywords: `Call(x, None, mask=mask)`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


@dataclasses.dataclass
class Targets:
    """The targets of a batch of `count` samples, if they are not one tensor: a dict of boxes for each image, say."""

    value: Any
    count: int
    by_sample: bool = False
    """Whether a tensor in `value` whose first axis has `count` rows may be split into samples along that axis."""

    def __len__(self) -> int:
        return self.count


def _children(tree: Any) -> Iterable[tuple[Any, Any]]:
    """Return the key and the value of each item in a container. Anything else has no children."""
    match tree:
        case Call():
            return [*enumerate(tree.args), *tree.kwargs.items()]
        case list() | tuple():
            # A named tuple has `_fields`, which are its keys. In any other sequence, the keys are the positions.
            return zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
        case Mapping():
            return tree.items()
    if dataclasses.is_dataclass(type(tree)):
        return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    return ()


def map_tensors(change: Callable[[TreePath, Tensor], Any], tree: Any, path: TreePath = ()) -> Any:
    """Return a copy of `tree` with each tensor replaced by `change(its path, the tensor)`.

    It looks into lists, tuples, mappings, dataclasses and calls. `path` is that of `tree` itself, for the recursion.
    """
    if isinstance(tree, Tensor):
        return change(path, tree)
    if isinstance(tree, Call):
        return Call(*map_tensors(change, tree.args, path), **map_tensors(change, tree.kwargs, path))
    children = {key: map_tensors(change, child, (*path, key)) for key, child in _children(tree)}
    if isinstance(tree, list | tuple):
        # A named tuple is built from separate arguments, and any other sequence from one list.
        return type(tree)(*children.values()) if hasattr(tree, "_fields") else type(tree)([*children.values()])
    if isinstance(tree, Mapping):
        # These become plain dicts: a read-only mapping and a traced graph's `immutable_dict` refuse to be changed, and
        # torch.compile cannot follow `copy.copy` of a plain dict.
        if not isinstance(tree, MutableMapping) or type(tree).__name__ in ("dict", "immutable_dict"):
            return children
        tree = copy.copy(tree)  # any other mapping keeps its class, by being copied and then filled
        for key, child in children.items():
            tree[key] = child
    elif children:  # the fields of a dataclass
        tree = copy.copy(tree)
        for key, child in children.items():
            object.__setattr__(tree, key, child)  # the dataclass may be frozen
    return tree


def map_floats(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Return a copy of `tree` with each tensor of floats changed."""
    return map_tensors(lambda _, tensor: change(tensor) if tensor.is_floating_point() else tensor, tree)


def tensors_in(tree: Any, path: TreePath = ()) -> dict[TreePath, Tensor]:
    """Return each tensor in `tree` under its path, in the order in which `map_tensors` meets them."""
    if isinstance(tree, Tensor):
        return {path: tree}
    found = {}
    for key, child in _children(tree):
        found.update(tensors_in(child, (*path, key)))
    return found


def tensor_list(tree: Any) -> list[Tensor]:
    """Return the tensors in `tree`, without their paths."""
    return list(tensors_in(tree).values())


def has_rows(tree: Any, count: int) -> bool:
    """Return whether every tensor has one row for each of `count` samples, so that the samples can be taken apart."""
    return all(tensor.shape[:1] == (count,) for tensor in tensor_list(tree))


def first_tensor(tree: Any) -> Tensor:
    """Return the first tensor that has a dimension. Its length is taken for the number of samples."""
    for tensor in tensor_list(tree):
        if tensor.dim():
            return tensor
    raise ParingError(f"a batch must hold a tensor, but this {type(tree).__name__} has none")


def cloned(tree: Any) -> Any:
    """Return a copy of `tree` that shares no tensor with it."""
    return map_tensors(lambda _, tensor: tensor.clone(), tree)


def in_float32(tree: Any) -> Any:
    """Return a copy of `tree` in which every tensor of floats has 32 bits."""
    return map_floats(lambda tensor: tensor.float(), tree)


def finite_or_zero(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` with zeros in place of NaN and of both infinities."""
    return tensor.nan_to_num(nan=0, posinf=0, neginf=0)


def on_device(tree: Any, device: torch.device | str) -> Any:
    """Return a copy of `tree` with its tensors on this device."""
    return map_tensors(lambda _, tensor: tensor.to(device), tree)
