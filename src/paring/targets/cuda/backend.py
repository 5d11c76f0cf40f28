"""Writing, opening and timing `model.pt2`.

A "product" is a layer's matrix product, for which one of several GPU kernels is chosen. The "gate" is the set of checks
that a file must pass, against the model that it came from, before it is written.

A `Source` holds a float32 copy of the model, with the names and the dynamic axes of its inputs. A `Deployment` is the
bfloat16 copy that is exported, in which each product calls a kernel. A `Program` is an open `model.pt2`.
"""

import io
import json
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.graph.axes import BATCH
from paring.graph.inputs import Inputs
from paring.graph.trees import first_tensor, in_float32, map_floats, on_device, tensor_list
from paring.graph.weights import WEIGHTED
from paring.layers.adoption import uncompiled
from paring.layers.recipe import format_of
from paring.records.summaries import KernelRow
from paring.system.files import PlainData, write_bytes
from paring.system.progress import Progress, counted
from paring.system.seeding import kept_generators
from paring.targets.artifact import Artifact, Written, only_graph
from paring.targets.backend import Backend
from paring.targets.cuda import device as gpu
from paring.targets.cuda.attention import drop_causal_masks
from paring.targets.cuda.choice import Times, fastest, kernel_times, sparsity_speedup
from paring.targets.cuda.deployable import Deployment
from paring.targets.cuda.kernels import Kernel
from paring.targets.cuda.runner import Program
from paring.targets.gate import Gate, UncheckedFile
from paring.targets.graphs import Graph
from paring.targets.programs import (
    Entry,
    Source,
    captured,
    require_quantized_for,
    root_cause,
    silenced,
    sizes_beyond_guards,
    traced_example,
)
from paring.targets.timing import Timing

_METADATA = "paring.json"


class _HalfEntry(Entry):
    """Wraps a bfloat16 model so that it takes and gives float32, as the other targets' files do.

    A single output is given as it is, and not in a tuple.
    """

    def forward(self, *inputs: Tensor) -> Any:
        in_bfloat16 = map_floats(Tensor.bfloat16, inputs)
        outputs = in_float32(super().forward(*in_bfloat16))
        return outputs[0] if len(outputs) == 1 else outputs


def _serialised(program: torch.export.ExportedProgram, metadata: PlainData) -> bytes:
    """Return the file's bytes.

    They leave out the example, which is the user's data, and the stack traces, which hold local paths.
    """
    program.example_inputs = None
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)
    stream = io.BytesIO()
    with silenced():
        torch.export.save(program, stream, extra_files={_METADATA: json.dumps(metadata)})
    return stream.getvalue()


def _kernel_row(path: str, kernel: Kernel, times: Times) -> KernelRow:
    """Return the summary's row for one product: its kernel, and its time on each that was tried."""
    milliseconds = {tried.name: ms for tried, ms in times.items()}
    row = KernelRow(name=path.removesuffix(".product"), kernel=kernel.name, ms=milliseconds)
    if kernel.sparse:
        row["algorithm"] = list(kernel.algorithm)
    return row


