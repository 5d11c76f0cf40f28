"""Finding out whether the values of a model's input choose the path that its forward takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from paring.graph.calls import evaluating, placed
from paring.graph.inputs import Inputs
from paring.graph.modes import TorchFunction, function_name
from paring.graph.trees import Call, tensor_list

# The functions by which Python gets a tensor's values.
_TO_PYTHON = (
    "item",
    "tolist",
    "numpy",
    "__int__",
    "__float__",
    "__index__",
    "__array__",
    "equal",
    "allclose",
    "__contains__",
)
# The functions whose result has a size that depends on a tensor's values.
_SELECTING = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive")
_MOST_CONDITIONS = 32  # the most conditions that are flipped, since each takes a run of the model


class _ValueReads(TorchFunctionMode):
    """Follows the tensors that depend on the input, and notes when Python reads their values.

    A condition is a use of such a tensor as a bool. Conditions are numbered as they occur, and the one with the number
    `flipped` gets the opposite answer, so that the forward takes its other path.
    """

    conditions_so_far = 0
    read_by: str | None = None
    """The last function that turned a dependent tensor into a Python value."""
    counts_selected = False  # whether the forward has read the size of a tensor in `selected`
    calls_nms = False

    def __init__(self, inputs: Any, flipped: int | None) -> None:
        self.flipped = flipped
        # Both dicts serve as sets of tensors, so their values are None. They do not keep a tensor alive.
        self.dependent = WeakIdKeyDictionary(dict.fromkeys(tensor_list(inputs)))
        self.selected = WeakIdKeyDictionary()
        """The tensors whose size depends on values, such as `x[x > 0]`."""

    def __torch_function__(self, func: TorchFunction, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = function_name(func)
        operands = tensor_list((args, kwargs))
        if not any(tensor in self.dependent for tensor in operands):
            return result
        if name in ("__bool__", "is_nonzero"):
            if self.conditions_so_far == self.flipped:
                result = not result
            self.conditions_so_far += 1
            return result
        if name in _TO_PYTHON:
            self.read_by = name
        if name == "nms":
            self.calls_nms = True
        from_selected = any(tensor in self.selected for tensor in operands)
        if from_selected and (name in ("numel", "nelement", "__len__", "size") or isinstance(result, torch.Size)):
            self.counts_selected = True
        indexes_by_mask = name == "__getitem__" and any(index.dtype == torch.bool for index in operands[1:])
        # With only one argument, `where` is `nonzero`.
        selects = indexes_by_mask or name in _SELECTING or (name == "where" and len(args) == 1)
        # What this call has written depends on the input too. For `x[i] = y`, that is `x`.
        for tensor in tensor_list(args[0] if name == "__setitem__" else result):
            self.dependent[tensor] = None
            if from_selected or selects:
                self.selected[tensor] = None
        return result


def _watched(model: nn.Module, example: Inputs, flipped: int | None = None) -> _ValueReads:
    """Run the model, and return the record of how it read values that depend on its input.

    The condition with the number `flipped`, if there is one, gets the opposite answer.
    """
    arguments = placed(model, example)  # copies, on the model's device
    reads = _ValueReads(arguments, flipped)
    with evaluating(model), reads:
        model(*arguments.args, **arguments.kwargs)
    return reads


def _only_raises(model: nn.Module, example: Inputs, condition: int) -> bool:
    """Return whether the other branch of this condition only raises an error, as a check of the input does."""
    try:
        _watched(model, example, flipped=condition)
    except Exception as error:  # the other path is the user's code, and need not fit this input
        return isinstance(error, AssertionError | ValueError)
    return False


def branch_on_values(model: nn.Module, example: Inputs, *, by_sizes: bool) -> str | None:
    """Return a phrase that says how the input's values steer the forward, or None if they do not.

    A condition that only guards an error does not count. With `by_sizes`, it also counts if the forward reads the size
    of a tensor such as `x[x > 0]`. A model that calls `nms` is exempt from that, because torchvision's detectors read
    such sizes in ways that tracing follows.
    """
    reads = _watched(model, example)
    if reads.read_by is not None:
        return f"it turns a tensor into a Python value, by {reads.read_by}"
    # With too many conditions to try, some are assumed to be real branches.
    count = reads.conditions_so_far
    if count > _MOST_CONDITIONS or not all(_only_raises(model, example, condition) for condition in range(count)):
        return "it has a condition on a tensor's values"
    if by_sizes and reads.counts_selected and not reads.calls_nms:
        return "it counts the entries that a condition selects"
    return None


def other_paths(model: nn.Module, example: Inputs) -> list[Callable[[Call], TorchFunctionMode]]:
    """Return a function for each condition on the input's values.

    Each function takes the forward's arguments, and returns a context in which the forward takes the other branch of
    that condition.
    """
    count = min(_watched(model, example).conditions_so_far, _MOST_CONDITIONS)
    return [partial(_ValueReads, flipped=condition) for condition in range(count)]
