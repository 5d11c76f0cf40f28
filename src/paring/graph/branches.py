"""Finding out whether the values of a model's input choose the path that its forward takes."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from paring.graph.calls import evaluating, placed
from paring.graph.inputs import Inputs
from paring.graph.weights import WEIGHTED
from paring.trees import tensors_in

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

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if not any(tensor in self.dependent for tensor in tensors_in((args, kwargs)).values()):
            return result
        if name in ("__bool__", "is_nonzero"):
            self.conditions += 1
            return result != (self.conditions - 1 == self.flipped)
        self.read = name if name in _TO_PYTHON else self.read
        for tensor in tensors_in(args[0] if name == "__setitem__" else result).values():
            self.dependent[tensor] = None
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


def branch_on_values(model: nn.Module, example: Inputs) -> str | None:
    """How the input's values steer the forward, if they do. A condition that only guards an error does not count."""
    reads = _watched(model, example)
    if reads.read is not None:
        return f"it turns a tensor into a Python value, by {reads.read}"
    if reads.conditions > _MOST_CONDITIONS or not all(_only_raises(model, example, n) for n in range(reads.conditions)):
        return "it has a condition on a tensor's values"
    return None


def idle_layers(model: nn.Module, example: Inputs) -> list[str]:
    """The convs and linear layers that the example does not reach, although it reaches one of their siblings."""
    ran: set[nn.Module] = set()
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: ran.add(module)))
        _watched(model, example)
    return [
        f"{name}.{key}".lstrip(".")
        for name, parent in model.named_modules()
        if isinstance(parent, nn.ModuleList | nn.ModuleDict) and ran.intersection(parent.children())
        for key, child in parent.named_children()
        if ran.isdisjoint(child.modules()) and any(isinstance(inner, WEIGHTED) for inner in child.modules())
    ]
