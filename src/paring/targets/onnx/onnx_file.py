"""Writing a model as one ONNX file."""

import inspect
import io
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import nn
from torch.onnx._internal.exporter import _core
from torch.onnx._internal.exporter._registration import ONNXRegistry

from paring.errors import ParingError, ParingWarning, WrongFileError, name_some
from paring.graph.axes import BATCH, Axes, DynamicAxes, output_names
from paring.graph.branches import branch_on_values
from paring.graph.calls import call
from paring.graph.inputs import Inputs
from paring.graph.layouts import faster_layout
from paring.graph.trees import Call, tensors_in
from paring.layers.adoption import uncompiled
from paring.layers.grids import quantizers_of
from paring.layers.recipe import runtime_of
from paring.records.summaries import Figures
from paring.system.files import write_bytes
from paring.system.seeding import kept_generators
from paring.targets.gate import Gate, Sizes, UncheckedFile
from paring.targets.graphs import ExportOptions
from paring.targets.onnx.deployable import deployable
from paring.targets.onnx.engines import Engine, engine_of
from paring.targets.onnx.float_operators import fewest_needed, fusable_operators, known_to_be_wrong, leave_in_float
from paring.targets.onnx.graph_edits import store_as_transposed_convs_read
from paring.targets.onnx.operators import OPSET
from paring.targets.onnx.simplification import simplify
from paring.targets.onnx.stored_zeros import nonzeros_in
from paring.targets.onnx.suppression import add_suppression
from paring.targets.programs import (
    Entry,
    Source,
    captured,
    first_line,
    large_sizes,
    silenced,
    sizes_beyond_guards,
    traced_example,
)
from paring.targets.runner import Runner


@cache
def exporter() -> Callable[..., Any]:
    """`torch.onnx.export` builds its table of operators for each export, which is a third of a small one's time."""
    if "opset_version" not in inspect.signature(_core.export).parameters:  # an earlier torch
        return partial(torch.onnx.export, optimize=False)
    return partial(_core.export, registry=ONNXRegistry.from_torchlib(opset_version=OPSET), optimize=False)


def _scripted(entry: nn.Module, example: Inputs, **options: Any) -> onnx.ModelProto:
    stream, args = io.BytesIO(), tuple(tensors_in(example).values())
    with silenced():
        torch.onnx.export(entry, args, stream, dynamo=False, opset_version=20, **options)  # type: ignore[arg-type]
    return onnx.version_converter.convert_version(onnx.load_from_string(stream.getvalue()), OPSET)


def _traced(entry: nn.Module, model: nn.Module, axes: Axes, names: dict[str, Any], reason: str) -> onnx.ModelProto:
    """By the TorchScript exporter, which records the example's path. `reason` is why torch.export failed."""
    example = traced_example(axes)
    if (branch := branch_on_values(model, example, by_sizes="DataDependent" in reason)) is not None:
        raise WrongFileError(
            f"the model's path depends on its input's values ({branch}), and a file would hold only the example's "
            "path. Write the choice with torch.where or torch.cond"
        )
    try:
        dynamic = dict(zip(names["input_names"], axes.named, strict=True))
        return _scripted(entry, example, dynamic_axes=dynamic, **names)
    except Exception as error:
        raise ParingError(f"the model cannot be exported to ONNX: {reason}") from error


def _convert(stored: nn.Module, source: Source) -> tuple[onnx.ModelProto, list[Sizes]]:
    """The graph, and the sizes at which the forward may take another path."""
    entry = Entry(stored, example := traced_example(source.axes)).eval()
    with torch.no_grad():
        outputs = output_names(call(stored, example), source.inputs)
    names: dict[str, Any] = {"input_names": source.inputs, "output_names": outputs}
    try:
        suspects = sizes_beyond_guards(program := captured(entry, source.axes), source.axes)
        with silenced():
            converted = exporter()(program, opset_version=OPSET, verbose=False, **names)
            assert converted is not None
            simplify(converted.model)
        return converted.model_proto, suspects
    except Exception as error:  # the forward is the user's code
        return _traced(entry, source.model, source.axes, names, first_line(error)), large_sizes(source.axes)


