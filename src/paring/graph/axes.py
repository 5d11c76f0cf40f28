"""Naming a model's input and output tensors, and finding the axes along which the inputs may grow."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paring.errors import ParingError, name_some
from paring.graph.calls import call, evaluating, placed
from paring.graph.inputs import Inputs, signature_of
from paring.graph.trees import Call, TreePath, first_tensor, map_tensors, tensors_in

BATCH, SEQUENCE = "batch", "sequence"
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
                    axis, torch.arange(sizes.get(name, tensor.shape[axis]), device=tensor.device) % tensor.shape[axis]
                )
            return tensor.clone(memory_format=torch.contiguous_format)

        resized: Call = map_tensors(resize, self.example)
        return resized


def _output_shapes(model: nn.Module, inputs: Call) -> list[torch.Size] | None:
    try:
        with evaluating(model):
            return [tensor.shape for tensor in tensors_in(call(model, inputs)).values()]
    except Exception:  # the forward is the user's code
        return None


def runs(model: nn.Module, inputs: Call) -> bool:
    return _output_shapes(model, inputs) is not None


def _growing(model: nn.Module, example: Call, first: int) -> tuple[Axes, bool] | None:
    """The most axes that can grow with axis `first` of the first tensor, and whether the output grows too."""
    tensors = list(tensors_in(example).values())
    size = first_tensor(example).shape[first]
    options = [[*(a for a in (first, 1 - first) if a < x.dim() and x.shape[a] == size), None] for x in tensors]
    candidates = itertools.islice(itertools.product(*options), _MOST_TRIALS**2)
    for choice in sorted(candidates, key=lambda choice: choice.count(None))[:_MOST_TRIALS]:
        axes = Axes(example, [{} if axis is None else {axis: BATCH} for axis in choice])
        shapes = [_output_shapes(model, axes.resized({BATCH: count})) for count in (2, 3)]
        if any(axes.named) and None not in shapes:
            return axes, shapes[0] != shapes[1]
    return None


def batch_axes(model: nn.Module, example: Call) -> Axes:
    """By trial: a recurrent state has its batch on the second axis, and a causal mask has none.

    Time runs as well at any size, so it is taken to come first only if the layers say so and the trial agrees.
    """
    usual, sequences = _growing(model, example, 0), [x for x in tensors_in(example).values() if x.dim() == 3]
    time_first = first_tensor(example).dim() == 3 and any(
        getattr(m, "batch_first", 1) is False for m in model.modules()
    )
    if time_first and (other := _growing(model, example, 1)) and other[1]:
        whole = usual is not None and usual[1] and sum(map(bool, usual[0].named)) >= len(sequences)
        if not whole:
            for named, alone in zip(other[0].named, usual[0].named if usual else [], strict=False):
                named.update({0: SEQUENCE} if 0 in alone and 0 not in named else {})
            return other[0]
    return usual[0] if usual else Axes(example, [{} for _ in tensors_in(example)])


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


def of_size(model: nn.Module, inputs: Inputs, size: int) -> Inputs:
    """A batch of `size` samples."""
    if isinstance(inputs, Tensor):
        return inputs[:1].expand(size, *inputs.shape[1:])
    return batch_axes(model, placed(model, inputs)).resized({BATCH: size})
