"""Writing a model as one ONNX file."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from paring.errors import ParingError, ParingWarning, require_choice
from paring.export.axes import BATCH, SEQUENCE, Axes, DynamicAxes, add_axes, batch_axes, output_names, parameter_names
from paring.export.deployable import deployable
from paring.export.graph_edits import store_as_transposed_convs_read
from paring.export.operators import OPSET
from paring.export.sizes import size_failures
from paring.export.targets import TARGETS, Target
from paring.files import write_bytes
from paring.graph.calls import call, copy_of, flat_output, placed
from paring.graph.inputs import Inputs
from paring.layers.adoption import adopt, uncompiled
from paring.layers.grids import quantizers_of
from paring.layers.recipe import runtime_of
from paring.seeding import kept_generators
from paring.trees import Call, map_tensors, tensors_in


@contextmanager
def _silenced() -> Iterator[None]:
    """The exporters print whole graphs, and warn of things that a user cannot change."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


class _Entry(nn.Module):
    """Takes and gives plain tensors. torch.export calls the class's forward, and so would miss a rewired one."""

    def __init__(self, model: nn.Module, example: Call) -> None:
        super().__init__()
        self.model, self.outline = model, map_tensors(lambda *_: torch.empty(0), example)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors = iter(inputs)
        given = map_tensors(lambda *_: next(tensors), self.outline)
        return tuple(tensors_in(self.model(*given.args, **given.kwargs)).values())


