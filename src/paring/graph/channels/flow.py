"""Following every channel through one run of a model, which need not be traceable.

Each channel of each side of a module, such as its inputs or its outputs, gets a number as its label, and the labels
travel with the tensors. Two labels are "tied" if their channels must be removed together, as after a residual add. A
label is "pinned" if its channel must stay. The labels of a tensor have as many axes as it has, with a size of 1 except
on their "varying axes": those of a conv's output are [1, channels, 1, 1]. A tensor without labels has "sources": the
parameters and buffers that it was computed from, which must shrink with any channels that it meets later.

A string tells the sides of one module apart. Besides "in" and "out", these sides count channels:

    number NAME             an attribute, such as `num_heads`
    size CALL PLACE WIDTH   the size at position PLACE in the module's CALL-th view or split, which was WIDTH
    unflattened PLACE       one of the sizes of an `nn.Unflatten`
"""

import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._python_dispatch import TorchDispatchMode

from paring.errors import NOT_FORWARD_ERRORS
from paring.graph.branches import other_paths
from paring.graph.calls import placed, training_without_statistics
from paring.graph.channels.attention import has_plain_heads
from paring.graph.channels.edits import is_depthwise, width_of
from paring.graph.channels.operators import FIXED, OperatorTies, Source
from paring.graph.channels.read_weights import reads_as_calls
from paring.graph.channels.sizes import sizes_in
from paring.graph.channels.ties import NO_CHANNEL, Side, Ties, along, varying_axes
from paring.graph.inputs import Inputs
from paring.graph.modes import TorchFunction, Watcher, function_name
from paring.graph.trees import Call, tensor_list
from paring.graph.weights import WEIGHTED, channel_axis, groups_of
from paring.system.seeding import kept_generators

_LEAVES = (
    *WEIGHTED,
    _NormBase,
    nn.GroupNorm,
    nn.PReLU,
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.Embedding,
)
"""The modules that are not looked into: their channels are followed from their input to their output in one step."""
_SIZED = (*WEIGHTED, _NormBase, nn.GroupNorm, nn.PReLU, nn.LayerNorm, nn.RMSNorm)
"""The modules that take a fixed number of channels."""
_HEADS = re.compile(r"(n|num)?_?(attention_|attn_)?heads?|num_key_value_groups|n_rep")
"""Matches the names of attributes that hold the number of attention heads.

`num_key_value_groups` and `n_rep` count the query heads for each key head, which is all of them if there is only one.
"""


class _Attribute(int):
    """A module's int attribute that knows its `origin`, so it can be recognised when the forward uses it as a size."""

    origin: Side


