"""Tracing a model's data flow with torch.fx, and telling what its nodes do."""

import inspect
import operator
import pickle
import random
import sys
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from paring.errors import first_line
from paring.graph.channels.sizes import ResizedForward
from paring.graph.hooks import has_hooks, run_hooks, run_pre_hooks
from paring.graph.inputs import Inputs, by_name, signature_of
from paring.graph.modes import function_name
from paring.graph.recomputation import checkpoint_region
from paring.graph.trees import Call

_DROP_PATHS = ("StochasticDepth", "DropPath")  # the classes that skip a residual branch at random in training
# Each kind of node, with the names of the classes, functions and methods that are of that kind.
_KINDS = {
    "relu": ("ReLU", "relu", "relu_"),
    "relu6": ("ReLU6", "relu6"),
    "silu": ("SiLU", "silu"),
    "hardswish": ("Hardswish", "hardswish"),
    "hardsigmoid": ("Hardsigmoid", "hardsigmoid"),
    "sigmoid": ("Sigmoid", "sigmoid"),
    # The other activation functions.
    "smooth": ("GELU", "gelu", "LeakyReLU", "leaky_relu", "Mish", "mish", "ELU", "elu", "Tanh", "tanh"),
    "mul": ("mul", "mul_", "imul"),
    "add": ("add", "add_", "iadd"),
    "average": ("AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AvgPool1d", "AvgPool2d", "mean",
                "adaptive_avg_pool1d", "adaptive_avg_pool2d", "avg_pool1d", "avg_pool2d",
                "AdaptiveAvgPool3d", "AvgPool3d", "adaptive_avg_pool3d", "avg_pool3d"),
    # These change nothing in evaluation.
    "identity": ("Identity", "Dropout", "Dropout1d", "Dropout2d", "dropout", "dropout2d", "contiguous",
                 "Dropout3d", "stochastic_depth", *_DROP_PATHS),
    # These select or move values, or add zeros, so a quantized tensor stays on its grid.
    "move": ("MaxPool1d", "MaxPool2d", "Flatten", "ZeroPad2d", "max_pool1d", "max_pool2d", "flatten", "view",
             "reshape", "permute", "transpose", "squeeze", "unsqueeze", "getitem", "pad", "MaxPool3d", "max_pool3d"),
}  # fmt: skip
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}


class UntraceableError(Exception):
    """The model's forward is not one fixed graph."""


def is_leaf(module: nn.Module) -> bool:
    """Return whether a trace keeps the module as one node, rather than look into it."""
    if isinstance(module, _BatchNorm) or type(module).__name__ in _DROP_PATHS:
        return True
    # `has_slots` marks a layer that can take a mask and quantizers. A module sets `is_opaque` to ask not to be traced.
    if getattr(module, "has_slots", False) or getattr(module, "is_opaque", False):
        return True
    # After channels are removed, this wrapper overrides sizes that the forward hard-codes. A trace would miss that.
    if isinstance(vars(module).get("forward"), ResizedForward):
        return True
    return type(module).__module__.startswith("torch.nn") and not isinstance(module, nn.Sequential)


def _autocasting() -> list[bool]:
    return [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")]


def _random_state() -> object:
    """Return the states of the generators of torch, Python and NumPy, in a form that `==` can compare."""
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), pickle.dumps(np.random.get_state())


def _unpacked_like(template: Any, whole: Any) -> Any:
    """Index the single proxy `whole` into a proxy for each part, nested in the same containers as `template`.

    For the template `(a, {"k": b})` of two proxies, the result is `(whole[0], {"k": whole[1]["k"]})`.
    """
    if isinstance(template, list | tuple):
        parts = [_unpacked_like(part, whole[index]) for index, part in enumerate(template)]
        # A named tuple, which has `_fields`, is built from separate arguments.
        return type(template)(*parts) if hasattr(template, "_fields") else type(template)(parts)
    if isinstance(template, dict):
        return type(template)({key: _unpacked_like(part, whole[key]) for key, part in template.items()})
    return whole if isinstance(template, fx.Proxy) else template


