"""Writing, opening and timing `model.pt2`."""

import copy
import io
import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from paring.errors import ParingError
from paring.files import write_bytes
from paring.graph.axes import BATCH, Axes, output_names
from paring.graph.calls import call, evaluating
from paring.graph.inputs import Inputs
from paring.graph.weights import WEIGHTED
from paring.layers.adoption import uncompiled
from paring.layers.grids import quantizers_of
from paring.layers.recipe import format_of, runtime_of
from paring.records.summaries import KernelRow
from paring.seeding import kept_generators
from paring.targets.cuda import device as gpu
from paring.targets.cuda.choice import fastest, kernel_times
from paring.targets.cuda.deployable import Deployment
from paring.targets.cuda.kernels import BF16, SPARSE
from paring.targets.cuda.runner import METADATA, Program, metadata_in
from paring.targets.gate import Draft, Gate
from paring.targets.programs import Entry, Source, captured, first_line, silenced, sizes_beyond_guards, traced_example
from paring.targets.target import ExportOptions, Target, Timing, Written
from paring.trees import map_tensors, tensors_in

_SECONDS = 1.0


class _HalfEntry(Entry):
    """Takes and gives float32, as the other targets' files do. One output is given as it is, and not in a tuple."""

    def forward(self, *inputs: Tensor) -> Any:
        halved = (x.bfloat16() if x.is_floating_point() else x for x in inputs)
        outputs = tuple(y.float() if y.is_floating_point() else y for y in super().forward(*halved))
        return outputs[0] if len(outputs) == 1 else outputs


def _serialised(program: torch.export.ExportedProgram, metadata: Mapping[str, Any]) -> bytes:
    """Without the example, which is the user's data, or stack traces, which hold local paths."""
    program.example_inputs = None
    for graph in (m.graph for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)):
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)
    with silenced():
        torch.export.save(program, stream := io.BytesIO(), extra_files={METADATA: json.dumps(metadata)})
    return stream.getvalue()


class CudaTarget(Target):
    name = "cuda"
    format = "int"

    @property
    def runs_in(self) -> str:
        return "plain operators on a CPU" if gpu.usable_gpu(self.format) is None else self.supports.title

    def for_format(self, format: str) -> Self:
        (other := copy.copy(self)).format = format
        return other

    def shortfall(self) -> str | None:
        if self.is_run:
            return None
        return (
            f"For target=cuda, {gpu.why_no_gpu(self.format)}. So neither the kernels nor the file can be timed, no "
            f"layer gets a 2:4 kernel, and the scores are from {self.runs_in}. On a GPU, `paring export RUN` "
            "chooses the kernels."
        )

    def machine(self) -> str | None:
        return gpu.name_of(gpu.usable_gpu(self.format))

    def _draft(
        self, source: Source, axes: Axes, copied: Deployment, kernels: Mapping[str, str], extra: Mapping[str, Any]
    ) -> Draft[bytes]:
        model, example = copied.with_kernels(kernels), traced_example(axes)
        try:
            program = captured(_HalfEntry(model, example).eval(), axes)
        except Exception as error:  # the forward is the user's code
            raise ParingError(f"torch.export cannot capture the model in bfloat16: {first_line(error)}") from error
        with evaluating(source.model):
            outputs = output_names(call(source.model, example), source.inputs)
        narrow = sum(not kernel.startswith(BF16) for kernel in kernels.values())
        plain = sum(isinstance(m, WEIGHTED) and "weight" in m._parameters for m in model.modules())
        metadata = {
            **extra,
            "target": self.name,
            "format": self.format,
            "gpu": self.machine(),
            "inputs": source.inputs,
            "outputs": outputs,
            "one_at_a_time": BATCH not in axes.sizes() and next(iter(tensors_in(example).values())).shape[:1] == (1,),
            "kernels": dict(kernels),
            "layers": {"integer_layers": narrow, "float_layers": len(kernels) - narrow + plain},
        }
        suspects, content = sizes_beyond_guards(program, axes), _serialised(program, metadata)
        return Draft(content, Program(content, format=self.format, compiles=False), copied.nonzeros, suspects)

    def _chosen(self, source: Source, copied: Deployment, batch: Inputs) -> tuple[dict[str, str], Written]:
        """Each layer's fastest kernel, unless the whole model is faster without 2:4, or in 16 bits throughout."""
        times = kernel_times(copied.products, copied.rows)
        plans = [fastest(times), fastest(times, lambda kernel: not kernel.endswith(SPARSE)), dict.fromkeys(times, BF16)]
        distinct = [plan for index, plan in enumerate(plans) if plan not in plans[:index]]
        best, figures = distinct[0], {}
        if len(distinct) > 1:
            files = [self._draft(source, source.axes, copied, plan, {}).content for plan in distinct]
            found = [timing.ms for timing in self._timed(files, batch, _SECONDS)]
            best = distinct[found.index(min(found))]
            without = min(found[distinct.index(plan)] for plan in plans[1:])
            figures = (
                {"sparsity_speedup": without / min(found)} if any(p.sparse for p in copied.products.values()) else {}
            )
        return best, Written(figures, [KernelRow(name=_layer_of(p), kernel=best[p], ms=times[p]) for p in best])

    def write(self, model: nn.Module, example: Inputs, path: Path, options: ExportOptions) -> Written:
        if quantizers_of(model) and (own := runtime_of(uncompiled(model))) != self.name:
            raise ParingError(f"this model was quantized for {own}, and its grids are not those of {self.name}")
        if format_of(uncompiled(model)) not in ("int", self.format):
            return self.for_format(format_of(uncompiled(model))).write(model, example, path, options)
        found = gpu.usable_gpu(self.format)
        with kept_generators():
            source = Source.of(model, example, options.dynamic_axes, options.input_names)
            device = found or torch.device("cpu")
            source.axes.example = map_tensors(lambda _, x: x.to(device), source.axes.example)
            small, sizes = source.axes.resized({BATCH: 2}), {BATCH: options.batch_size, **options.usual}
            batch = small if found is None else source.axes.resized(sizes)
            copied = Deployment(source.model.to(device), small, batch, device)
            if found is None:
                kernels = {p: product.kernels()[-1].removesuffix(SPARSE) for p, product in copied.products.items()}
                written = Written({}, [KernelRow(name=_layer_of(p), kernel=k, ms={}) for p, k in kernels.items()])
            else:
                kernels, written = self._chosen(source, copied, batch)
            gate = Gate(source.model, source.axes, options, half=True)
            draft, figures = gate.passed(lambda axes: self._draft(source, axes, copied, kernels, options.metadata))
        write_bytes(path, draft.content)
        return Written(figures | written.figures, written.kernels)

    def metadata(self, path: Path) -> dict[str, Any]:
        return metadata_in(path)

    def open(self, path: Path, *, threads: int | None = None) -> Program:
        return Program(path, format=self.format)

    def _timed(self, files: Sequence[Path | bytes], batch: Inputs, seconds: float) -> list[Timing]:
        torch.compiler.reset()
        programs = [Program(file, format=self.format, dynamic=False) for file in files]
        feed = programs[0].feed(*tensors_in(batch).values())
        timings = gpu.timed([partial(program.run, feed) for program in programs], seconds)
        for timing, program in zip(timings, programs, strict=True):
            timing.peak_bytes = (timing.peak_bytes or 0) + program.weight_bytes
        return timings

    def time(self, paths: Sequence[Path], batch: Inputs, *, threads: int, seconds: float) -> list[Timing] | None:
        return self._timed(paths, batch, seconds) if self.is_run else None


def _layer_of(path: str) -> str:
    return path.removesuffix(".product")
