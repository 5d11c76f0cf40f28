"""Running `model.pt2`: with its own kernels on a GPU, or through plain operators on a CPU."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from paring.errors import ParingError
from paring.graph.trees import in_float32
from paring.system.files import PlainData
from paring.targets.cuda import device as gpu
from paring.targets.programs import silenced
from paring.targets.runner import Feed, LayerCounts, Runner

_aten = torch.ops.aten
_SUMMED_IN_FLOAT32 = {
    _aten.mm,
    _aten.addmm,
    _aten.bmm,
    _aten.baddbmm,
    _aten.convolution,
    _aten._scaled_dot_product_flash_attention_for_cpu,
}


def _scaled_product(x: Tensor, y: Tensor, x_scale: Tensor, y_scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch._scaled_mm` with float32 operators."""
    product = x.float() @ y.float() * (x_scale * y_scale)
    return (product if bias is None else product + bias).bfloat16()


class plain_operators(TorchDispatchMode):
    """Stands in for a GPU, and computes products as tensor cores do: on the stored numbers, with the sums in float32.

    The CPU's own kernels for these types are slow loops on most processors.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = func.overloadpacket  # such as `aten.mm` for `aten.mm.default`
        kwargs = kwargs or {}
        if operator is _aten._int_mm:
            return (args[0].float() @ args[1].float()).int()
        if operator is _aten._scaled_mm:
            return _scaled_product(*args[:5])  # the two matrices, their scales and any bias
        if operator in _SUMMED_IN_FLOAT32 and args[0].is_cpu and args[0].dtype == torch.bfloat16:
            result = func(*in_float32(args), **in_float32(kwargs))
            # The attention returns a tuple, of which only the first tensor is its output.
            return result.bfloat16() if isinstance(result, Tensor) else (result[0].bfloat16(), *result[1:])
        return func(*args, **kwargs)


def fits_cuda_graph(program: torch.export.ExportedProgram) -> bool:
    """Return whether a CUDA graph can record the program.

    It cannot if any size depends on a tensor's values, since the CPU must then read that size from the GPU.
    """
    # "val" is a node's traced result. torch calls a size "unbacked" if it depends on a tensor's values.
    values = tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    return not free_unbacked_symbols([value for value in values if isinstance(value, Tensor | torch.SymInt)])


class Program(Runner):
    """Runs a `model.pt2` on a GPU if there is one, and else on the CPU. A file with sparse kernels needs a GPU.

    It starts uncompiled, which is how it is checked and scored: each new shape of input would cost a compilation.
    """

    def __init__(self, file: Path | BinaryIO, metadata: PlainData, format: str) -> None:
        self.metadata = metadata
        # The number format decides which GPUs can run the file. "int" may only mean that none was set, so the file's
        # own format counts then.
        if format == "int":
            format = metadata["format"]
        # The key "gpu" names the GPU on which the file was written, and is None if it was written without one.
        if metadata["gpu"] and gpu.why_no_gpu(format):
            raise ParingError(
                f"this file's kernels were chosen on a GPU ({metadata['gpu']}), and {gpu.why_no_gpu(format)}. "
                "paring export writes one for this machine from the run's checkpoint."
            )
        self.device = gpu.device_for(format)
        with silenced():
            program = torch.export.load(file)
            self.module: nn.Module = move_to_device_pass(program, self.device).module()
        self.fits_cuda_graph = fits_cuda_graph(program)
        self.names = metadata["inputs"]
        self.output_names = metadata["outputs"]
        self.one_at_a_time = metadata["one_at_a_time"]

    def compile(self) -> None:
        """Have the next call compile the file for its shape of input."""
        self.module = gpu.compiled(self.module)

    @property
    def weight_bytes(self) -> int:
        # The set counts a tensor only once if several layers share it.
        return sum(tensor.nbytes for tensor in {*self.module.parameters(), *self.module.buffers()})

    def feed(self, *inputs: Tensor) -> Feed:
        return {name: x.detach().to(self.device).contiguous() for name, x in zip(self.names, inputs, strict=True)}

    @torch.no_grad()
    def run(self, feed: Feed) -> list[Any]:
        with plain_operators() if self.device.type == "cpu" else nullcontext():  # type: ignore[no-untyped-call]
            output = self.module(*feed.values())
        return [output] if isinstance(output, Tensor) else list(output)

    def count_layers(self) -> LayerCounts:
        return dict(self.metadata["layers"])
