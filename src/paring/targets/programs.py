"""Capturing a model's forward with torch.export, which every target's writer starts from."""

import io
import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.axes import BATCH, Axes, DynamicAxes, add_axes, batch_axes, output_names, parameter_names
from paring.graph.calls import call, copy_of, evaluating, placed, probe
from paring.graph.inputs import Inputs
from paring.graph.trees import Call, map_tensors, tensors_in
from paring.layers.adoption import adopt, uncompiled
from paring.layers.compressed import compressed_layers, masked_layers
from paring.layers.grids import quantizers_of
from paring.targets.graphs import Graph

_TRIED_SIZES = sorted(
    {*range(2, 18), *(base * 2**power + extra for base in (2, 3) for power in range(3, 12) for extra in (0, 1))}
)
_MOST_SUSPECTS = 8
_MOST_VALUES = 1 << 24  # of the inputs at a size that is tried


@contextmanager
def silenced() -> Iterator[None]:
    """The exporters print whole graphs, and warn of things that a user cannot change."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def first_line(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


class Entry(nn.Module):
    """Takes and gives plain tensors. torch.export calls the class's forward, and so would miss a rewired one."""

    def __init__(self, model: nn.Module, example: Call) -> None:
        super().__init__()
        self.model, self.outline = model, map_tensors(lambda *_: torch.empty(0), example)

    def forward(self, *inputs: Tensor) -> Any:
        tensors = iter(inputs)
        given = map_tensors(lambda *_: next(tensors), self.outline)
        return tuple(tensors_in(self.model(*given.args, **given.kwargs)).values())


def traced_example(axes: Axes) -> Call:
    """It has no dynamic axis of size one, which torch.export takes for a constant."""
    return axes.resized({name: 2 for name, size in axes.sizes().items() if size == 1 or name == BATCH})


def captured(entry: nn.Module, axes: Axes) -> torch.export.ExportedProgram:
    shapes = tuple(dict.fromkeys(named, torch.export.Dim.DYNAMIC) for named in axes.named)
    with silenced():
        return torch.export.export(
            entry, tuple(tensors_in(traced_example(axes)).values()), dynamic_shapes=(shapes,), strict=False
        )


def _values_at(axes: Axes, sizes: Mapping[str, int]) -> int:
    sizes = {BATCH: 2, **sizes}
    pairs = zip(tensors_in(axes.example).values(), axes.named, strict=True)
    return sum(math.prod(sizes.get(named.get(a, ""), n) for a, n in enumerate(x.shape)) for x, named in pairs)


def large_sizes(axes: Axes) -> list[dict[str, int]]:
    """A large batch, and all other axes large, where a forward would start to work in chunks or in tiles."""
    groups = [[BATCH]] * (BATCH in axes.sizes()) + [[label for label in axes.sizes() if label != BATCH]]
    options = ([dict.fromkeys(group, 2**power + 1) for power in range(10, 3, -1)] for group in groups if group)
    fitting = ([sizes for sizes in ladder if _values_at(axes, sizes) <= _MOST_VALUES / 8] for ladder in options)
    return [ladder[0] for ladder in fitting if ladder]


