"""One matrix product on one of torch's kernels: in bfloat16, int8 or FP8, and dense or 2:4."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.formats.numbers import ROUNDINGS, STORAGE

BF16 = "bf16"
SPARSE = " 2:4"
_NAMES = {"int": "int8", "fp8": "fp8"}
_TILE = 32  # every side of a narrow or sparse product is a multiple of this, which suits all three kernels


@dataclass
class Grid:
    """x W' = (round(x input_factors) levels') output_scales. The factors hold the input's scale and any smoothing."""

    format: str
    levels: Tensor
    input_factors: Tensor
    input_bounds: tuple[int, int]
    output_scales: Tensor

    def rounded(self, x: Tensor) -> Tensor:
        return ROUNDINGS[self.format]((x.float() * self.input_factors).clamp(*self.input_bounds))


@dataclass
class Product:
    """A weight of [outputs, inputs] and its bias, as evaluation uses them."""

    weight: Tensor
    bias: Tensor | None
    grid: Grid | None
    sparse: bool
    """At most two of every four consecutive inputs have a weight."""

    def kernels(self) -> list[str]:
        """Those that can run it. The last is the one that the recipe asks for."""
        dense = [BF16] if self.grid is None else [BF16, _NAMES[self.grid.format]]
        return [*dense, *(name + SPARSE for name in dense if self.sparse)]

    def plain(self, x: Tensor, kernel: str) -> Tensor:
        """What `kernel` should give, by float32 operators on the same weights and scales."""
        if self.grid is None or kernel.startswith(BF16):
            return F.linear(x.float(), self.weight, self.bias)
        y = F.linear(self.grid.rounded(x), self.grid.levels) * self.grid.output_scales
        return y if self.bias is None else y + self.bias


class KernelLinear(nn.Module):
    """Takes and gives bfloat16. A 2:4 weight is held in cuSPARSELt's own layout."""

    weight: Tensor
    bias: Tensor | None
    input_factors: Tensor
    output_scales: Tensor
    one: Tensor

    def __init__(self, product: Product, kernel: str) -> None:
        super().__init__()
        self.outputs, self.inputs = product.weight.shape
        self.kernel, grid = kernel, None if kernel.startswith(BF16) else product.grid
        self.bounds = None if grid is None else grid.input_bounds
        weight, bias = product.weight if grid is None else grid.levels, product.bias
        if kernel != BF16:
            weight = F.pad(weight, (0, -self.inputs % _TILE, 0, -self.outputs % _TILE))
        weight = weight.to(torch.bfloat16 if grid is None else STORAGE[grid.format]).contiguous()
        self.register_buffer("weight", torch._cslt_compress(weight) if kernel.endswith(SPARSE) else weight)
        self.register_buffer("bias", bias if bias is None or grid is not None else bias.bfloat16())
        if grid is not None:
            self.register_buffer("input_factors", grid.input_factors.clone())
            self.register_buffer("output_scales", grid.output_scales.clone())
        if kernel == "fp8":
            self.register_buffer("one", torch.ones((), device=weight.device))

    def multiplied(self, rows: Tensor) -> Tensor:
        """rows W', unscaled. Both sides have been padded, and are of one type."""
        if self.kernel.endswith(SPARSE):
            result = None if rows.dtype == torch.bfloat16 else torch.bfloat16
            return torch._cslt_sparse_mm(self.weight, rows.t(), out_dtype=result).t()
        if rows.dtype == torch.int8:
            return torch._int_mm(rows, self.weight.t())
        return torch._scaled_mm(rows, self.weight.t(), self.one, self.one, out_dtype=torch.bfloat16)

    def forward(self, x: Tensor) -> Tensor:
        if self.kernel == BF16:
            return F.linear(x.bfloat16(), self.weight, self.bias)
        rows = x.reshape(-1, self.inputs)
        count = rows.shape[0]
        if self.bounds is not None:
            rows = (rows.float() * self.input_factors).clamp(*self.bounds)
            rows = rows.round() if self.weight.dtype == torch.int8 else rows
        padding = (0, -self.inputs % _TILE, 0, (count + _TILE - 1) // _TILE * _TILE - count)
        y = self.multiplied(F.pad(rows, padding).to(self.weight.dtype))[:count, : self.outputs]
        y = y if self.bounds is None else y.float() * self.output_scales
        y = y if self.bias is None else y + self.bias
        return y.to(torch.bfloat16, memory_format=torch.contiguous_format).reshape(*x.shape[:-1], self.outputs)

    def nonzeros(self) -> Tensor:
        """Where the stored weight is not zero. A sparse one is read back through the kernel itself."""
        weight = self.weight
        if self.kernel.endswith(SPARSE):
            width = self.inputs + -self.inputs % _TILE
            weight = self.multiplied(torch.eye(width, device=weight.device).to(weight.dtype)).t()
        return (weight.float()[: self.outputs, : self.inputs] != 0).cpu()
