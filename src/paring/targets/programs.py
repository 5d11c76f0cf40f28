"""Preparing a model for export as a `Source`, and capturing its forward with torch.export, for any target's writer.

torch.export traces the forward at one size of input. A guard is a condition on the sizes that held during that trace,
such as `x.shape[-1] > 16`. At a size that breaks a guard, the forward may take a path that the file lacks, so this
module also finds such sizes for the file to be checked at.

A dynamic axis is an axis of an input whose size may vary. Each has a name, or label. `Axes.named` holds {axis: name}
for each input tensor, and `Sizes` maps such names to sizes, as in {"batch": 2, "height": 32}.
"""

import io
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, cast

import torch
from torch import Tensor, nn

from paring.errors import ParingError, first_line
from paring.graph.axes import BATCH, Axes, add_axes, batch_axes, output_names, parameter_names
from paring.graph.calls import call, copy_of, evaluating, placed, probe
from paring.graph.trees import Call, in_float32, map_tensors, tensor_list, tensors_in
from paring.layers.adoption import make_compressible, uncompiled
from paring.layers.compressed import refittable_layers
from paring.layers.grids import quantizers_of
from paring.layers.recipe import runtime_of
from paring.targets.graphs import Graph, Sizes

# The sizes that are searched for one that breaks a guard: every size from 2 to 17, and then the usual large sizes
# (24, 32, 48, 64 and so on up to 6,144), each also with 1 added.
_TRIED_SIZES = sorted(
    {*range(2, 18), *(base * 2**power + extra for base in (2, 3) for power in range(3, 12) for extra in (0, 1))}
)
_LARGE_SIZES = (1025, 513, 257, 129, 65, 33, 17)  # each is just above a power of two
_MOST_SUSPECTS = 8  # one search for sizes that break guards returns at most this many
_MOST_VALUES = 1 << 24  # a size is not tried if the inputs would then hold more values than this


@contextmanager
def silenced() -> Iterator[None]:
    """Hide logs, warnings and prints. The exporters print whole graphs, and warn of what a user cannot change."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def root_cause(error: BaseException) -> str:
    """Return the type and the first line of the error's root cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {first_line(error)[:200]}"


class Entry(nn.Module):
    """Wraps a model so that it takes and gives plain tensors, however its own inputs and outputs are nested.

    The wrapper also calls the model in the ordinary way. torch.export would call the `forward` of the model's class,
    and so miss a `forward` that has been set on the instance.
    """

    def __init__(self, model: nn.Module, example: Call) -> None:
        super().__init__()
        self.model = model
        self.example = example  # which shows how the model's inputs are nested
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        tensors = iter(inputs)
        # Rebuild the nested arguments, by putting the next of the inputs in place of each of the example's tensors.
        arguments = map_tensors(lambda *_: next(tensors), self.example)
        return tuple(tensor_list(self.model(*arguments.args, **arguments.kwargs)))


def _traced_sizes(axes: Axes) -> Sizes:
    """Return the size of each dynamic axis for tracing. It is never 1, which torch.export takes for a constant."""
    return {name: 2 if size == 1 or name == BATCH else size for name, size in axes.sizes().items()}


def traced_example(axes: Axes) -> Call:
    """Return the example at the sizes at which the forward is traced."""
    return axes.resized(_traced_sizes(axes))


def captured(entry: nn.Module, axes: Axes) -> torch.export.ExportedProgram:
    """Capture `entry` with torch.export, with every named axis dynamic."""
    tensors = tuple(tensor_list(traced_example(axes)))
    shapes = tuple(dict.fromkeys(named, torch.export.Dim.DYNAMIC) for named in axes.named)
    with silenced():
        # `Entry.forward` has the one parameter `*inputs`, so all the shapes go in one item of `dynamic_shapes`.
        return torch.export.export(entry, tensors, dynamic_shapes=(shapes,), strict=False)


