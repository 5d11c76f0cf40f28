"""Naming a model's input and output tensors, and finding the axes along which the inputs may grow.

Such an axis is called dynamic. A `Call` holds the `args` and `kwargs` of one call of the model's forward.
"""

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
"""{input: {axis: its name}}, or {input: [axes]} to let Paring name them. Axes with the same name have the same size."""
_MOST_TRIALS = 64  # the most choices of batch axes with which the model is run


def _dotted(path: Sequence[str | int]) -> str:
    return ".".join(map(str, path))


def parameter_names(model: nn.Module, example: Call) -> list[str]:
    """Return a name for each input tensor: the forward's parameter, followed by the keys that lead to the tensor.

    For example, the tensor at `extras["mask"]` is named "extras.mask". If the only argument is a dict, the parameter is
    left out of the names.
    """
    positional = [p.name for p in signature_of(model).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    is_lone_dict = len(example.args) == 1 and isinstance(example.args[0], Mapping) and not example.kwargs
    names = []
    # `tensors_in` gives each tensor's path, which starts with the argument's position or keyword.
    for argument, *keys in tensors_in(example):
        if isinstance(argument, int):
            argument = positional[argument] if argument < len(positional) else f"input{argument}"
        names.append(_dotted(keys if is_lone_dict else [argument, *keys]))
    return names


def output_names(output: Any, taken: Sequence[str]) -> list[str]:
    """Return a name for each tensor of an output: its keys and fields, or else `output`, `output1` and so on.

    A name that is in `taken`, or that starts with a digit, gets the prefix `output.`.
    """
    names = []
    for index, path in enumerate(tensors_in(output)):
        if any(isinstance(part, str) for part in path):
            name = _dotted(path)
        else:
            name = "output" if index == 0 else f"output{index}"
        names.append(f"output.{name}" if name in taken or name[0].isdigit() else name)
    return names


@dataclass
class Axes:
    """An example input, and its dynamic axes. `named` has a dict of {axis: name} for each of the example's tensors."""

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
        """Return the example with these sizes along the named axes, for which its values are cut off or repeated."""
        named = iter(self.named)  # `map_tensors` visits the tensors in the order of this list

        def resize(_: object, tensor: Tensor) -> Tensor:
            for axis, name in next(named).items():
                length = tensor.shape[axis]
                index = torch.arange(sizes.get(name, length), device=tensor.device) % length
                tensor = tensor.index_select(axis, index)
            return tensor.clone(memory_format=torch.contiguous_format)

        return map_tensors(resize, self.example)  # type: ignore[no-any-return]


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


def _try_batch_axes(model: nn.Module, example: Call, batch_axis: int) -> tuple[Axes | None, bool]:
    """Try to find each tensor's batch axis, supposing that the batch is as long as `batch_axis` of the first tensor.

    Each tensor may have its batch on axis 0, on axis 1 or nowhere. The choices that give the most tensors a batch axis
    are tried first. Return the first choice with which the model runs on batches of 2 and of 3, or None, and also
    whether the output's shape differs between those two batches.
    """
    size = first_tensor(example).shape[batch_axis]
    axes_to_try = (0, 1) if batch_axis == 0 else (1, 0)
    options = []  # for each tensor, the axes that may be its batch axis; None stands for no axis
    for tensor in tensor_list(example):
        fitting = [axis for axis in axes_to_try if axis < tensor.dim() and tensor.shape[axis] == size]
        options.append([*fitting, None])
    # The choices grow exponentially with the number of tensors, so only the first few thousand are even sorted.
    candidates = itertools.islice(itertools.product(*options), _MOST_TRIALS**2)
    for choice in sorted(candidates, key=lambda choice: choice.count(None))[:_MOST_TRIALS]:
        axes = Axes(example, [{} if axis is None else {axis: BATCH} for axis in choice])
        shapes = [_output_shapes(model, axes.resized({BATCH: count})) for count in (2, 3)]
        if any(axes.named) and None not in shapes:  # some tensor has a batch axis, and both sizes ran
            return axes, shapes[0] != shapes[1]
    return None, False


def batch_axes(model: nn.Module, example: Call) -> Axes:
    """Find each tensor's batch axis by trial. A recurrent state has it second, say, and a causal mask has none.

    A model also runs when its time axis changes in size, so a trial alone cannot tell time from the batch. Time is
    therefore taken to come first only if a layer has `batch_first=False` and the trial agrees.
    """
    # Each trial also tells whether the model's output grows with the axis that it takes for the batch.
    batch_first_trial, grows_on_axis_0 = _try_batch_axes(model, example, batch_axis=0)
    if batch_first_trial is None:  # no axis is dynamic
        batch_first_trial = Axes(example, [{} for _ in tensors_in(example)])
    layers_take_time_first = any(getattr(module, "batch_first", True) is False for module in model.modules())
    if first_tensor(example).dim() != 3 or not layers_take_time_first:
        return batch_first_trial
    time_first_trial, grows_on_axis_1 = _try_batch_axes(model, example, batch_axis=1)
    # The first trial stands if it gave a batch axis to at least as many tensors as there are sequences (of three axes).
    sequences = [tensor for tensor in tensor_list(example) if tensor.dim() == 3]
    with_batch_axis = [axes for axes in batch_first_trial.named if axes]
    covers_all_sequences = grows_on_axis_0 and len(with_batch_axis) >= len(sequences)
    if time_first_trial is None or not grows_on_axis_1 or covers_all_sequences:
        return batch_first_trial
    # Time comes first. Where the first trial could change a tensor's axis 0, that axis is time, and stays dynamic too.
    for time_first_axes, batch_first_axes in zip(time_first_trial.named, batch_first_trial.named, strict=True):
        if 0 in batch_first_axes:
            time_first_axes.setdefault(0, SEQUENCE)
    return time_first_trial


def add_axes(axes: Axes, wanted: DynamicAxes, *namings: Sequence[str]) -> None:
    """Make the axes in `wanted` dynamic, by adding them to `axes`.

    Each of `namings` is a list with a name for each input tensor, and `wanted` may use the names of any of them. If a
    name is in several lists, the earliest list decides.
    """
    # The lists are taken in reverse, so that an earlier one overwrites a later one.
    positions = {name: position for names in reversed(namings) for position, name in enumerate(names)}
    tensors = tensor_list(axes.example)
    for name, wanted_axes in wanted.items():
        if name not in positions:
            raise ParingError(f"dynamic_axes: there is no input {name!r}. The inputs are: {name_some(namings[0], 12)}")
        shape = tensors[positions[name]].shape
        named = axes.named[positions[name]]
        for axis in wanted_axes:
            if not -len(shape) <= axis < len(shape):
                raise ParingError(f"dynamic_axes: {name} has {len(shape)} axes, so it has no axis {axis}")
            from_start = axis % len(shape)
            axis_name = wanted_axes[axis] if isinstance(wanted_axes, Mapping) else f"{name}_{from_start}"
            if axes.sizes().get(axis_name, shape[axis]) != shape[axis]:
                raise ParingError(f"dynamic_axes: the axes named {axis_name} differ in size in the example")
            # A name that the user gives replaces one that the axis has already. A made-up name does not.
            if isinstance(wanted_axes, Mapping) or from_start not in named:
                named[from_start] = axis_name


def of_size(model: nn.Module, inputs: Inputs, size: int) -> Inputs:
    """Return a batch of `size` samples, made by repeating or dropping samples of `inputs`."""
    if isinstance(inputs, Tensor):
        return inputs[:1].expand(size, *inputs.shape[1:])
    return batch_axes(model, placed(model, inputs)).resized({BATCH: size})
