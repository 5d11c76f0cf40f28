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
from paring.graph.trees import Call, tensors_in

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
_SELECTING = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive")
_MOST_CONDITIONS = 32


class _ValueReads(TorchFunctionMode):
    """Follows the tensors that depend on the input, and notes when Python reads their values.

    The condition with the number `flipped` gets the opposite answer.
    """

    def __init__(self, inputs: Any, flipped: int | None) -> None:
        super().__init__()
        self.dependent = WeakIdKeyDictionary(dict.fromkeys(tensors_in(inputs).values()))
        self.flipped, self.conditions = flipped, 0
        self.read: str | None = None
        self.selected = WeakIdKeyDictionary()
        """The tensors whose size depends on values."""
        self.counts = self.detects = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if not any(tensor in self.dependent for tensor in tensors_in((args, kwargs)).values()):
            return result
        if name in ("__bool__", "is_nonzero"):
            self.conditions += 1
            return result != (self.conditions - 1 == self.flipped)
        self.read = name if name in _TO_PYTHON else self.read
        given = list(tensors_in((args, kwargs)).values())
        masks = name == "__getitem__" and any(index.dtype == torch.bool for index in given[1:])
        selected = any(tensor in self.selected for tensor in given)
        self.counts |= selected and (name in ("numel", "nelement", "__len__", "size") or isinstance(result, torch.Size))
        self.detects |= name == "nms"
        for tensor in tensors_in(args[0] if name == "__setitem__" else result).values():
            self.dependent[tensor] = None
            if selected or masks or name in _SELECTING or (name == "where" and len(args) == 1):
                self.selected[tensor] = None
        return result


def _watched(model: nn.Module, example: Inputs, flipped: int | None = None) -> _ValueReads:
    reads = _ValueReads(given := placed(model, example), flipped)
    with evaluating(model), reads:
        model(*given.args, **given.kwargs)
    return reads


def _only_raises(model: nn.Module, example: Inputs, condition: int) -> bool:
    try:
        _watched(model, example, condition)
    except (AssertionError, ValueError):
        return True
    except Exception:  # the other path is the user's code, and need not fit this input
        return False
    return False


def branch_on_values(model: nn.Module, example: Inputs, *, by_sizes: bool) -> str | None:
    """How the input's values steer the forward, if they do. A condition that only guards an error does not count.

    With `by_sizes`, so does counting the entries that values select. torchvision's detectors, which end in its `nms`,
    count them in ways that tracing follows.
    """
    reads = _watched(model, example)
    if reads.read is not None:
        return f"it turns a tensor into a Python value, by {reads.read}"
    if reads.conditions > _MOST_CONDITIONS or not all(_only_raises(model, example, n) for n in range(reads.conditions)):
        return "it has a condition on a tensor's values"
    return "it counts the entries that a condition selects" if by_sizes and reads.counts and not reads.detects else None


def other_paths(model: nn.Module, example: Inputs) -> list[Callable[[Call], TorchFunctionMode]]:
    """For each condition on the input's values, what makes the forward take its other side, given the arguments."""
    conditions = min(_watched(model, example).conditions, _MOST_CONDITIONS)
    return [partial(_ValueReads, flipped=condition) for condition in range(conditions)]
