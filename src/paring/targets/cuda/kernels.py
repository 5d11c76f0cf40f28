"""Running one matrix product on one of torch's GPU kernels: in bfloat16, int8 or FP8, and dense or 2:4.

A weight is 2:4 if at least two of every four consecutive values are zero. A product in 8 bits is called narrow.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.formats.numbers import ROUNDINGS, STORAGE

BF16 = "bf16"
INT8 = "int8"
FP8 = "fp8"
SPARSE = " 2:4"  # appended to one of those names
_KERNEL_OF_FORMAT = {"int": INT8, "fp8": FP8}
_TILE = 32  # every side of a narrow or sparse product is a multiple of this, which suits all three kernels


@dataclass(frozen=True)
class Kernel:
    """One of torch's matrix kernels, and the settings with which it is called."""

    name: str
    """`bf16`, `int8` or `fp8`, followed by ` 2:4` for cuSPARSELt's sparse kernel."""
    algorithm: tuple[int, int, int] = (0, 1, -1)
    """cuSPARSELt's `alg_id`, `split_k` and `split_k_mode`. These values are its default algorithm."""
    fast_accumulation: bool = False
    """The dense FP8 kernel keeps its sums in the tensor cores' own registers, which have fewer bits than float32."""

    @property
    def sparse(self) -> bool:
        return self.name.endswith(SPARSE)

    @property
    def narrow(self) -> bool:
        """Whether the weight and the input have 8 bits."""
        return not self.name.startswith(BF16)


@dataclass
class Grid:
    """The levels and scales of a product in 8 bits.

    The product `x @ weight.T` is computed as `(round(x * input_factors) @ levels.T) * output_scales`, where
    `levels` is the rounded weight. The `input_factors` are one over the input's scale and any smoothing factors. The
    input is clamped to `input_bounds` before it is rounded.
    """

    format: str
    levels: Tensor
    input_factors: Tensor
    input_bounds: tuple[int, int]
    output_scales: Tensor


@dataclass
class Product:
    """A weight of [outputs, inputs] and its bias, as evaluation uses them."""

    weight: Tensor
    bias: Tensor | None
    grid: Grid | None
    sparse: bool
    """At most two of every four consecutive inputs have a weight."""

    def dense_kernel(self) -> Kernel:
        """Return the dense kernel for the number format to which the product was quantized, or for bfloat16."""
        return Kernel(BF16 if self.grid is None else _KERNEL_OF_FORMAT[self.grid.format])

    def kernels(self) -> list[Kernel]:
        """Return the kernels that can run this product, with their default settings. The first is bfloat16."""
        names = list(dict.fromkeys([BF16, self.dense_kernel().name]))  # without a repeat, if both are bfloat16
        if self.sparse:
            names += [name + SPARSE for name in names]
        return [Kernel(name) for name in names]

    def plain(self, x: Tensor, kernel: Kernel) -> Tensor:
        """Return what `kernel` should give, by float32 operators on the same weights and scales."""
        grid = self.grid
        if grid is None or not kernel.narrow:
            return F.linear(x.float(), self.weight, self.bias)
        input_levels = ROUNDINGS[grid.format]((x.float() * grid.input_factors).clamp(*grid.input_bounds))
        y = F.linear(input_levels, grid.levels) * grid.output_scales
        return y if self.bias is None else y + self.bias