class _Tracer(fx.Tracer):
    """Gives each node a key that is the same in the training graph and the evaluation graph.

    A key such as "layer1.0/add#0" consists of the module's path, the operator, and the number of earlier such nodes.
    """

    proxy_buffer_attributes = True  # torch.fx then traces what is computed from a buffer, as it does for a parameter

    def __init__(self, leaves: Collection[nn.Module], hooks: str) -> None:
        super().__init__()
        self.leaves = leaves
        self.hooks = hooks
        self.label_counts: Counter[str] = Counter()
        self.autocasting = _autocasting()
        self.outer_region = checkpoint_region()  # the activation checkpoint that the trace itself runs under, if any

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_leaf(m) or m in self.leaves

    def to_bool(self, obj: fx.Proxy) -> bool:
        """Take the condition of an `assert` to be true. It holds for every input, so it is no branch."""
        # Two frames up, past `Proxy.__bool__`, is the forward's line that tests the condition.
        (line,) = inspect.getframeinfo(sys._getframe(2)).code_context or [""]
        return line.lstrip().startswith(("assert ", "assert(")) or super().to_bool(obj)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Trace a module's call. Its hooks become nodes that call them, or are skipped or inlined, as `hooks` says.

        By itself, torch.fx inlines the hooks of a module that it looks into: they run only once, on proxies.
        """
        if self.hooks == "inline" or not has_hooks(m) or self.is_leaf_module(m, module_qualified_name=""):
            return super().call_module(m, forward, args, kwargs)
        if self.hooks == "skip":
            return super().call_module(m, m.forward, args, kwargs)
        # The graph gets the module itself as a value, and passes it to the functions that run its hooks.
        module_proxy = self.create_proxy("get_attr", self.path_of_module(m), (), {})
        if m._forward_pre_hooks:
            hooked = self.create_proxy("call_function", run_pre_hooks, (module_proxy, args, kwargs), {})
            args, kwargs = _unpacked_like((args, kwargs), hooked)
        output = super().call_module(m, m.forward, args, kwargs)
        if m._forward_hooks:
            hooked = self.create_proxy("call_function", run_hooks, (module_proxy, args, kwargs, output), {})
            output = _unpacked_like(output, hooked)
        return output

    def create_node(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Add a node, with its key and any activation checkpoint that it runs under in its `meta`."""
        if not torch.is_grad_enabled() or _autocasting() != self.autocasting:
            raise UntraceableError("its forward switches gradients or autocast, which a graph would forget")
        node = super().create_node(kind, target, *args, **kwargs)
        label = f"{self.scope.module_path}/{function_name(target)}"
        node.meta["key"] = f"{label}#{self.label_counts[label]}"
        self.label_counts[label] += 1
        region = checkpoint_region()
        if region is not self.outer_region:  # the forward runs this node under `torch.utils.checkpoint`
            node.meta["checkpoint"] = region
        return node


def optional_arguments(model: nn.Module) -> dict[str, Any]:
    """Return the default of each of the forward's parameters that has one."""
    parameters = signature_of(model).parameters
    return {name: p.default for name, p in parameters.items() if p.default is not p.empty}