def _use_global_pooling(graph: onnx.GraphProto) -> None:
    """ONNX Runtime has an integer GlobalAveragePool, but no integer ReduceMean."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in (*graph.value_info, *graph.input)}
    for position, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "ReduceMean" or len(node.input) < 2 or node.input[1] not in constants:
            continue
        rank = ranks.get(node.input[0], 0)
        axes = numpy_helper.to_array(constants[node.input[1]]).flatten().tolist()
        if rank < 3 or sorted(axis % rank for axis in axes) != list(range(2, rank)):
            continue
        if any(attribute.name == "keepdims" and attribute.i == 0 for attribute in node.attribute):
            squeeze = onnx.helper.make_node("Squeeze", [f"{node.output[0]}_pooled", node.input[1]], node.output)
            node.output[0] = squeeze.input[0]
            graph.node.insert(position + 1, squeeze)
        node.op_type = "GlobalAveragePool"
        del node.input[1:], node.attribute[:]


def _tidy(graph: onnx.GraphProto) -> None:
    """Drop stack traces, which hold local paths, and all that only takes space. Name weights by their layers."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    aliases = {n.output[0]: n for n in graph.node if n.op_type == "Identity" and n.input[0] in constants}
    for alias in aliases.values():  # how the TorchScript exporter stores equal tensors
        graph.node.remove(alias)
    for node in graph.node:
        node.input[:] = [aliases[name].input[0] if name in aliases else name for name in node.input]
        if node.op_type == "DequantizeLinear" and re.search(r"(stored|thirds\.\d)\.bias$", node.input[0]):
            del node.input[2:]
    used = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    nested = any(attribute.HasField("g") for node in graph.node for attribute in node.attribute)
    for name in [] if nested else constants.keys() - used:
        graph.initializer.remove(constants.pop(name))

    names = {} if nested else {name: name.removeprefix("model.").replace("stored.", "") for name in constants}
    outputs = [name for node in graph.node for name in node.output if name]
    public = {value.name for value in graph.output}
    names.update({} if nested else {name: f"t{i}" for i, name in enumerate(outputs) if name not in public})
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in graph.node:
        node.ClearField("name")
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
        for attribute in node.attribute:
            for inner in attribute.g.node:
                inner.ClearField("metadata_props")
    graph.ClearField("value_info")
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")


def _name_axes(graph: onnx.GraphProto, named: Mapping[str, Mapping[int, str]]) -> None:
    labels = {}
    for value in graph.input:
        for axis, label in named[value.name].items():
            dimension = value.type.tensor_type.shape.dim[axis]
            labels[dimension.dim_param], dimension.dim_param = label, label
    for dimension in (d for value in graph.output for d in value.type.tensor_type.shape.dim if d.dim_param):
        dimension.dim_param = labels.get(dimension.dim_param, dimension.dim_param)


class _WithEveryInput(Runner):
    """A session that also takes the inputs which the exporter has dropped as unused."""

    def __init__(self, session: Runner, names: list[str]) -> None:
        self.session, self.names = session, names
        self.output_names, self.one_at_a_time = session.output_names, False

    def run(self, feed: dict[str, Any]) -> list[Any]:
        return self.session.run({name: feed[name] for name in self.session.names})

    def count_layers(self) -> dict[str, int]:
        return self.session.count_layers()


def _draft(proto: onnx.ModelProto, inputs: list[str], engine: Engine, suspects: list[Sizes]) -> UncheckedFile[bytes]:
    def with_float(outputs: list[str]) -> UncheckedFile[bytes]:
        (changed := onnx.ModelProto()).CopyFrom(proto)
        leave_in_float(changed.graph, outputs)
        return _draft(changed, inputs, engine, suspects)

    def mended(agrees: Callable[[Runner], bool]) -> UncheckedFile[bytes] | None:
        kinds = {node.output[0]: node.op_type for node in fusable_operators(proto.graph)}
        if not (wrong := fewest_needed(list(kinds), lambda outputs: agrees(with_float(outputs).file))):
            return None
        names = name_some(sorted({kinds[output] for output in wrong}))
        message = f"{len(wrong)} operators ({names}) stay float, since {engine.runs_in} gets them wrong on integers"
        warnings.warn(message, ParingWarning, stacklevel=2)
        return with_float(wrong)

    try:
        session = engine.open(content := proto.SerializeToString())
    except Exception as error:  # the runtime has errors of its own
        raise ParingError(f"{engine.runs_in} cannot run the exported model: {str(error)[:300]}") from error
    return UncheckedFile(content, _WithEveryInput(session, inputs), lambda: nonzeros_in(proto.graph), suspects, mended)


