"""Naming a model's input and output tensors, and finding the axes along which the inputs may grow."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paring.errors import ParingError, name_some
from paring.graph.calls import call, evaluating
from paring.graph.inputs import signature_of
from paring.trees import Call, TreePath, map_tensors, tensors_in

BATCH = "batch"
DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]
"""{input: {axis: its name}}. Axes of one name are of one size. A list of axes leaves the names to Paring."""
_MOST_TRIALS = 64


def _joined(path: TreePath) -> str:
    return ".".join(map(str, path))


def parameter_names(model: nn.Module, example: Call) -> list[str]:
    """For each tensor, the forward's parameter, then the keys that lead to it. A lone dict gives its keys alone."""
    ordered = [p.name for p in signature_of(model).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    lone = len(example.args) == 1 and isinstance(example.args[0], Mapping) and not example.kwargs

    def name(first: str | int, *rest: str | int) -> str:
        head = first if isinstance(first, str) else ordered[first] if first < len(ordered) else f"input{first}"
        return _joined(rest if lone else (head, *rest))

    return [name(*path) for path in tensors_in(example)]


def output_names(output: Any, taken: Sequence[str]) -> list[str]:
    """Keys and fields keep their names. Tensors without one are output, output1 and so on."""
    names = []
    for index, path in enumerate(tensors_in(output)):
        name = _joined(path) if any(isinstance(part, str) for part in path) else f"output{index or ''}"
        names.append(f"output.{name}" if name in taken or name[0].isdigit() else name)
    return names


@dataclass
class Axes:
    """An example, and the name of each of its tensors' dynamic axes."""

    example: Call
    named: list[dict[int, str]]

    def sizes(self) -> dict[str, int]:
        pairs = zip(tensors_in(self.example).values(), self.named, strict=True)
        return {name: tensor.shape[axis] for tensor, axes in pairs for axis, name in axes.items()}

    def resized(self, sizes: Mapping[str, int]) -> Call:
        """The example, cut or repeated along the named axes."""
        named = iter(self.named)

        def resize(_: object, tensor: Tensor) -> Tensor:
            for axis, name in next(named).items():
                tensor = tensor.index_select(
                    axis, torch.arange(sizes.get(name, tensor.shape[axis])) % tensor.shape[axis]
                )
            return tensor.clone(memory_format=torch.contiguous_format)

        resized: Call = map_tensors(resize, self.example)
        return resized


def runs(model: nn.Module, inputs: Call) -> bool:
    try:
        with evaluating(model):
            call(model, inputs)
    except Exception:  # the forward is the user's code
        return False
    return True


def batch_axes(model: nn.Module, example: Call) -> Axes:
    """By trial: a recurrent state has its batch on the second axis, and a causal mask has none."""
    tensors = list(tensors_in(example).values())
    lead = next((tensor for tensor in tensors if tensor.dim()), torch.empty(0))
    # The first axis of a sequence runs as well at any size, so only the layers can tell that it is time.
    time_first = any(getattr(module, "batch_first", True) is False for module in model.modules())
    states = [tensor for tensor in tensors if tensor.dim() == 3]
    first = int(time_first and lead.dim() == 3 and len({t.shape[0] for t in states}) > 1)
    options = [
        [
            *(axis for axis in (first, 1 - first) if axis < tensor.dim() and tensor.shape[axis] == lead.shape[first]),
            None,
        ]
        for tensor in tensors
    ]
    candidates = itertools.islice(itertools.product(*options), _MOST_TRIALS**2)
    for choice in sorted(candidates, key=lambda choice: choice.count(None))[:_MOST_TRIALS]:
        axes = Axes(example, [{} if axis is None else {axis: BATCH} for axis in choice])
        if all(runs(model, axes.resized({BATCH: size})) for size in (2, 3)):
            return axes
    return Axes(example, [{} for _ in tensors])


def add_axes(axes: Axes, wanted: DynamicAxes, *namings: Sequence[str]) -> None:
    """Make the axes in `wanted` dynamic. An input goes by its name in any of `namings`."""
    index = {name: position for names in reversed(namings) for position, name in enumerate(names)}
    tensors = list(tensors_in(axes.example).values())
    for name, given in wanted.items():
        if name not in index:
            raise ParingError(f"dynamic_axes: there is no input {name!r}. The inputs are: {name_some(namings[0], 12)}")
        shape = tensors[index[name]].shape
        for axis in given:
            if not -len(shape) <= axis < len(shape):
                raise ParingError(f"dynamic_axes: {name} has {len(shape)} axes, so it has no axis {axis}")
            label = given[axis] if isinstance(given, Mapping) else f"{name}_{axis % len(shape)}"
            if axes.sizes().get(label, shape[axis]) != shape[axis]:
                raise ParingError(f"dynamic_axes: the axes named {label} differ in size in the example")
            if isinstance(given, Mapping) or axis % len(shape) not in axes.named[index[name]]:
                axes.named[index[name]][axis % len(shape)] = label
