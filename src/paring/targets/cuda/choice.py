"""Choosing each layer's kernel: the fastest of those that give the same result as plain operators.

A `Product` is a layer's weight and bias, which are applied as a matrix product. Its `grid` has the scales for computing
it in 8 bits, and is None if it is not quantized. A `KernelLinear` is a module that runs a product on one `Kernel`.

Only the bare products are timed, without the scaling and rounding around them. That needs no compiler, and in the
compiled model the scaling and rounding fuse with the neighbouring operators anyway.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from paring.errors import warn
from paring.graph.calls import without_tf32
from paring.system.progress import Progress, counted
from paring.targets.cuda import device as gpu
from paring.targets.cuda.kernels import BF16, FP8, Kernel, KernelLinear, Product
from paring.targets.programs import root_cause

Times = dict[Kernel, float]
"""The milliseconds that one product takes on each kernel."""

_SECONDS = 0.2  # the time spent on timing all the kernels of one shape
_REPEATS = 8  # products in one CUDA graph, so that launching the graph is a small part of the time
# The relative errors by which a kernel may differ from plain operators. The second is for FP8's fast accumulation.
_MOST_ERROR = 0.02  # this allows for bfloat16, which keeps only 8 bits of the input, the weight and the result
_MOST_ERROR_FROM_FAST_SUMS = 0.01  # well below the 3% to 4% by which FP8's own rounding moves a product
# The speed-up over bfloat16 that a kernel needs. Less would not pay for rounding the input, and is within the noise.
_LEAST_GAIN = 1.1


def _random_input(product: Product, rows: int) -> Tensor:
    """Return normal noise whose spread is a quarter of the range of the product's input."""
    x = torch.randn(rows, product.weight.shape[1], device=product.weight.device)
    if product.grid is not None:  # it rounds `x * input_factors` to levels that reach up to `input_bounds[1]`
        x = x * product.grid.input_bounds[1] / 4 / product.grid.input_factors
    return x.bfloat16()


def _checked_layer(product: Product, kernel: Kernel, x: Tensor) -> KernelLinear:
    """Return the product on this kernel, or raise if it differs from plain operators.

    They are compared on `x`, and on one row, since the file takes any batch size.
    """
    layer = KernelLinear(product, kernel)
    tolerated = _MOST_ERROR_FROM_FAST_SUMS if kernel.fast_accumulation else _MOST_ERROR
    for inputs in (x, x[:1]):
        with without_tf32():
            expected = product.plain(inputs, kernel)
        error = float((layer(inputs) - expected).norm() / expected.norm().clamp_min(1e-30))
        if not error <= tolerated:  # written so that a NaN fails too
            raise ValueError(f"it is {error:.1%} from the plain operators")
    return layer


def _tuned(product: Product, kernel: Kernel, x: Tensor) -> Kernel:
    """Return the kernel with the settings that make it fastest on `x`."""
    if kernel.sparse:
        return replace(kernel, algorithm=KernelLinear(product, kernel).fastest_algorithm(x))
    if kernel.name == FP8:
        return replace(kernel, fast_accumulation=True)
    return kernel


def _best_layer(product: Product, kernel: Kernel, x: Tensor) -> KernelLinear:
    """Return the product on the tuned kernel, or with the default settings if the tuned ones fail their check."""
    try:
        return _checked_layer(product, _tuned(product, kernel, x), x)
    except (RuntimeError, ValueError) as error:
        layer = _checked_layer(product, kernel, x)  # this raises before the warning, if the defaults fail too
        warn(f"the {kernel.name} kernel keeps its slower, default settings here: {root_cause(error)}")
        return layer


def _multiply_repeatedly(layer: KernelLinear, kernel_input: Tensor) -> None:
    for _ in range(_REPEATS):
        layer.multiplied(kernel_input)  # the bare kernel, on an input that is rounded and padded already


@torch.no_grad()
def _times_of(product: Product, rows: int) -> Times:
    """Time the product on each kernel that runs it correctly, for an input of so many rows. bfloat16 must work."""
    x = _random_input(product, rows)
    layers = []
    for kernel in product.kernels():
        try:
            layers.append(_best_layer(product, kernel, x))
        except (RuntimeError, ValueError) as error:
            if kernel.name == BF16:
                raise
            warn(f"the {kernel.name} kernel is not used here: {root_cause(error)}")
    timings = gpu.timed([partial(_multiply_repeatedly, layer, layer.kernel_input(x)) for layer in layers], _SECONDS)
    return {layer.kernel: timing.ms / _REPEATS for layer, timing in zip(layers, timings, strict=True)}


def kernel_times(
    products: Mapping[str, Product], rows: Mapping[str, int], progress: Progress | None = None
) -> dict[str, Times]:
    """Return each product's time on every kernel that runs it correctly. Products of one shape are timed once.

    `rows` has the number of input rows that each product multiplies. Both mappings are keyed by the module's path.
    """
    by_shape = {}
    times = {}
    for path, product in counted(products.items(), "Choosing kernels", progress):
        # Two products count as one shape if they agree in all these, which include the kernels that can run them.
        shape = rows[path], product.weight.shape, product.bias is None, *product.kernels()
        if shape not in by_shape:
            by_shape[shape] = _times_of(product, rows[path])
        times[path] = by_shape[shape]
    return times


def fastest(times: Times) -> Kernel:
    """Return the fastest kernel, or bfloat16 if no other is clearly faster."""
    best = min(times, key=times.__getitem__)  # the kernel with the least time
    if times[Kernel(BF16)] < _LEAST_GAIN * times[best]:
        return Kernel(BF16)
    return best


def sparsity_speedup(times: Mapping[str, Times]) -> float:
    """Return the total time of all the products without 2:4 kernels, divided by their total time with them."""
    with_sparse = without_sparse = 0.0
    for product_times in times.values():
        dense_times = {kernel: ms for kernel, ms in product_times.items() if not kernel.sparse}
        with_sparse += product_times[fastest(product_times)]
        without_sparse += dense_times[fastest(dense_times)]
    return without_sparse / with_sparse