class CudaBackend(Backend):
    """Chooses each layer's kernel on this machine's GPU. Without one, plain operators stand in for the kernels."""

    @property
    def runs_in(self) -> str:
        return "plain operators on a CPU" if gpu.why_no_gpu(self.format) else self.target.title

    def limitation(self) -> str | None:
        if self.runs_in_own_runtime:  # this machine has a GPU that can run the file
            return None
        return (
            f"For target=cuda, {gpu.why_no_gpu(self.format)}. So neither the kernels nor the file can be timed, no "
            f"layer gets a 2:4 kernel, and the scores are from {self.runs_in}. On a GPU, `paring export RUN` "
            "chooses the kernels."
        )

    def machine(self) -> str | None:
        return torch.cuda.get_device_name() if self.runs_in_own_runtime else None

    def _unchecked_file(self, source: Source, deployment: Deployment, extra_metadata: PlainData) -> UncheckedFile:
        """Capture the deployment's model with its chosen kernels, and return the file for the gate to check."""
        axes = source.axes
        kernels = deployment.kernels
        try:
            program = captured(_HalfEntry(deployment.model, axes.example), axes)
        except Exception as error:  # the forward is the user's code
            raise ParingError(f"torch.export cannot capture the model in bfloat16: {root_cause(error)}") from error
        drop_causal_masks(program)
        eight_bit_layers = sum(kernel.narrow for kernel in kernels.values())  # `narrow` means int8 or FP8
        # A conv or a linear layer that still has a plain weight was not turned into a product, and runs in float.
        layers_without_kernel = sum(
            isinstance(m, WEIGHTED) and "weight" in m._parameters for m in deployment.model.modules()
        )
        metadata = {
            **extra_metadata,
            "target": self.target.name,
            "format": self.format,
            "gpu": self.machine(),
            "inputs": source.inputs,
            "outputs": source.outputs_of(source.model),
            # The file takes only one sample at a time if its batch axis is fixed, and was traced with the size 1.
            "one_at_a_time": BATCH not in axes.sizes() and tensor_list(traced_example(axes))[0].shape[:1] == (1,),
            "kernels": {path: kernel.name for path, kernel in kernels.items()},
            "layers": {
                "integer_layers": eight_bit_layers,
                "float_layers": len(kernels) - eight_bit_layers + layers_without_kernel,
            },
        }
        # At these sizes the forward may take another path than the captured one, so the gate tries them too.
        suspect_sizes = sizes_beyond_guards(program, axes)
        content = _serialised(program, metadata)
        file = Program(io.BytesIO(content), metadata, self.format)
        return UncheckedFile(content, file, deployment.nonzeros, suspect_sizes)

    def write_graph(self, graph: Graph, path: Path) -> Written:
        """Choose the kernels, and write the file once it has passed the gate."""
        options = graph.options
        require_quantized_for(graph.model, self.target.name)
        number_format = format_of(uncompiled(graph.model))
        # "int" is only the default. A model in another format, such as FP8, needs a backend for that format, since the
        # format decides what the GPU must support.
        if number_format not in ("int", self.format):
            return CudaBackend(self.target, number_format).write_graph(graph, path)
        device = gpu.device_for(self.format)
        timed_sizes = {BATCH: options.batch_size, **options.usual}  # `usual` has the usual size of each named axis
        with kept_generators():  # exporting must not change the random numbers that the caller draws next
            source = Source(graph)
            source.axes.example = on_device(source.axes.example, device)
            two_samples = source.two_samples()
            batch = source.axes.resized(timed_sizes) if self.runs_in_own_runtime else two_samples
            deployment = Deployment(source.model.to(device), two_samples, batch, device)
            # Without a GPU nothing is timed, and each product gets the dense kernel of its number format.
            times = (
                kernel_times(deployment.products, deployment.rows, options.progress) if self.runs_in_own_runtime else {}
            )
            for name, product in deployment.products.items():
                deployment.use(name, fastest(times[name]) if times else product.dense_kernel())
            options.progress("Writing and checking the file", 0, 1)
            make_file = partial(self._unchecked_file, source, deployment, options.metadata)
            checked, figures = Gate(source.model, source.axes, options, make_file, half=True).checked_file()
        write_bytes(path, checked.content)
        options.progress("Writing and checking the file", 1, 1)
        if times and any(product.sparse for product in deployment.products.values()):
            figures["sparsity_speedup"] = sparsity_speedup(times)
        rows = [_kernel_row(name, kernel, times.get(name, {})) for name, kernel in deployment.kernels.items()]
        assert isinstance(checked.file, Program)
        shapes = [list(x.shape) for x in tensor_list(source.axes.resized(timed_sizes))]
        # The inputs' shapes are reported only if a CUDA graph can record the file.
        return Written(figures, kernels=rows, graph_shapes=shapes if checked.file.fits_cuda_graph else None)

    def metadata(self, path: Path) -> PlainData:
        try:
            with zipfile.ZipFile(path) as archive:
                # torch puts an extra file at ARCHIVE/extra/NAME. Unless there is exactly one, this raises ValueError.
                (name,) = [entry for entry in archive.namelist() if entry.endswith(f"/extra/{_METADATA}")]
                return dict(json.loads(archive.read(name)))
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise ParingError(f"{path} is no model.pt2 that Paring wrote, or is damaged") from error

    def open_graph(self, path: Path, *, threads: int | None = None) -> Program:
        return Program(path, self.metadata(path), self.format)

    def time(
        self, artifacts: Sequence[Artifact], batch: Inputs, *, threads: int, seconds: float, progress: Progress | None
    ) -> list[Timing] | None:
        """Compile each file once, for the shape of `batch`, and time its replays from a CUDA graph."""
        if not self.runs_in_own_runtime:
            return None
        if self.answer is not only_graph:  # the model's output takes more than one call of a single graph
            return super().time(artifacts, batch, threads=threads, seconds=seconds, progress=progress)
        torch.compiler.reset()  # without this, the compiler would give up after the first few files of a search
        programs = [self.open_graph(artifact.path) for artifact in artifacts]
        feed = programs[0].feed(*tensor_list(batch))
        for program in counted(programs, "Compiling the files to time them", progress):
            program.compile()
            program.run(feed)  # the compiling happens in the first call
        in_graphs = all(program.fits_cuda_graph for program in programs)
        timings = gpu.timed([partial(program.run, feed) for program in programs], seconds, in_graphs=in_graphs)
        for timing, program in zip(timings, programs, strict=True):
            # The measured peak counts only what a call allocates, so the weights are added.
            timing.peak_bytes = (timing.peak_bytes or 0) + program.weight_bytes
            timing.figures = {"samples_per_second": 1000 * len(first_tensor(batch)) / timing.ms}
        return timings
