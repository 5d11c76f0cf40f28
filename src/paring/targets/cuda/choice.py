"""Choosing each layer's kernel by timing it, once it is seen to give what plain operators give."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from paring.errors import ParingWarning
from paring.graph.calls import without_tf32
from paring.targets.cuda import device as gpu
from paring.targets.cuda.kernels import BF16, KernelLinear, Product
from paring.targets.programs import first_line

Times = dict[str, float]
"""Milliseconds, by kernel."""

_SECONDS = 0.2
_TOLERATED = 0.02  # bfloat16 keeps 8 bits of the input, the weight and the result
_REPEATS = 8  # launches in one timed call, so that the GPU and not Python sets the pace where it can


def _between_neighbours(layer: KernelLinear, x: Tensor) -> Tensor:
    """Scaling and rounding cost what they do in a model only with an operator on each side to fuse them into."""
    return F.gelu(layer(F.gelu(x)))


def _repeated(forward: Callable[[Tensor], Tensor], x: Tensor) -> None:
    for _ in range(_REPEATS):
        forward(x)


def _checked(product: Product, kernel: str, x: Tensor) -> Callable[[Tensor], Tensor]:
    layer = KernelLinear(product, kernel)
    with without_tf32():
        expected = product.plain(x, kernel)
    if not (error := float((layer(x) - expected).norm() / expected.norm().clamp_min(1e-30))) <= _TOLERATED:
        raise ValueError(f"it is {error:.1%} from the plain operators")
    (forward := gpu.compiled(partial(_between_neighbours, layer)))(x)
    return forward


@torch.no_grad()
def _times_of(product: Product, rows: int) -> Times:
    torch.compiler.reset()  # or the compiler would give up on a function that it has seen with many shapes
    x = torch.randn(rows, product.weight.shape[1], device=product.weight.device)
    x = (x if product.grid is None else x * product.grid.input_bounds[1] / 4 / product.grid.input_factors).bfloat16()
    calls = {}
    for kernel in product.kernels():
        try:
            calls[kernel] = partial(_repeated, _checked(product, kernel, x), x)
        except Exception as error:  # the kernels and the compiler have errors of their own
            if kernel == BF16:
                raise
            warnings.warn(f"the {kernel} kernel is not used here: {first_line(error)}", ParingWarning, stacklevel=1)
    timings = gpu.timed(list(calls.values()), _SECONDS)
    return {kernel: timing.ms / _REPEATS for kernel, timing in zip(calls, timings, strict=True)}


def kernel_times(products: Mapping[str, Product], rows: Mapping[str, int]) -> dict[str, Times]:
    """For each product, the time of every kernel that runs it correctly. Products of one shape are timed once."""
    known: dict[object, Times] = {}
    found = {}
    for path, product in products.items():
        if (key := (rows[path], product.weight.shape, product.bias is None, *product.kernels())) not in known:
            known[key] = _times_of(product, rows[path])
        found[path] = known[key]
    return found


def fastest(times: Mapping[str, Times], allowed: Callable[[str], bool] = lambda kernel: True) -> dict[str, str]:
    return {path: min(filter(allowed, own), key=own.__getitem__) for path, own in times.items()}
