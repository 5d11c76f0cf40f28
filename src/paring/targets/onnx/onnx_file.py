"""Writing a model as one ONNX file.

A `Source` holds a float32 copy of the model, with the names and the dynamic axes of its inputs. `deployable` makes the
copy that is exported, whose norms are folded and whose weights are stored as the file holds them. The `Gate` then runs
the file against the model, and the file is written only if the two agree.

`runtime` is the name of a target, of which "cpu" is ONNX Runtime. An `Engine` holds what is particular to one runtime.
"""

import inspect
import io
import json
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import GraphProto, ModelProto
from torch import nn
from torch.onnx._internal.exporter import _core
from torch.onnx._internal.exporter._registration import ONNXRegistry

from paring.errors import ParingError, WrongFileError, name_some, warn
from paring.graph.axes import DynamicAxes
from paring.graph.branches import branch_on_values
from paring.graph.inputs import Inputs
from paring.graph.layouts import faster_layout
from paring.graph.trees import tensor_list
from paring.layers.adoption import uncompiled
from paring.layers.recipe import runtime_of
from paring.records.summaries import Figures
from paring.system.files import write_bytes
from paring.system.seeding import kept_generators
from paring.targets.gate import FileTest, Gate, UncheckedFile
from paring.targets.graphs import ExportOptions, Graph, Sizes
from paring.targets.onnx.deployable import deployable
from paring.targets.onnx.engines import Engine, engine_of
from paring.targets.onnx.float_operators import fewest_needed, fusable_operators, known_to_be_wrong, leave_in_float
from paring.targets.onnx.graph_edits import store_conv_transpose_weights_swapped
from paring.targets.onnx.operators import OPSET
from paring.targets.onnx.simplification import simplify, tidy, use_global_pooling
from paring.targets.onnx.stored_zeros import nonzeros_in
from paring.targets.onnx.suppression import add_suppression
from paring.targets.programs import (
    Entry,
    Source,
    captured,
    large_sizes,
    require_quantized_for,
    root_cause,
    silenced,
    sizes_beyond_guards,
    traced_example,
)
from paring.targets.runner import Feed, Runner


@cache
def exporter() -> Callable[..., Any]:
    """Return torch's ONNX exporter, with one table of operators for all its calls.

    `torch.onnx.export` builds that table anew for each export, which takes a third of the time for a small model.
    """
    if "opset_version" not in inspect.signature(_core.export).parameters:  # an earlier torch
        return partial(torch.onnx.export, optimize=False)
    return partial(_core.export, registry=ONNXRegistry.from_torchlib(opset_version=OPSET), optimize=False)


def _by_torchscript(entry: nn.Module, example: Inputs, **options: Any) -> ModelProto:
    """Export with the TorchScript exporter, which records the path that the example takes."""
    stream = io.BytesIO()
    args = tuple(tensor_list(example))
    with silenced():  # 20 is the newest opset that this exporter writes, so its result is converted afterwards
        torch.onnx.export(entry, args, stream, dynamo=False, opset_version=20, **options)  # type: ignore[arg-type]
    return onnx.version_converter.convert_version(onnx.load_from_string(stream.getvalue()), OPSET)


def _convert(stored: nn.Module, source: Source) -> tuple[ModelProto, list[Sizes]]:
    """Return the ONNX model of `stored`, and the sizes at which the forward may take another path.

    `stored` is the deployable copy of the source's model. It is captured with torch.export, and if that fails, with the
    TorchScript exporter.
    """
    axes = source.axes
    entry = Entry(stored, axes.example)  # takes and gives plain tensors, however the model nests them
    names = {"input_names": source.inputs, "output_names": source.outputs_of(stored)}
    try:
        program = captured(entry, axes)
        suspect_sizes = sizes_beyond_guards(program, axes)
        with silenced():
            converted = exporter()(program, opset_version=OPSET, verbose=False, **names)
            simplify(converted.model)
        return converted.model_proto, suspect_sizes
    except Exception as error:  # the forward is the user's code
        reason = root_cause(error)

    # torch.export has failed. Tracing records only one path, so first refuse a model that chooses its path by values.
    example = traced_example(axes)
    # "DataDependent" means that torch.export has failed on a size that depends on values, such as that of `x[x > 0]`.
    # With `by_sizes`, a forward that reads such a size is refused too.
    if branch := branch_on_values(source.model, example, by_sizes="DataDependent" in reason):
        raise WrongFileError(
            f"the model's path depends on its input's values ({branch}), and a file would hold only the example's "
            "path. Write the choice with torch.where or torch.cond"
        )
    dynamic = dict(zip(source.inputs, axes.named, strict=True))
    try:
        return _by_torchscript(entry, example, dynamic_axes=dynamic, **names), large_sizes(axes)
    except Exception as error:  # the forward is the user's code
        raise ParingError(f"the model cannot be exported to ONNX: {reason}") from error


def _name_axes(graph: GraphProto, source: Source) -> None:
    """Replace the exporter's symbols for dynamic axes by their labels, in the inputs and the outputs."""
    labels = {}  # by the exporter's symbol, such as {"s0": "batch"}
    for value in graph.input:
        for axis, label in source.axes.named[source.inputs.index(value.name)].items():
            dimension = value.type.tensor_type.shape.dim[axis]
            labels[dimension.dim_param] = label
            dimension.dim_param = label
    for value in graph.output:
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param:
                dimension.dim_param = labels.get(dimension.dim_param, dimension.dim_param)