def _values_at(axes: Axes, sizes: Sizes) -> int:
    """Return how many values the inputs hold at these `sizes`.

    An axis that `sizes` does not name keeps the example's size, except that the batch has two samples.
    """
    sizes = {BATCH: 2, **sizes}
    # A static axis has no label. It is looked up as "", which `sizes` never has.
    return sum(
        math.prod(sizes.get(labels.get(axis, ""), example_size) for axis, example_size in enumerate(x.shape))
        for x, labels in zip(tensor_list(axes.example), axes.named, strict=True)
    )


def large_sizes(axes: Axes) -> list[Sizes]:
    """Return up to two large sizes, at which a forward might start to work in chunks or in tiles.

    The first has a large batch. In the second, all the other dynamic axes are large.
    """
    groups = []  # each has the names of axes that grow together
    if BATCH in axes.sizes():
        groups.append([BATCH])
    if axes.besides_batch():
        groups.append(axes.besides_batch())
    large = []
    for labels in groups:
        for size in _LARGE_SIZES:  # take the largest at which the inputs stay well below the limit
            sizes = dict.fromkeys(labels, size)
            if _values_at(axes, sizes) <= _MOST_VALUES / 8:
                large.append(sizes)
                break
    return large


def _guards_of(program: torch.export.ExportedProgram, axes: Axes) -> tuple[list[Any], dict[Any, str]]:
    """Return the guards that involve only dynamic axes, and the name of the axis that each of their symbols means."""
    traced_inputs = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    symbols: dict[Any, str] = {}
    guards = []
    for name, named in zip(program.graph_signature.user_inputs, axes.named, strict=True):
        for axis, label in named.items():
            size = traced_inputs[name].shape[axis]
            if isinstance(size, torch.SymInt):
                symbols |= dict.fromkeys(size.node.expr.free_symbols, label)
                guards = [guard.expr for guard in cast(Any, size.node.shape_env).guards]  # the same for all sizes
    return [guard for guard in guards if guard.free_symbols <= symbols.keys()], symbols


def sizes_beyond_guards(program: torch.export.ExportedProgram, axes: Axes) -> list[Sizes]:
    """Return sizes that break one of the program's guards.

    An ONNX file keeps no guards, so it must be run at these sizes to see whether the forward's other path matters.
    """
    guards, symbols = _guards_of(program, axes)
    traced = _traced_sizes(axes)
    # Besides the usual sizes, each number in a guard is tried, times 1, 2, 4 and so on up to 32, and also with 1 added.
    numbers = {abs(int(atom)) for guard in guards for atom in guard.atoms() if atom.is_Integer}
    multiples = {number * 2**power + extra for number in numbers for power in range(6) for extra in (0, 1)}

    def breaking(groups: list[list[str]]) -> list[Sizes]:
        """Return, for each guard, the size nearest to the example's that breaks it.

        Each trial gives one new size to all the axes of one of the `groups`.
        """
        trials = [dict.fromkeys(group, size) for group in groups for size in {*_TRIED_SIZES, *multiples} if size > 1]
        trials = [sizes for sizes in trials if _values_at(axes, sizes) <= _MOST_VALUES]
        trials.sort(key=lambda sizes: abs(_values_at(axes, sizes) - _values_at(axes, {})))
        nearest = []
        for guard in guards:
            for sizes in trials:
                # With a size put in for each symbol, a guard is either true or false.
                if not guard.xreplace({symbol: (traced | sizes)[label] for symbol, label in symbols.items()}):
                    if sizes not in nearest:
                        nearest.append(sizes)
                    break
        return nearest[:_MOST_SUSPECTS]

    suspects = breaking([[label] for label in traced])
    other_axes = axes.besides_batch()
    if len(other_axes) > 1:
        suspects += breaking([other_axes])
    # If a larger size breaks a guard, the other path may have conditions of its own, which tracing never met.
    # So such an axis is also checked at a very large size.
    grown_axes = {label for sizes in suspects for label, size in sizes.items() if size > traced[label]}
    return suspects + [sizes for sizes in large_sizes(axes) if grown_axes.intersection(sizes)]


