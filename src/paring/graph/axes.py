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
from paring.graph.trees import Call, first_tensor, map_tensors, tensor_list, tensors_in

BATCH = "batch"
SEQUENCE = "sequence"
DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]
"""{input: {axis: its name}}. Axes of one name are of one size. A list of axes leaves the names to Paring."""
_MOST_TRIALS = 64  # choices of batch axes on which the model is run


def _dotted(path: Sequence[str | int]) -> str:
    return ".".join(map(str, path))


def parameter_names(model: nn.Module, example: Call) -> list[str]:
    """Name each tensor by the forward's parameter, then the keys that lead to it. A lone dict gives its keys alone."""
    positional = [p.name for p in signature_of(model).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    lone_dict = len(example.args) == 1 and isinstance(example.args[0], Mapping) and not example.kwargs
    names = []
    for argument, *keys in tensors_in(example):
        if isinstance(argument, int):
            argument = positional[argument] if argument < len(positional) else f"input{argument}"
        names.append(_dotted(keys if lone_dict else [argument, *keys]))
    return names


def output_names(output: Any, taken: Sequence[str]) -> list[str]:
    """Name each tensor of an output by its keys and fields, or else as output, output1 and so on."""
    names = []
    for index, path in enumerate(tensors_in(output)):
        name = _dotted(path) if any(isinstance(part, str) for part in path) else f"output{index or ''}"
        names.append(f"output.{name}" if name in taken or name[0].isdigit() else name)
    return names


@dataclass
class Axes:
    """An example, and the name of each of its tensors' dynamic axes."""

    example: Call
    named: list[dict[int, str]]

    def sizes(self) -> dict[str, int]:
        """Return the example's size along each named axis."""
        pairs = zip(tensor_list(self.example), self.named, strict=True)
        return {name: tensor.shape[axis] for tensor, axes in pairs for axis, name in axes.items()}

    def besides_batch(self) -> list[str]:
        """Return the names of all the dynamic axes but the batch."""
        return [name for name in self.sizes() if name != BATCH]

    def resized(self, sizes: Mapping[str, int]) -> Call:
        """Return the example, cut or repeated along the named axes."""
        named = iter(self.named)

        def resize(_: object, tensor: Tensor) -> Tensor:
            for axis, name in next(named).items():
                length = tensor.shape[axis]
                index = torch.arange(sizes.get(name, length), device=tensor.device) % length
                tensor = tensor.index_select(axis, index)
            return tensor.clone(memory_format=torch.contiguous_format)

        resized: Call = map_tensors(resize, self.example)
        return resized


def _output_shapes(model: nn.Module, inputs: Call) -> list[torch.Size] | None:
    """Return the shapes of the model's outputs, or None if it does not run on `inputs`."""
    try:
        with evaluating(model):
            return [tensor.shape for tensor in tensor_list(call(model, inputs))]
    except Exception:  # the forward is the user's code
        return None


def runs(model: nn.Module, inputs: Call) -> bool:
    """Return whether the model runs on `inputs` without an error."""
    return _output_shapes(model, inputs) is not None


def _growing(model: nn.Module, example: Call, first: int) -> tuple[Axes | None, bool]:
    """Return the most axes that can grow with axis `first` of the first tensor, and whether the output grows too."""
    size = first_tensor(example).shape[first]
    options = []
    for tensor in tensor_list(example):
        fitting = [axis for axis in (first, 1 - first) if axis < tensor.dim() and tensor.shape[axis] == size]
        options.append([*fitting, None])
    candidates = itertools.islice(itertools.product(*options), _MOST_TRIALS**2)
    for choice in sorted(candidates, key=lambda choice: choice.count(None))[:_MOST_TRIALS]:
        axes = Axes(example, [{} if axis is None else {axis: BATCH} for axis in choice])
        shapes = [_output_shapes(model, axes.resized({BATCH: count})) for count in (2, 3)]
        if any(axes.named) and None not in shapes:
            return axes, shapes[0] != shapes[1]
    return None, False


def batch_axes(model: nn.Module, example: Call) -> Axes:
    """Find each tensor's batch axis by trial: a recurrent state has it second, and a causal mask has none.

    Time runs as well at any size, so it is taken to come first only if the layers say so and the trial agrees.
    """
    batch_first, output_grows = _growing(model, example, 0)
    batch_first = batch_first or Axes(example, [{} for _ in tensors_in(example)])
    layers_take_time_first = any(getattr(module, "batch_first", True) is False for module in model.modules())
    if first_tensor(example).dim() != 3 or not layers_take_time_first:
        return batch_first
    time_first, output_grows_too = _growing(model, example, 1)
    sequences = sum(tensor.dim() == 3 for tensor in tensor_list(example))
    covers_all_sequences = output_grows and sum(map(bool, batch_first.named)) >= sequences
    if time_first is None or not output_grows_too or covers_all_sequences:
        return batch_first
    for named, growing_alone in zip(time_first.named, batch_first.named, strict=True):
        if 0 in growing_alone:
            named.setdefault(0, SEQUENCE)
    return time_first


def add_axes(axes: Axes, wanted: DynamicAxes, *namings: Sequence[str]) -> None:
    """Make the axes in `wanted` dynamic. An input goes by its name in any of `namings`."""
    positions = {name: position for names in reversed(namings) for position, name in enumerate(names)}
    tensors = tensor_list(axes.example)
    for name, given in wanted.items():
        if name not in positions:
            raise ParingError(f"dynamic_axes: there is no input {name!r}. The inputs are: {name_some(namings[0], 12)}")
        shape = tensors[positions[name]].shape
        named = axes.named[positions[name]]
        for axis in given:
            if not -len(shape) <= axis < len(shape):
                raise ParingError(f"dynamic_axes: {name} has {len(shape)} axes, so it has no axis {axis}")
            from_start = axis % len(shape)
            label = given[axis] if isinstance(given, Mapping) else f"{name}_{from_start}"
            if axes.sizes().get(label, shape[axis]) != shape[axis]:
                raise ParingError(f"dynamic_axes: the axes named {label} differ in size in the example")
            if isinstance(given, Mapping) or from_start not in named:
                named[from_start] = label


def of_size(model: nn.Module, inputs: Inputs, size: int) -> Inputs:
    """Return a batch of `size` samples, made from `inputs`."""
    if isinstance(inputs, Tensor):
        return inputs[:1].expand(size, *inputs.shape[1:])
    return batch_axes(model, placed(model, inputs)).resized({BATCH: size})