class _WithEveryInput(Runner):
    """A session that takes all the model's inputs, and ignores those that the exporter has dropped as unused."""

    def __init__(self, session: Runner, names: list[str]) -> None:
        self.session = session
        self.names = names
        self.output_names = session.output_names

    def run(self, feed: Feed) -> list[Any]:
        return self.session.run({name: feed[name] for name in self.session.names})


def _unchecked_file(proto: ModelProto, inputs: list[str], engine: Engine, suspect_sizes: list[Sizes]) -> UncheckedFile:
    """Open the model in the runtime for the gate to check, with a way to mend it by leaving operators in float."""

    def with_float(outputs: list[str]) -> UncheckedFile:
        """Return a copy of the file in which the operators that have these outputs compute in float."""
        changed = deepcopy(proto)
        leave_in_float(changed.graph, outputs)
        return _unchecked_file(changed, inputs, engine, suspect_sizes)

    def mended(agrees: FileTest) -> UncheckedFile | None:
        """Return a copy of the file that passes the test `agrees` with few operators in float, or None if none does."""
        operators = fusable_operators(proto.graph)  # those that the runtime may run on integers, by their outputs
        wrong = fewest_needed(list(operators), lambda outputs: agrees(with_float(outputs).file))
        if not wrong:
            return None
        names = name_some(sorted({operators[output].op_type for output in wrong}))
        warn(
            f"{len(wrong)} operators ({names}) stay float, since {engine.runs_in} gets them wrong on integers",
            stacklevel=2,
        )
        return with_float(wrong)

    try:
        content = proto.SerializeToString()
        session = engine.open(content)
    except Exception as error:  # the runtime has errors of its own
        raise ParingError(f"{engine.runs_in} cannot run the exported model: {str(error)[:300]}") from error
    return UncheckedFile(
        content, _WithEveryInput(session, inputs), lambda: nonzeros_in(proto.graph), suspect_sizes, mended
    )


def _finish(graph: GraphProto, runtime: str) -> None:
    """Bring an exporter's graph into the form that is shipped for this runtime, in place."""
    use_global_pooling(graph)
    tidy(graph)
    store_conv_transpose_weights_swapped(graph)
    if runtime == "cpu":
        leave_in_float(graph, known_to_be_wrong(graph))
    engine_of(runtime).finish(graph)


def file_to_time(model: nn.Module, example: Inputs, runtime: str) -> bytes:
    """Return a file that runs the same kernels as the shipped file would, but is quicker to make and is not checked."""
    source = Source(Graph(model, example))
    example_call = source.axes.example
    stored = deployable(source.model, example_call)
    try:
        traced = _by_torchscript(Entry(stored, example_call), example_call, input_names=source.inputs)
        proto = onnx.shape_inference.infer_shapes(traced)
    except RuntimeError:  # the quicker exporter lacks some operators and types, such as `mT` and 16-bit integers
        proto, _ = _convert(stored, source)
    _finish(proto.graph, runtime)
    return proto.SerializeToString()


def write_onnx(graph: Graph, path: Path, runtime: str) -> Figures:
    """Write the file if it passes the gate, and return what the gate has measured."""
    options = graph.options
    require_quantized_for(graph.model, runtime)
    engine = engine_of(runtime)
    metadata = dict(options.metadata)
    if runtime != "cpu":  # a file that names no target is read as ONNX Runtime's
        metadata["target"] = runtime

    def make_file() -> UncheckedFile:
        # `source` and `stored` are set below, before the gate calls this.
        proto, suspect_sizes = _convert(stored, source)
        _finish(proto.graph, runtime)
        _name_axes(proto.graph, source)
        onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
        return _unchecked_file(proto, source.inputs, engine, suspect_sizes)

    with kept_generators():  # exporting must not change the random numbers that the caller draws next
        source = Source(graph)
        example = source.two_samples()
        stored = options.around(deployable(source.model, example, options.weight_storage)).eval()
        if options.samples and len(example.args) == 1 and not example.kwargs:
            # The check runs the model on the samples, so switch it to channels-last where that is safe.
            faster_layout(source.model, example.args[0])
        checked, figures = Gate(source.model, source.axes, options, make_file).checked_file()
    if options.suppression is not None:  # a detector's non-maximum suppression is appended after the check
        proto = onnx.load_from_string(checked.content)
        outputs = checked.file.predict(source.axes.example)
        add_suppression(proto.graph, options.suppression, [outputs["boxes"].shape, outputs["scores"].shape])
        checked = _unchecked_file(proto, source.inputs, engine, suspect_sizes=[])
    write_bytes(path, checked.content)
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
    one batch size only, it is written for the example's batch size, with a warning.

    `dynamic_axes={"input": {2: "length"}}` makes other axes than the batch dynamic too.
    `weight_storage="int8"` is faster on processors with VNNI and on Arm, and wrong on other x86 processors.
    A quantized model is written for the `runtime` that it was quantized for, and checked there.
    `around` wraps the model in a module of your own, for a file with other outputs.
    """
    options = ExportOptions(
        metadata=dict(metadata or {}),
        weight_storage=weight_storage,
        dynamic_axes=dynamic_axes,
        samples=samples,
        input_names=input_names,
        around=around or (lambda model: model),
    )
    write_onnx(Graph(model, example_input, options), Path(path), runtime or runtime_of(uncompiled(model)))