def _first_line(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _convert(model: nn.Module, axes: Axes, inputs: list[str], outputs: list[str]) -> tuple[onnx.ModelProto, str | None]:
    """The graph and, if only the TorchScript exporter could make it, why."""
    # No size of one, which torch.export takes for a constant.
    example = axes.resized({name: 2 for name, size in axes.sizes().items() if size == 1 or name == BATCH})
    args, entry = tuple(tensors_in(example).values()), _Entry(model, example).eval()
    names: dict[str, Any] = {"input_names": inputs, "output_names": outputs}
    try:
        with _silenced():
            shapes = (tuple(dict.fromkeys(named, torch.export.Dim.DYNAMIC) for named in axes.named),)
            program = torch.export.export(entry, args, dynamic_shapes=shapes, strict=False)
            converted = torch.onnx.export(program, opset_version=OPSET, verbose=False, **names)
        assert converted is not None
        return converted.model_proto, None
    except Exception as error:  # the forward is the user's code
        reason = _first_line(error)
    try:
        stream, dynamic = io.BytesIO(), dict(zip(inputs, axes.named, strict=True))
        with _silenced():
            torch.onnx.export(entry, args, stream, dynamo=False, opset_version=20, dynamic_axes=dynamic, **names)  # type: ignore[arg-type]
        return onnx.version_converter.convert_version(onnx.load_from_string(stream.getvalue()), OPSET), reason
    except Exception as error:
        raise ParingError(f"the model cannot be exported to ONNX: {reason}") from error


def _use_global_pooling(graph: onnx.GraphProto) -> None:
    """ONNX Runtime has an integer GlobalAveragePool, but no integer ReduceMean."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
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
        if node.op_type == "DequantizeLinear" and node.input[0].endswith("stored.bias"):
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


def _serialised(
    model: nn.Module, axes: Axes, inputs: list[str], outputs: list[str], metadata: Mapping[str, Any], target: Target
) -> tuple[bytes, str | None]:
    proto, traced = _convert(model, axes, inputs, outputs)
    _use_global_pooling(proto.graph)
    _tidy(proto.graph)
    store_as_transposed_convs_read(proto.graph)
    target.finish(proto.graph)
    proto.graph.node[0].name = "n0"  # by which Paring knows its own files
    if broken := target.broken_rules(proto):
        raise ParingError(f"the target would reject this file: {'; '.join(broken)}")
    _name_axes(proto.graph, dict(zip(inputs, axes.named, strict=True)))
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
    return proto.SerializeToString(), traced


def _input_names(model: nn.Module, axes: Axes, given: Sequence[str] | None) -> list[str]:
    """Plain tensors with the batch first are input, or input0, input1 and so on. All others keep their names."""
    count, paths = len(axes.named), list(tensors_in(axes.example))
    if given is not None and not len(given) == len(set(given)) == count:
        raise ParingError(f"input_names must hold {count} different names, one for each tensor")
    plain = paths == [(index,) for index in range(len(axes.example.args))]
    if given is None and plain and (count == 1 or all(named == {0: BATCH} for named in axes.named)):
        return ["input"] if count == 1 else [f"input{index}" for index in range(count)]
    return list(given or parameter_names(model, axes.example))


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
) -> None:
    """Write `model` as it evaluates, in float32 and with a dynamic batch. The model itself is not changed.

    The file is run against the model, at the example's size and at another along each dynamic axis. If it works at
    one batch size only, it gets the example's, with a warning. `dynamic_axes={"input": {2: "length"}}` frees others.
    `weight_storage="int8"` is faster on processors with VNNI and on Arm, and wrong on other x86 processors.
    A quantized model is written for the `runtime` that it was quantized for, and checked there.
    `around` wraps the model in a module of your own, for a file with other outputs.
    """
    runtime = runtime or runtime_of(uncompiled(model))
    require_choice("runtime", runtime, TARGETS)
    if quantizers_of(model) and runtime != (own := runtime_of(uncompiled(model))):
        raise ParingError(f"this model was quantized for {own}, and its grids are not those of {runtime}")
    target, metadata = TARGETS[runtime], {**(metadata or {}), **({} if runtime == "cpu" else {"target": runtime})}
    model = copy_of(uncompiled(model)).cpu().float()
    example = map_tensors(lambda _, x: x.float() if x.is_floating_point() else x, placed(model, example_input))
    with kept_generators():
        axes = batch_axes(model, example)
        small = axes.resized({BATCH: 2})
        adopt(model, small)
        if not all(quantizer.active or quantizer.floating for quantizer in quantizers_of(model)):
            warnings.warn("the quantizers are not calibrated yet, so the file is float", ParingWarning, stacklevel=2)
        stored, inputs = deployable(model, small, weight_storage), _input_names(model, axes, input_names)
        stored = stored if around is None else around(stored).eval()
        add_axes(axes, dynamic_axes or {}, inputs, parameter_names(model, example))
        with torch.no_grad():
            output = call(stored, small)
        if (values := flat_output(output)).isnan().any() or values.isposinf().any():
            raise ParingError("the model gives NaN or infinite outputs, so it was not exported")
        outputs, notes = output_names(output, inputs), []
        content, traced = _serialised(stored, axes, inputs, outputs, metadata, target)
        failures = size_failures(content, stored, axes, inputs, target)
        if BATCH not in axes.sizes():
            notes.append("the file takes only the example's batch size, since the model does not run at another")
        if fixed := [name for name in (BATCH, SEQUENCE) if name in failures]:
            notes += [f"the file takes only the example's {name} size, since {failures[name]}" for name in fixed]
            axes.named = [{axis: name for axis, name in named.items() if name not in fixed} for named in axes.named]
            with torch.no_grad():
                outputs = output_names(call(stored, axes.resized({BATCH: 2})), inputs)
            content, traced = _serialised(stored, axes, inputs, outputs, metadata, target)
            failures = size_failures(content, stored, axes, inputs, target)
    for name in failures.keys() - {None}:
        raise ParingError(f"the axis {name} cannot be made dynamic: {failures[name]}")
    if None in failures:
        notes.append(f"THE EXPORT DISAGREES WITH PYTORCH: {failures[None]}")
    if traced is not None:
        notes.append(
            f"torch.export failed ({traced}), so model.onnx records the path that one example took. "
            "It is wrong for inputs that take another branch."
        )
    for note in notes:
        warnings.warn(note, ParingWarning, stacklevel=2)
    write_bytes(Path(path), content)