def _finish(graph: onnx.GraphProto, runtime: str) -> None:
    _use_global_pooling(graph)
    _tidy(graph)
    store_as_transposed_convs_read(graph)
    leave_in_float(graph, known_to_be_wrong(graph) if runtime == "cpu" else [])
    engine_of(runtime).finish(graph)


def file_to_time(model: nn.Module, example: Inputs, runtime: str) -> bytes:
    """Return a file with the kernels of the one to ship. It is quicker to make, and is not checked."""
    source = Source.of(model, example, None)
    entry = Entry(deployable(source.model, given := source.axes.example), given).eval()
    proto = onnx.shape_inference.infer_shapes(_scripted(entry, given, input_names=source.inputs))
    _finish(proto.graph, runtime)
    return proto.SerializeToString()


def _lone_tensor(inputs: Call) -> Inputs:
    return inputs.args[0] if len(inputs.args) == 1 and not inputs.kwargs else inputs


def write_onnx(
    model: nn.Module,
    example_input: Inputs,
    path: Path,
    options: ExportOptions,
    *,
    runtime: str,
    around: Callable[[nn.Module], nn.Module] = lambda model: model,
) -> Figures:
    """Write the file if it passes the gate, and return what the gate has measured."""
    if quantizers_of(model) and runtime != (own := runtime_of(uncompiled(model))):
        raise ParingError(f"this model was quantized for {own}, and its grids are not those of {runtime}")
    engine, metadata = engine_of(runtime), {**options.metadata, **({} if runtime == "cpu" else {"target": runtime})}

    def draft_for(axes: Axes) -> UncheckedFile[bytes]:
        proto, suspects = _convert(stored, replace(source, axes=axes))
        _finish(proto.graph, runtime)
        if broken := engine.broken_rules(proto):
            raise ParingError(f"the target would reject this file: {'; '.join(broken)}")
        _name_axes(proto.graph, dict(zip(source.inputs, axes.named, strict=True)))
        onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
        return _draft(proto, source.inputs, engine, suspects)

    with kept_generators():
        source = Source.of(model, example_input, options.dynamic_axes, options.input_names)
        stored = around(deployable(source.model, source.axes.resized({BATCH: 2}), options.weight_storage)).eval()
        if options.samples:  # the check runs the model on them, which for a conv network is faster channels-last
            faster_layout(source.model, _lone_tensor(source.axes.resized({BATCH: 2})))
        draft, figures = Gate(source.model, source.axes, options, around=around).passed(draft_for)
    if (suppression := options.suppression) is not None:
        proto, outputs = onnx.load_from_string(draft.content), draft.file.predict(source.axes.example)
        add_suppression(proto.graph, suppression, [outputs[name].shape for name in ("boxes", "scores")])
        draft = _draft(proto, source.inputs, engine, [])
    write_bytes(path, draft.content)
    return figures


def export_onnx(
    model: nn.Module,
    example_input: Inputs,
    path: str | Path,
    *,
    metadata: Mapping[str, Any] | None = None,
    weight_storage: str = "portable",
    dynamic_axes: DynamicAxes | None = None,
    input_names: Sequence[str] | None = None,
    runtime: str | None = None,
    around: Callable[[nn.Module], nn.Module] | None = None,
    samples: Sequence[Inputs] = (),
) -> None:
    """Write `model` as it evaluates, in float32 and with a dynamic batch. The model itself is not changed.

    The file is run against the model: on the example, on the real batches in `samples`, and at small and large sizes
    of each dynamic axis. If it disagrees, or lacks a pruning pattern, this raises and writes nothing. If it works at
    one batch size only, it gets the example's, with a warning. `dynamic_axes={"input": {2: "length"}}` frees others.
    `weight_storage="int8"` is faster on processors with VNNI and on Arm, and wrong on other x86 processors.
    A quantized model is written for the `runtime` that it was quantized for, and checked there.
    `around` wraps the model in a module of your own, for a file with other outputs.
    """
    options = ExportOptions(
        metadata=metadata or {},
        weight_storage=weight_storage,
        dynamic_axes=dynamic_axes,
        samples=samples,
        input_names=input_names,
    )
    extras: dict[str, Any] = {"around": around} if around else {}
    write_onnx(model, example_input, Path(path), options, runtime=runtime or runtime_of(uncompiled(model)), **extras)