class _Flow(TorchDispatchMode):
    """Runs a model, and collects its `ties` from each basic operator. It changes the model, which must be a copy."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.model = model
        self.ties = OperatorTies()
        self.running: list[tuple[str, nn.Module]] = []  # the modules whose forward is under way, the innermost last
        self.sized_calls: list[int] = []
        """For each running module, how many calls with sizes, such as `view`, its own forward has made so far."""
        self.ran: set[nn.Module] = set()
        self.failure = ""
        """The end of a sentence that says how the last failed `try_to_run` ended. It is empty if none has failed."""
        self.ignore_depth = 0
        """While this is above zero, operators are ignored: inside one of `_LEAVES`, and while labels are computed."""
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name), prepend=True)
            module.register_forward_hook(self._leave, with_kwargs=True)
            if not isinstance(module, _LEAVES):
                self._tag(name, module)

    def _tag(self, name: str, module: nn.Module) -> None:
        """Make the module's own tensors and whole numbers recognisable wherever the forward uses them."""
        for key, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and not nn.parameter.is_lazy(tensor):
                source = Source(name, key)
                self.ties.sources[tensor] = {source}
                self.ties.shapes[source] = tensor.shape
        for key, value in vars(module).items():
            if type(value) is int:
                number = _Attribute(value)
                number.origin = Side(name, f"number {key}")
                vars(module)[key] = number

    def _enter(self, name: str, module: nn.Module, args: Any) -> None:
        self.running.append((name, module))
        self.sized_calls.append(0)
        self.ran.add(module)
        if isinstance(module, _LEAVES):
            self.ignore_depth += 1

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        name, _ = self.running.pop()
        self.sized_calls.pop()
        if isinstance(module, _LEAVES):
            if self.ignore_depth == 1:  # this leaf is not inside another one
                self._through_module(name, module, tensor_list([args, kwargs]), tensor_list(output))
            self.ignore_depth -= 1

    def _through_module(self, name: str, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Tie the input's channels to those that the module reads, and label its output with those that it writes."""
        ties = self.ties
        x, y = inputs[0], outputs[0]
        axis = channel_axis(module)
        mixes_channels = isinstance(module, WEIGHTED) and not is_depthwise(module)
        # A norm or a depthwise conv writes the same channels that it reads, so its side "out" stands for both.
        sides = ("in" if mixes_channels else "out", "out")
        widths = [width_of(module, side) for side in sides]
        labels = ties.labels.get(x)
        if isinstance(module, nn.PReLU) and module.num_parameters == 1:  # one slope serves any number of channels
            ties.mark(y, labels)
            return
        # The module can be resized only if it states its widths, and its input and its output match them.
        both_have_axis = all(-tensor.dim() <= axis < tensor.dim() for tensor in (x, y))
        if not both_have_axis or widths != [x.shape[axis], y.shape[axis]]:
            self._through_fixed_module(name, module, inputs, outputs)
            return

        read, written = (ties.labels_of(name, side, width or 0) for side, width in zip(sides, widths, strict=True))
        if labels is not None and axis % labels.dim() == 1 and varying_axes(labels)[0] == 1:
            # The module's channels are on axis 1, but the labels may vary along later axes too, as when a linear
            # layer's output is viewed as a feature map. All the labels within one channel of that map are then tied.
            labels = ties.collapse(labels, varying_axes(labels)[1:])
        if labels is not None and varying_axes(labels) != [axis % labels.dim()]:
            ties.pin(labels, f"{name} works along another axis than its channels")
            labels = None
        ties.tie(read, torch.tensor(NO_CHANNEL) if labels is None else labels.flatten())  # `NO_CHANNEL` pins them
        # The groups of a grouped conv or a group norm must stay equal in size, unless each is one channel by itself.
        groups = module.num_groups if isinstance(module, nn.GroupNorm) else groups_of(module)
        if groups > 1 and (mixes_channels or groups != len(read)):
            ties.balanced += [list(read.chunk(groups)), list(written.chunk(groups))]
        # A single channel has no varying axis, so such an output gets no labels.
        ties.mark(y, along(written, axis, y.dim()) if len(written) > 1 else None)

    def _through_fixed_module(self, name: str, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Pin the channels around a module that cannot be resized. An attention may still lose heads inside."""
        ties = self.ties
        for x in inputs:
            ties.pin(ties.labels.get(x), f"its channels pass through {name}, which cannot be resized")
        for y in outputs:
            ties.mark(y, None)  # no labels, so its width counts as fixed
        if isinstance(module, nn.Embedding) and "weight" in module._parameters:
            # An embedding's output is traced back to its weight, which may be a bias for each head, as in T5.
            table = Source(name, "weight")
            ties.tables.add(table)
            ties.shapes[table] = module.weight.shape
            ties.sources[outputs[0]] = {table}
        if has_plain_heads(module):
            self._tie_heads(name, module, inputs[0], inputs[1])

    def _tie_heads(self, name: str, module: Any, query: Tensor, key: Tensor) -> None:
        """Tie each head of a `MultiheadAttention` to its rows of the packed projection and its inputs of `out_proj`."""
        ties = self.ties
        heads = ties.labels_of(name, "number num_heads", module.num_heads)
        width = module.num_heads * module.head_dim
        projected = ties.labels_of(name, "out", 3 * width)  # queries, keys and values
        out_proj_inputs = ties.labels_of(f"{name}.out_proj".lstrip("."), "in", width)
        for labels in (projected, out_proj_inputs):
            # The labels become [3 or 1, heads, channels of one head], and each head's are tied to that head's label.
            ties.tie(labels.reshape(-1, len(heads), module.head_dim), heads[:, None])
        query_count = query.shape[:-1].numel()
        key_count = key.shape[:-1].numel()
        key_length = key.shape[-2 if module.batch_first else 0]
        # The projections of the queries, keys and values, plus the attention's two matrix products.
        macs = width * ((query_count + 2 * key_count) * module.embed_dim + 2 * query_count * key_length)
        ties.products.append((heads, macs))

    def __torch_dispatch__(self, func: TorchFunction, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operator, and label its results. The operators that compute those labels are not followed."""
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if self.ignore_depth == 0:
            self.ignore_depth += 1
            self.ties.apply(func, args, kwargs, output)
            self.ignore_depth -= 1
        return output

    def _after_call(self, func: TorchFunction, args: Any, output: Any) -> None:
        """After a view, a split or an unflatten, record which sizes and attributes of the forward count channels."""
        sizes = sizes_in(func, args)  # None unless the call is a view, a reshape or a split
        is_view_or_split = sizes is not None or function_name(func) == "unflatten"
        if self.ignore_depth > 0 or not self.running or not is_view_or_split:
            return
        name, module = self.running[-1]
        for place, labels, axis in self._channel_axes(args, output, sizes or []):
            size = sizes[place] if sizes else -1  # torch infers a size of -1, so that needs no override
            width = labels.shape[axis]
            sides = []  # each of these names a number that would have to change if channels were removed here
            if size != -1:
                sides.append(Side(name, f"size {self.sized_calls[-1]} {place} {width}"))
            if isinstance(module, nn.Unflatten):
                # These are the (axis, size) of each axis that the module makes.
                new_axes = enumerate(module.unflattened_size, start=int(module.dim) % args[0].dim())
                sides += [Side(name, f"unflattened {i}") for i, entry in enumerate(new_axes) if entry == (axis, width)]
            # The size is an attribute of this module, or of one whose forward has led here.
            if isinstance(size, _Attribute) and size.origin.name in dict(self.running):
                sides.append(size.origin)
            # If the channels were split into several axes, one that is not the last may count heads.
            if len(varying_axes(labels)) > 1 and axis != labels.dim() - 1:
                head_counts = [key for key, value in vars(module).items() if _HEADS.fullmatch(key) and value == width]
                sides += [Side(name, f"number {key}") for key in head_counts]
            self.ties.sizes += [(side, labels, axis) for side in sides]
        if sizes is not None:
            self.sized_calls[-1] += 1

    def _channel_axes(self, args: Any, output: Any, sizes: list[Any]) -> Iterator[tuple[int, Tensor, int]]:
        """Yield each size of a view or a split that counts channels, as (position in `sizes`, labels, their axis).

        If this view has just split the channels into several axes, such as heads and their width, also record which of
        those axes the forward gave as -1.
        """
        labels_of = self.ties.labels
        if not isinstance(output, Tensor):  # the parts of a split
            for place, part in enumerate(output[: len(sizes)]):
                if part in labels_of:
                    for axis in varying_axes(labels_of[part]):
                        if part.shape[axis] != args[0].shape[axis]:
                            yield place, labels_of[part], axis
        elif output in labels_of:
            labels = labels_of[output]
            reshaped = self.ties.reshaped
            if reshaped and reshaped[-1].labels.shape == labels.shape and -1 in sizes:
                reshaped[-1].inferred_axis = sizes.index(-1)
            for axis in varying_axes(labels):
                yield axis, labels, axis  # a view has one size for each axis, so the position is the axis

    def run(self, example: Inputs, path: Callable[[Call], Any] = nullcontext) -> None:
        """Run the model once.

        `path` takes the model's arguments, and returns a context that makes the forward take one of its other branches.
        """
        self.running = []
        self.sized_calls = []
        self.ignore_depth = 0
        arguments = placed(self.model, example)  # copies, on the model's device
        for tensor in tensor_list(arguments):
            self.ties.sources[tensor] = {FIXED}  # nothing can change the width of the model's inputs
        watcher = Watcher(self._after_call, keywords=False)  # only positional sizes can be overridden after a cut
        # `reads_as_calls` turns `F.linear(x, layer.weight)` into a call of the layer, so that its hooks run.
        with torch.no_grad(), path(arguments), watcher, self, reads_as_calls(self.model):
            output = self.model(*arguments.args, **arguments.kwargs)
        for tensor in tensor_list(output):
            if tensor in self.ties.labels:  # put first, since a group reports only its first reason
                self.ties.pinned.insert(0, (self.ties.labels[tensor], "its channels are the model's output"))

    def try_to_run(self, example: Inputs, path: Callable[[Call], Any] = nullcontext) -> None:
        """Run the other branch of a condition, or the training forward. Either may fail on this input.

        If it fails, the layers that it did not finish count as idle, and `pin_neighbours` later keeps the channels that
        they may need.
        """
        finished = set(self.ran)
        try:
            self.run(example, path)
        except NOT_FORWARD_ERRORS:
            raise
        except Exception as error:  # the forward is the user's code
            self.ran -= {module for _, module in self.running} - finished  # the error has left these unfinished
            self.failure = f", which ended in {type(error).__name__}: {str(error)[:100]}"

    def idle_layers(self) -> dict[str, nn.Module]:
        """Return the layers and norms that have not run, other than those inside a module that is not looked into."""
        done = self.ran | {inner for module in self.ran if isinstance(module, _LEAVES) for inner in module.modules()}
        return {name: m for name, m in self.model.named_modules() if isinstance(m, _SIZED) and m not in done}

    def pin_neighbours(self, name: str, idle: nn.Module) -> None:
        """Pin the channels that an idle layer would need if it ran for another input, as an expert does.

        Nothing shows which layers are its neighbours. So a layer's channels are pinned if there are as many of them as
        the idle layer reads, or if they are inputs and there are as many as it writes.
        """
        in_width, out_width = width_of(idle, "in"), width_of(idle, "out")
        if isinstance(idle, nn.LayerNorm | nn.RMSNorm):  # these may work on several axes, with the channels last
            in_width = out_width = idle.normalized_shape[-1]
        for (other, side), labels in self.ties.sides.items():
            has_same_width = len(labels) == in_width or (side == "in" and len(labels) == out_width)
            if has_same_width and side in ("in", "out") and isinstance(self.model.get_submodule(other), WEIGHTED):
                self.ties.pin(labels, f"{name} did not run on the example{self.failure}, and may use these channels")


def follow_channels(model: nn.Module, example: Inputs) -> Ties:
    """Return the ties between the channels of `model`, which must be a copy in evaluation mode.

    Both branches of each condition on the input's values are followed. If some layers still have not run, such as an
    auxiliary head, the training forward is followed too.
    """
    paths = other_paths(model, example)
    flow = _Flow(model)
    flow.run(example)
    for path in paths:
        flow.try_to_run(example, path)
    if flow.idle_layers():
        # Dropout draws random numbers in training, so the generators are restored afterwards.
        with kept_generators(), training_without_statistics(model):
            flow.try_to_run(example)
        for name, idle in flow.idle_layers().items():
            flow.pin_neighbours(name, idle)
    return flow.ties
