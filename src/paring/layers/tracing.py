"""Tracing a model's data flow with torch.fx, and telling what its nodes do."""

import inspect
import operator
from collections import Counter
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from paring.layers.compressed import CompressedLayer

_DROP_PATHS = ("StochasticDepth", "DropPath")
_KINDS = {
    "relu": ("ReLU", "relu", "relu_"),
    "relu6": ("ReLU6", "relu6"),
    "add": ("add", "add_", "iadd"),
    "average": ("AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AvgPool1d", "AvgPool2d", "mean",
                "adaptive_avg_pool1d", "adaptive_avg_pool2d", "avg_pool1d", "avg_pool2d"),
    # Nothing at all in evaluation.
    "identity": ("Identity", "Dropout", "Dropout1d", "Dropout2d", "dropout", "dropout2d", "contiguous",
                 "stochastic_depth", *_DROP_PATHS),
    # These select or move values, or add zeros, so a tensor stays on its grid.
    "move": ("MaxPool1d", "MaxPool2d", "Flatten", "ZeroPad2d", "max_pool1d", "max_pool2d", "flatten", "view",
             "reshape", "permute", "transpose", "squeeze", "unsqueeze", "getitem", "pad"),
}  # fmt: skip
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}


class UntraceableError(Exception):
    """The model's forward is not one fixed graph."""


def is_leaf(module: nn.Module) -> bool:
    if isinstance(module, CompressedLayer | _BatchNorm) or type(module).__name__ in _DROP_PATHS:
        return True
    return type(module).__module__.startswith("torch.nn") and not isinstance(module, nn.Sequential)


class _Tracer(fx.Tracer):
    """Gives each node a key that is the same in the training graph and the evaluation graph."""

    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__()
        self.seen: Counter[str] = Counter()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_leaf(m)

    def create_node(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(kind, target, *args, **kwargs)
        label = f"{self.scope.module_path}/{getattr(target, '__name__', target)}"
        node.meta["key"] = f"{label}#{self.seen[label]}"
        self.seen[label] += 1
        return node


def trace(model: nn.Module) -> fx.Graph:
    """The graph of `model` in its current mode, with optional arguments at their defaults."""
    if is_leaf(model):
        raise UntraceableError("the model is a single layer")
    parameters = inspect.signature(type(model).forward).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    before = set(vars(model))
    try:
        with torch.random.fork_rng(devices=[]):
            graph = _Tracer().trace(model, concrete_args=defaults or None)
    except Exception as error:  # the forward is the user's code, run on proxies: it can raise anything
        raise UntraceableError(str(error).partition("\n")[0][:120] or type(error).__name__) from error
    finally:
        constants = [name for name in set(vars(model)) - before if name.startswith("_tensor_constant")]
        for name in constants:
            delattr(model, name)
    if constants:  # a graph would fix their values and their device
        raise UntraceableError("its forward creates tensors that do not depend on the input")
    return graph


def module_of(model: nn.Module, node: object) -> nn.Module | None:
    if isinstance(node, fx.Node) and node.op == "call_module":
        return model.get_submodule(str(node.target))
    return None


def first_input(node: fx.Node) -> fx.Node | None:
    return node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None


def _reads_metadata(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return node.op == "call_method" and node.target in ("size", "dim")


def consumers(node: fx.Node) -> list[fx.Node]:
    """The nodes that use the values of `node`, rather than its shape."""
    return [user for user in node.users if not _reads_metadata(user)]


def sole_consumer(node: fx.Node) -> fx.Node | None:
    users = consumers(node)
    return users[0] if len(users) == 1 else None


def kind_of(model: nn.Module, node: fx.Node) -> str | None:
    """One of relu, relu6, add, average, identity and move; None for anything else."""
    if (module := module_of(model, node)) is not None:
        return _KIND_OF.get(type(module).__name__)
    if node.op == "call_method":
        name = str(node.target)
    elif node.op == "call_function" and (node.target.__module__ or "").startswith(("torch", "_operator")):
        name = getattr(node.target, "__name__", "")
    else:
        return None
    if name == "pad" and (node.kwargs.get("value") or any(node.args[3:])):
        return None
    if name.startswith("dropout") and node.kwargs.get("training") and not model.training:
        return None
    if _KIND_OF.get(name) == "add":
        plain = len(node.args) == 2 and not node.kwargs and all(isinstance(a, fx.Node) for a in node.args)
        return "add" if plain else None
    if node.target is operator.getitem and first_input(node) is None:
        return None
    return _KIND_OF.get(name)
