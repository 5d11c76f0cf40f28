"""Writing a model as one ONNX file."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from paring.errors import ParingError, ParingWarning
from paring.export.deploying import deployable
from paring.export.operators import OPSET
from paring.files import write_bytes
from paring.layers.adoption import adopt, uncompiled
from paring.layers.quantizing import quantizers_of
from paring.layers.recipe import recipe_of
from paring.layers.running import Inputs, flat_output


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
    """torch.export calls the class's forward, and so would miss a rewired one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(*inputs)


def _first_line(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _convert(model: nn.Module, args: tuple[Tensor, ...]) -> onnx.ModelProto:
    inputs = ["input"] if len(args) == 1 else [f"input{index}" for index in range(len(args))]
    names: dict[str, Any] = {"input_names": inputs, "output_names": ["output"]}
    entry = _Entry(model).eval()
    try:
        with _silenced():
            shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in args),)
            program = torch.export.export(entry, args, dynamic_shapes=shapes, strict=False)
            converted = torch.onnx.export(program, opset_version=OPSET, verbose=False, **names)
        assert converted is not None
        return converted.model_proto
    except Exception as error:  # the forward is the user's code
        reason = _first_line(error)
    try:
        stream, axes = io.BytesIO(), {name: {0: "batch"} for name in (*inputs, "output")}
        with _silenced():
            torch.onnx.export(entry, args, stream, dynamo=False, opset_version=20, dynamic_axes=axes, **names)  # type: ignore[arg-type]
    except Exception as error:
        raise ParingError(f"the model cannot be exported to ONNX: {reason}") from error
    warnings.warn(
        f"torch.export failed ({reason}), so model.onnx records the path that one example took. "
        "It is wrong for inputs that take another branch.",
        ParingWarning,
        stacklevel=3,
    )
    return onnx.version_converter.convert_version(onnx.load_from_string(stream.getvalue()), OPSET)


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
    for index, node in enumerate(graph.node):
        node.name = f"n{index}"
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
        for attribute in node.attribute:
            for inner in attribute.g.node:
                inner.ClearField("metadata_props")
    graph.ClearField("value_info")
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    batch = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in (*graph.input, *graph.output):
        for dimension in value.type.tensor_type.shape.dim[:1]:
            if dimension.dim_param == batch or value in graph.input:
                dimension.dim_param = "batch"


def export_onnx(
    model: nn.Module,
    example_input: Inputs,
    path: str | Path,
    *,
    metadata: Mapping[str, Any] | None = None,
    weight_storage: str = "portable",
) -> None:
    """Write `model` as it evaluates, with a dynamic first dimension. The model itself is not changed.

    `weight_storage="int8"` is faster on processors with VNNI and on Arm, and wrong on other x86 processors.
    """
    model = uncompiled(model)
    given = example_input if isinstance(example_input, tuple) else (example_input,)
    # Two samples, since torch.export takes a size of one for a constant.
    args = tuple(torch.cat([tensor, tensor])[:2].cpu().contiguous() for tensor in given)
    if "layers" not in recipe_of(model):
        model = copy.deepcopy(model)
        adopt(model, args)
    if not all(quantizer.active for quantizer in quantizers_of(model)):
        warnings.warn("the quantizers are not calibrated yet, so the file is float", ParingWarning, stacklevel=2)
    stored = deployable(model, args, weight_storage)
    with torch.no_grad():
        if not flat_output(stored(*args)).isfinite().all():
            raise ParingError("the model gives NaN or infinite outputs, so it was not exported")
    proto = _convert(stored, args)
    _use_global_pooling(proto.graph)
    _tidy(proto.graph)
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in (metadata or {}).items()})
    write_bytes(Path(path), proto.SerializeToString())