def _input_names(model: nn.Module, axes: Axes, requested: Sequence[str] | None) -> list[str]:
    """Return the names of the file's inputs: the `requested` names if there are any, and else default ones.

    A model's only tensor is called `input`. Several positional tensors whose only dynamic axis is a leading batch are
    called `input0`, `input1` and so on. Any other inputs are named after the parameters of the forward.
    """
    count = len(axes.named)
    if requested is not None:
        if not len(requested) == len(set(requested)) == count:
            raise ParingError(f"input_names must hold {count} different names, one for each tensor")
        return list(requested)
    # Plain means that each positional argument is one tensor, and that no tensor is passed by keyword.
    are_plain = list(tensors_in(axes.example)) == [(index,) for index in range(len(axes.example.args))]
    if are_plain and count == 1:
        return ["input"]
    if are_plain and all(named == {0: BATCH} for named in axes.named):
        return [f"input{index}" for index in range(count)]
    return parameter_names(model, axes.example)


class Source:
    """What a file is written from: a float32 copy of a graph's model, and the names and dynamic axes of its inputs.

    It refuses a model whose quantizers are not calibrated, or whose outputs are NaN or infinite.
    """

    def __init__(self, graph: Graph) -> None:
        self.model = model = copy_of(uncompiled(graph.model)).cpu().float().eval()
        example = in_float32(placed(model, graph.example))  # as the forward's arguments, on the model's device
        self.axes = batch_axes(model, example)  # so far, only the batch axis is dynamic
        make_compressible(model, self.two_samples())  # gives a dense model's layers the classes that the writers expect
        # After calibration, a quantizer is either active or "floating", which means that its tensor stays in float.
        if not all(quantizer.active or quantizer.floating for quantizer in quantizers_of(model)):
            raise ParingError("the quantizers are not calibrated yet: call paring.calibrate, or let quant=ptq finish")
        outputs = probe(model, self.two_samples())  # all of them, as one vector
        if outputs.isnan().any() or outputs.isposinf().any():  # minus infinity is allowed, as in masked logits
            raise ParingError("the model gives NaN or infinite outputs, so it was not exported")
        self.inputs = _input_names(model, self.axes, graph.options.input_names)
        # `dynamic_axes` may refer to an input by its name in the file, by the forward's parameter or by its position.
        positions = [str(index) for index in range(len(self.inputs))]
        add_axes(self.axes, graph.options.dynamic_axes or {}, self.inputs, parameter_names(model, example), positions)

    def two_samples(self) -> Call:
        """Return the example as a batch of two."""
        return self.axes.resized({BATCH: 2})

    def outputs_of(self, model: nn.Module) -> list[str]:
        """Return the names of the outputs of `model`, which is `self.model` or a form of it that is to be exported."""
        with evaluating(model):
            return output_names(call(model, traced_example(self.axes)), self.inputs)


def require_quantized_for(model: nn.Module, runtime: str) -> None:
    """Refuse a model that was quantized for another runtime."""
    quantized_for = runtime_of(uncompiled(model))
    if quantizers_of(model) and quantized_for != runtime:
        raise ParingError(f"this model was quantized for {quantized_for}, and its grids are not those of {runtime}")


def export_program(graph: Graph) -> tuple[torch.export.ExportedProgram, list[str], list[str]]:
    """Capture a graph with `torch.export`, and return the program with the names of its inputs and of its outputs.

    The program holds pruned weights as zeros. It simulates quantization in float, as training does.
    """
    source = Source(graph)
    # Write the zeros into each weight that may be replaced. The other layers keep their masks in the program.
    for layer in refittable_layers(source.model).values():
        if layer.mask is not None:
            with torch.no_grad():
                layer.write(layer.masked_weight())
            layer.mask = None
    outputs = source.outputs_of(source.model)
    return captured(Entry(source.model, source.axes.example), source.axes), source.inputs, outputs
