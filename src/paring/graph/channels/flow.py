"""Following every channel through one run of a model, which need not be traceable."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from paring.errors import NEVER_THE_MODELS
from paring.graph.branches import other_paths
from paring.graph.calls import in_mode, placed
from paring.graph.channels.attention import has_plain_heads
from paring.graph.channels.edits import is_depthwise, width_of
from paring.graph.channels.operators import FIXED, Operators
from paring.graph.channels.read_weights import reads_as_calls
from paring.graph.channels.sizes import sizes_in
from paring.graph.channels.ties import Side, Ties, varying
from paring.graph.inputs import Inputs
from paring.graph.trees import Call, tensors_in
from paring.graph.weights import WEIGHTED, channel_axis, groups_of
from paring.system.seeding import kept_generators

_WHOLE = (*WEIGHTED, _NormBase, nn.GroupNorm, nn.PReLU, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, nn.Embedding)
"""The modules that are not looked into."""
_SIZED = (*WEIGHTED, _NormBase, nn.GroupNorm, nn.PReLU, nn.LayerNorm, nn.RMSNorm)
_HEADS = re.compile(r"(n|num)?_?(attention_|attn_)?heads?|num_key_value_groups|n_rep")
"""Names for the number of heads. The last two count them all where one key head serves all."""


class _Attribute(int):
    """A module's whole number, which is recognised where the forward passes it on."""

    origin: Side


class _Calls(TorchFunctionMode):
    def __init__(self, after: Callable[..., None]) -> None:
        super().__init__()
        self.after = after

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.after(func, args, output := func(*args, **(kwargs or {})))
        return output