def _in_tiles(x: Tensor, value: float | None = None) -> Tensor:
    """Pad each axis of `x` to a whole number of tiles, with zeros or with `value`. Its sizes may be symbolic."""
    padding: list[int] = []
    for size in reversed(x.shape):  # `F.pad` takes (before, after) for each axis, from the last axis to the first
        padding += [0, (size + _TILE - 1) // _TILE * _TILE - size]
    return F.pad(x, padding, value=value)


class KernelLinear(nn.Module):
    """A linear layer that takes and gives bfloat16. A 2:4 weight is held in cuSPARSELt's own layout.

    The kernel applies the scales and the bias itself wherever that is known to be right:

        kernel      scales    bias
        fp8         inside    inside
        int8 2:4    inside    after, since a bias inside triples the error
        fp8 2:4     after     after, since cuSPARSELt takes no vector of scales for FP8
        int8        after     after

    What goes inside is held in `inner_scales` and `inner_bias`, and what comes after in `outer_scales` and
    `outer_bias`. The compiler fuses what comes after the kernel with the next operator.
    """

    weight: Tensor
    input_factors: Tensor
    inner_scales: Tensor | None
    inner_bias: Tensor | None
    outer_scales: Tensor | None
    outer_bias: Tensor | None

    def __init__(self, product: Product, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        # torch's sparse kernel accepts an output type only for a product in 8 bits.
        self.sparse_result_type = torch.bfloat16 if kernel.narrow else None
        self.outputs, self.inputs = product.weight.shape
        grid = product.grid if kernel.narrow else None
        self.bounds = None if grid is None else grid.input_bounds

        weight = product.weight if grid is None else grid.levels
        if kernel.name != BF16:
            weight = _in_tiles(weight)
        weight = weight.to(torch.bfloat16 if grid is None else STORAGE[grid.format]).contiguous()
        self.register_buffer("weight", torch._cslt_compress(weight) if kernel.sparse else weight)
        for name in ("inner_scales", "inner_bias", "outer_scales", "outer_bias"):
            self.register_buffer(name, None)
        if grid is not None:
            self.register_buffer("input_factors", grid.input_factors.clone())
            self._hold_scales(grid.output_scales)
        if product.bias is not None:
            self._hold_bias(product.bias)

    def _hold_scales(self, scales: Tensor) -> None:
        """Store the outputs' scales as inner or as outer ones, following the table above."""
        if self.kernel.name == FP8 and (scales == scales[0]).all():
            self.inner_scales = scales[0].clone()  # cuBLASLt is fastest with one scale
        elif self.kernel.name in (FP8, INT8 + SPARSE):
            self.inner_scales = _in_tiles(scales, value=1.0)
        else:
            self.outer_scales = scales.clone()

    def _hold_bias(self, bias: Tensor) -> None:
        """Store the bias as the inner or the outer one, following the table above."""
        if self.kernel.name == BF16:
            self.inner_bias = bias.bfloat16()
        elif self.kernel.name == FP8:
            self.inner_bias = _in_tiles(bias).bfloat16()
        else:
            self.outer_bias = bias.clone()

    def kernel_input(self, x: Tensor) -> Tensor:
        """Return `x` as the kernel takes it: in rows, rounded to the weight's type, and padded to whole tiles."""
        rows = x.reshape(-1, self.inputs)
        if self.bounds is not None:  # only a narrow kernel has bounds for its input
            rows = (rows.float() * self.input_factors).clamp(*self.bounds)
        if self.weight.dtype == torch.int8:  # a cast to int8 would truncate, while one to FP8 rounds by itself
            rows = rows.round()
        if self.kernel.name != BF16:
            rows = _in_tiles(rows)
        return rows.to(self.weight.dtype)

    def multiplied(self, rows: Tensor) -> Tensor:
        """Call the kernel alone, on what `kernel_input` gives."""
        if self.kernel.sparse:
            return self._sparse_product(rows, self.inner_scales)
        if self.kernel.name == FP8:
            return self._fp8_product(rows)
        if self.kernel.name == INT8:
            return torch._int_mm(rows, self.weight.t())
        return F.linear(rows, self.weight, self.inner_bias)

    def _sparse_product(self, rows: Tensor, scales: Tensor | None) -> Tensor:
        """Multiply by the 2:4 weight.

        The kernel is asked to transpose its result. If this code transposed it instead, the transposed view could reach
        cuDNN's attention, which refuses such a view.
        """
        alg_id, split_k, split_k_mode = self.kernel.algorithm
        return torch._cslt_sparse_mm(
            self.weight,
            rows.t(),
            alpha=scales,
            out_dtype=self.sparse_result_type,
            transpose_result=True,
            alg_id=alg_id,
            split_k=split_k,
            split_k_mode=split_k_mode,
        )

    def _fp8_product(self, rows: Tensor) -> Tensor:
        """Multiply in FP8.

        The input's scale is already part of the weight's scales. So the kernel gets ones as the input's scales: a
        single one, or one for each row, to match the form of the weight's.
        """
        assert self.inner_scales is not None
        if self.inner_scales.dim() == 0:
            ones = self.inner_scales.new_ones(())
            scales = self.inner_scales
        else:
            ones = self.inner_scales.new_ones(rows.shape[0], 1)
            scales = self.inner_scales[None]
        return torch._scaled_mm(
            rows,
            self.weight.t(),
            ones,
            scales,
            self.inner_bias,
            out_dtype=torch.bfloat16,
            use_fast_accum=self.kernel.fast_accumulation,
        )

    def fastest_algorithm(self, x: Tensor) -> tuple[int, int, int]:
        """Have cuSPARSELt time its algorithms for this sparse product with `x`, and return the best."""
        search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
        # The two Nones are the bias and the scales, and True asks for a transposed result, as in `_sparse_product`.
        best = search(self.weight, self.kernel_input(x).t(), None, None, self.sparse_result_type, True)
        return tuple(best[:3])  # the three values of `Kernel.algorithm`

    def forward(self, x: Tensor) -> Tensor:
        if self.kernel.name == BF16:
            return F.linear(x.bfloat16(), self.weight, self.inner_bias)
        row_count = x.numel() // self.inputs
        y = self.multiplied(self.kernel_input(x))[:row_count, : self.outputs]  # without the padding
        if self.outer_scales is not None:
            y = y.float() * self.outer_scales
        if self.outer_bias is not None:
            y = y + self.outer_bias
        return y.bfloat16().contiguous().reshape(*x.shape[:-1], self.outputs)

    def nonzeros(self) -> Tensor:
        """Return where the stored weight is not zero. A sparse one is read back through the kernel itself."""
        weight = self.weight
        if self.kernel.sparse:
            # Multiplying the identity matrix by the weight gives the weight itself, in the ordinary layout.
            identity = _in_tiles(torch.eye(self.inputs, device=weight.device))
            weight = self._sparse_product(identity.to(weight.dtype), None).t()
        return (weight.float()[: self.outputs, : self.inputs] != 0).cpu()