def sizes_beyond_guards(program: torch.export.ExportedProgram, axes: Axes) -> list[dict[str, int]]:
    """Sizes that break a condition under which the forward was traced, as `if x.shape[-1] > 16` leaves one.

    ONNX keeps no such condition, so the file must be run at these sizes to see whether the other path matters.
    """
    values = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    symbols: dict[Any, str] = {}
    guards: dict[Any, None] = {}
    for name, named in zip(program.graph_signature.user_inputs, axes.named, strict=True):
        for axis, label in named.items():
            if isinstance(size := values[name].shape[axis], torch.SymInt):
                symbols |= dict.fromkeys(size.node.expr.free_symbols, label)
                guards |= {guard.expr: None for guard in cast(Any, size.node.shape_env).guards}
    own = {label: 2 if label == BATCH else max(size, 2) for label, size in axes.sizes().items()}
    others = [label for label in own if label != BATCH]
    checked = [guard for guard in guards if guard.free_symbols <= symbols.keys()]
    named_sizes = {abs(int(atom)) for guard in checked for atom in guard.atoms() if atom.is_Integer}
    near = {size * 2**power + extra for size in named_sizes for power in range(6) for extra in (0, 1)}
    found: list[dict[str, int]] = []
    for groups in ([[one] for one in own], [others] * (len(others) > 1)):
        trials = [dict.fromkeys(group, size) for group in groups for size in {*_TRIED_SIZES, *near} if size > 1]
        trials = [sizes for sizes in trials if _values_at(axes, sizes) <= _MOST_VALUES]
        trials.sort(key=lambda sizes: abs(_values_at(axes, sizes) - _values_at(axes, {})))
        breaking: list[dict[str, int]] = []
        for guard in checked:
            broken = (s for s in trials if not guard.xreplace({x: (own | s)[label] for x, label in symbols.items()}))
            if (sizes := next(broken, None)) is not None and sizes not in breaking:
                breaking.append(sizes)
        found += breaking[:_MOST_SUSPECTS]
    # Behind a condition that fails for larger sizes there may be others, which tracing never met.
    grown = {label for sizes in found for label, size in sizes.items() if size > own[label]}
    return found + [sizes for sizes in large_sizes(axes) if not grown.isdisjoint(sizes)]


def _input_names(model: nn.Module, axes: Axes, given: Sequence[str] | None) -> list[str]:
    """Plain tensors with the batch first are input, or input0, input1 and so on. All others keep their names."""
    count, paths = len(axes.named), list(tensors_in(axes.example))
    if given is not None and not len(given) == len(set(given)) == count:
        raise ParingError(f"input_names must hold {count} different names, one for each tensor")
    plain = paths == [(index,) for index in range(len(axes.example.args))]
    if given is None and plain and (count == 1 or all(named == {0: BATCH} for named in axes.named)):
        return ["input"] if count == 1 else [f"input{index}" for index in range(count)]
    return list(given or parameter_names(model, axes.example))


@dataclass
class Source:
    """A float32 copy of the model that is to be exported, and the form of its inputs."""

    model: nn.Module
    axes: Axes
    inputs: list[str]

    @classmethod
    def of(
        cls,
        model: nn.Module,
        example_input: Inputs,
        dynamic_axes: DynamicAxes | None,
        names: Sequence[str] | None = None,
    ) -> "Source":
        model = copy_of(uncompiled(model)).cpu().float().eval()
        example = map_tensors(lambda _, x: x.float() if x.is_floating_point() else x, placed(model, example_input))
        axes = batch_axes(model, example)
        adopt(model, small := axes.resized({BATCH: 2}))
        if not all(quantizer.active or quantizer.floating for quantizer in quantizers_of(model)):
            raise ParingError("the quantizers are not calibrated yet: call paring.calibrate, or let quant=ptq finish")
        if (values := probe(model, small)).isnan().any() or values.isposinf().any():
            raise ParingError("the model gives NaN or infinite outputs, so it was not exported")
        inputs = _input_names(model, axes, names)
        add_axes(axes, dynamic_axes or {}, inputs, parameter_names(model, example), [*map(str, range(len(inputs)))])
        return cls(model, axes, inputs)


def export_program(graph: Graph) -> tuple[torch.export.ExportedProgram, list[str], list[str]]:
    """Capture a graph with `torch.export`, and return that with the names of its inputs and of its outputs.

    Pruned weights are zeros in it, and it rounds as training does, in float.
    """
    source = Source.of(graph.model, graph.example, graph.options.dynamic_axes, graph.options.input_names)
    for layer in masked_layers(source.model).values():
        if layer.fittable and not any(other.twin is layer for other in compressed_layers(source.model).values()):
            with torch.no_grad():
                layer.write(layer.masked_weight())
            layer.mask = None
    example = traced_example(source.axes)
    with evaluating(source.model):
        outputs = output_names(call(source.model, example), source.inputs)
    return captured(Entry(source.model, example).eval(), source.axes), source.inputs, outputs