class _Kernels(TorchDispatchMode):
    def __init__(self, after: Callable[..., None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.after = after

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.after(func, args, kwargs or {}, output := func(*args, **(kwargs or {})))
        return output


class _Flow:
    """Changes `model`, which must be a copy."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.ties = model, Ties()
        self.operators = Operators(self.ties)
        self.running: list[tuple[str, nn.Module]] = []
        self.calls: list[int] = []
        """For each running module, the calls with sizes that its own forward has made."""
        self.ran: set[nn.Module] = set()
        self.failure = ""
        """How a path that is not the example's own has failed, if one has."""
        self.busy = 0
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name), prepend=True)
            module.register_forward_hook(self._leave, with_kwargs=True)
            for key, tensor in (module._parameters | module._buffers).items():
                if tensor is not None and not nn.parameter.is_lazy(tensor) and not isinstance(module, _WHOLE):
                    self.operators.sources[tensor] = {Side(name, key)}
                    self.operators.shapes[Side(name, key)] = tensor.shape
            for key, value in vars(module).items():
                if type(value) is int and not isinstance(module, _WHOLE):
                    vars(module)[key] = number = _Attribute(value)
                    number.origin = Side(name, f"number {key}")

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self.running.append((name, module))
        self.calls.append(0)
        self.ran.add(module)
        self.busy += isinstance(module, _WHOLE)

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        (name, _), _ = self.running.pop(), self.calls.pop()
        if isinstance(module, _WHOLE) and self.busy == 1:
            self._through(name, module, [*tensors_in([args, kwargs]).values()], [*tensors_in(output).values()])
        self.busy -= isinstance(module, _WHOLE)

    def _through(self, name: str, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        ties, operators, axis = self.ties, self.operators, channel_axis(module)
        sides = ("in", "out") if isinstance(module, WEIGHTED) and not is_depthwise(module) else ("out", "out")
        widths = [width_of(module, side) for side in sides]
        labels = operators.labels.get(inputs[0])
        if isinstance(module, nn.PReLU) and module.num_parameters == 1:
            return operators.mark(outputs[0], labels)
        if widths != [x.shape[axis] for x in (inputs[0], outputs[0]) if x.dim() > max(axis, -1 - axis)]:
            for x in inputs:
                ties.pin(operators.labels.get(x), f"its channels pass through {name}, which cannot be resized")
            for y in outputs:
                operators.mark(y, None)
            if isinstance(module, nn.Embedding) and "weight" in module._parameters:
                operators.tables[Side(name, "weight")] = module.embedding_dim
                operators.sources[outputs[0]] = {Side(name, "weight")}
            return self._heads(name, module, inputs) if has_plain_heads(module) else None

        read, written = (ties.labels_of(name, side, width or 0) for side, width in zip(sides, widths, strict=True))
        if labels is not None and axis % labels.dim() == varying(labels)[0] == 1:
            labels = ties.collapse(labels, varying(labels)[1:])  # a linear layer's output, viewed as a feature map
        if labels is not None and varying(labels) != [axis % labels.dim()]:
            ties.pin(labels, f"{name} works along another axis than its channels")
            labels = None
        ties.tie(read, torch.tensor(0) if labels is None else labels.flatten())
        groups = module.num_groups if isinstance(module, nn.GroupNorm) else groups_of(module)
        if groups > 1 and not (sides[0] == "out" and groups == len(read)):
            ties.parts += [list(read.chunk(groups)), list(written.chunk(groups))]
        rank = outputs[0].dim()
        shaped = written.reshape([-1 if index == axis % rank else 1 for index in range(rank)])
        operators.mark(outputs[0], shaped if len(written) > 1 else None)

    def _heads(self, name: str, module: Any, inputs: list[Tensor]) -> None:
        heads, width = (
            self.ties.labels_of(name, "number num_heads", module.num_heads),
            module.num_heads * module.head_dim,
        )
        for side, size in ((Side(name, "out"), 3 * width), (Side(f"{name}.out_proj".lstrip("."), "in"), width)):
            self.ties.tie(self.ties.labels_of(*side, size).reshape(-1, len(heads), module.head_dim), heads[:, None])
        query, key = (x.shape[:-1].numel() for x in (inputs[0], inputs[1]))
        length = inputs[1].shape[-2 if module.batch_first else 0]
        self.ties.products.append((heads, width * ((query + 2 * key) * module.embed_dim + 2 * query * length)))

    def _kernel(self, func: Callable[..., Any], args: Any, kwargs: Any, output: Any) -> None:
        if not self.busy:
            self.busy += 1
            self.operators.apply(func, args, kwargs, output)
            self.busy -= 1

    def _call(self, func: Callable[..., Any], args: Any, output: Any) -> None:
        """Note which of the forward's sizes count channels."""
        sizes = sizes_in(func, args)
        if self.busy or not self.running or (sizes is None and getattr(func, "__name__", "") != "unflatten"):
            return
        (name, module), call, ties = self.running[-1], self.calls[-1], self.ties
        self.calls[-1] += sizes is not None
        if isinstance(output, Tensor):
            labels = self.operators.labels.get(output)
            counted = [] if labels is None else [(axis, labels, axis) for axis in varying(labels)]
            if ties.grids and ties.grids[-1].labels.shape == getattr(labels, "shape", None) and -1 in (sizes or ()):
                ties.grids[-1].free = (sizes or []).index(-1)
        else:
            parts = [(self.operators.labels.get(part), part) for part in output[: len(sizes or ())]]
            counted = [
                (place, labels, axis)
                for place, (labels, part) in enumerate(parts)
                for axis in ([] if labels is None else varying(labels))
                if part.shape[axis] != args[0].shape[axis]
            ]
        for place, labels, axis in counted:
            size, width = sizes[place] if sizes else -1, labels.shape[axis]
            found = [Side(name, f"size {call} {place} {width}")] * (size != -1)
            if isinstance(module, nn.Unflatten):
                written = enumerate(module.unflattened_size, int(module.dim) % args[0].dim())
                found += [Side(name, f"unflattened {i}") for i, entry in enumerate(written) if entry == (axis, width)]
            if isinstance(size, _Attribute) and size.origin.name in dict(self.running):
                found.append(size.origin)
            if len(varying(labels)) > 1 and axis != labels.dim() - 1:
                named = [key for key, value in vars(module).items() if _HEADS.fullmatch(key) and value == width]
                found += [Side(name, f"number {key}") for key in named]
            ties.sizes += [(side, labels, axis) for side in found]

    def run(self, example: Inputs, path: Callable[[Call], Any] = nullcontext) -> None:
        given, self.running, self.calls, self.busy = placed(self.model, example), [], [], 0
        for tensor in tensors_in(given).values():
            self.operators.sources[tensor] = {FIXED}
        with torch.no_grad(), path(given), _Calls(self._call), _Kernels(self._kernel), reads_as_calls(self.model):
            output = self.model(*given.args, **given.kwargs)
        for tensor in tensors_in(output).values():
            if (labels := self.operators.labels.get(tensor)) is not None:
                self.ties.pinned.insert(0, (labels.flatten(), "its channels are the model's output"))

    def try_to_run(self, example: Inputs, path: Callable[[Call], Any] = nullcontext) -> None:
        """Run the other side of a condition, or the training forward, which need not fit this input.

        If it fails, the layers that it did not finish count as idle, and so keep their neighbours' channels.
        """
        finished = set(self.ran)
        try:
            self.run(example, path)
        except NEVER_THE_MODELS:
            raise
        except Exception as error:  # the forward is the user's code
            self.ran -= {module for _, module in self.running} - finished
            self.failure = f", which ended in {type(error).__name__}: {str(error)[:100]}"


def _width(module: nn.Module, side: str) -> int | None:
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return module.normalized_shape[-1]
    return width_of(module, side if isinstance(module, WEIGHTED) else "out")


def _hold_neighbours(model: nn.Module, ties: Ties, ran: set[nn.Module], failure: str) -> None:
    """A layer that did not run may run for another input, as an expert does, and then needs its neighbours' channels.

    Nothing shows who they are, so every layer that it could follow or feed keeps its own: those of its widths.
    """
    modules = dict(model.named_modules())
    for name, idle in ((n, m) for n, m in modules.items() if isinstance(m, _SIZED) and m not in ran):
        widths = {side: _width(idle, side) for side in ("in", "out")}
        for side, labels in ties.sides.items():
            fits = len(labels) == widths["in"] or (side.side == "in" and len(labels) == widths["out"])
            if fits and side.side in widths and isinstance(modules[side.name], WEIGHTED):
                ties.pin(labels, f"{name} did not run on the example{failure}, and may use these channels")


def follow_channels(model: nn.Module, example: Inputs) -> Ties:
    """`model` must be a copy in evaluation. Layers that only run in training, such as an auxiliary head, count too."""
    paths, flow = other_paths(model, example), _Flow(model)
    flow.run(example)
    for path in paths:
        flow.try_to_run(example, path)
    closed = {inner for module in flow.ran if isinstance(module, _WHOLE) for inner in module.modules()}
    if any(isinstance(module, _SIZED) and module not in flow.ran | closed for module in model.modules()):
        with kept_generators(), in_mode(model, training=True):
            for norm in (module for module in model.modules() if isinstance(module, _NormBase)):
                norm.training = False
            flow.try_to_run(example)
        closed = {inner for module in flow.ran if isinstance(module, _WHOLE) for inner in module.modules()}
        _hold_neighbours(model, flow.ties, flow.ran | closed, flow.failure)
    return flow.ties