def non_default_arguments(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """Return the optional arguments that a call does not leave at their defaults."""
    passed = by_name(model, Call(*args, **kwargs))
    return [name for name, default in optional_arguments(model).items() if passed.get(name, default) is not default]


def trace(
    model: nn.Module, example: Inputs | None = None, *, leaves: Collection[nn.Module] = (), hooks: str = "call"
) -> fx.Graph:
    """Return the graph of `model` in its current mode, with optional arguments at their defaults.

    A forward that draws random numbers, makes tensors or sets attributes is refused, because that would happen only
    once, during the trace, and not each time that the graph runs.

    The modules in `leaves` stay single nodes. `hooks` says what becomes of the hooks of the modules that the trace
    looks into: with "call" the graph calls them, with "skip" it leaves them out, and with "inline" they are traced as
    if they were part of the forward.
    """
    if is_leaf(model):
        raise UntraceableError("the model is a single layer")
    parameters = signature_of(model).parameters.values()
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise UntraceableError("its forward takes *args or **kwargs")
    if example is not None:
        non_default = non_default_arguments(model, args=(), kwargs=by_name(model, example))
        if non_default:
            raise UntraceableError(f"it is called with the optional argument {non_default[0]}")
    # Each module's live attributes and a saved copy, to notice and undo whatever the forward sets.
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    random_state = _random_state()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            graph = _Tracer(leaves, hooks).trace(model, concrete_args=optional_arguments(model) or None)
    except Exception as error:  # the forward is the user's code, run on proxies: it can raise anything
        raise UntraceableError(first_line(error)[:120] or type(error).__name__) from error
    finally:
        # These are the attributes that the forward has added or replaced.
        written = [
            name for live, saved in attributes for name in live if name not in saved or live[name] is not saved[name]
        ]
        if written:
            for live, saved in attributes:
                live.clear()
                live.update(saved)
    if _random_state() != random_state:
        raise UntraceableError("its forward draws random numbers that do not depend on the input")
    if written:
        # The error names only the first attribute. torch.fx stores a tensor that the forward makes as an attribute too.
        is_constant = written[0].startswith("_tensor_constant")
        raise UntraceableError(
            "its forward makes a constant tensor" if is_constant else f"its forward sets {written[0]}"
        )
    return graph


def module_of(model: nn.Module, node: object) -> nn.Module | None:
    """Return the module that the node calls, if it calls one."""
    if isinstance(node, fx.Node) and node.op == "call_module":
        return model.get_submodule(str(node.target))
    return None


def operator_name(model: nn.Module, node: fx.Node) -> str:
    """Return the name of the node's function or method, or its module's class name in lower case."""
    module = module_of(model, node)
    return function_name(node.target) if module is None else type(module).__name__.lower()


def first_input(node: fx.Node) -> fx.Node | None:
    """Return the node's first argument, if that is a node."""
    match node.args:
        case (fx.Node() as first, *_):
            return first
    return None


def _reads_metadata(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return node.op == "call_method" and node.target in ("size", "dim")


def consumers(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that use the values of `node`, rather than its shape."""
    return [user for user in node.users if not _reads_metadata(user)]


def sole_consumer(node: fx.Node) -> fx.Node | None:
    """Return the node that uses the values of `node`, if only one does."""
    users = consumers(node)
    return users[0] if len(users) == 1 else None


def kind_of(model: nn.Module, node: fx.Node) -> str | None:
    """Return what the node does, as a key of `_KINDS` such as "relu" or "add", or None if it is of no such kind."""
    module = module_of(model, node)
    if module is not None:
        return _KIND_OF.get(type(module).__name__)
    # A name is trusted only for a method, or for a function of torch or of Python's `operator` module.
    from_torch = node.op == "call_function" and (node.target.__module__ or "").startswith(("torch", "_operator"))
    if node.op != "call_method" and not from_torch:
        return None
    name = function_name(node.target)
    # The arguments of `pad` are (input, pad, mode, value).
    if name == "pad" and (node.kwargs.get("value") or any(node.args[3:])):  # it pads with another value than zero
        return None
    if name.startswith("dropout") and node.kwargs.get("training") and not model.training:  # it drops in evaluation too
        return None
    if node.target is operator.getitem and first_input(node) is None:  # what it indexes is not a traced value
        return None
    kind = _KIND_OF.get(name)
    of_two_tensors = len(node.args) == 2 and not node.kwargs and all(isinstance(arg, fx.Node) for arg in node.args)
    if kind in ("add", "mul") and not of_two_tensors:  # such as `x + 1`
        return None
    return kind
