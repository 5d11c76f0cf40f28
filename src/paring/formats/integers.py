"""Integer grids, and rounding to them with a straight-through gradient.

A grid's "levels" are its whole numbers, such as -127 to 127 for 8 signed bits. A value stands for level x scale.
"""

from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.formats.numbers import ROUNDINGS, Rounding

MIN_SCALE = 1e-9
"""Floor on every scale, since pruning makes all-zero channels."""


def require_bits(bits: object, name: str = "bits") -> None:
    if not isinstance(bits, int) or not 2 <= bits <= 16:
        raise ParingError(f"{name}={bits!r} must be a whole number from 2 to 16")


def levels(bits: int, *, signed: bool) -> tuple[int, int]:
    """Return the lowest and the highest level. A signed grid is symmetric, so 8 bits give -127 and 127."""
    return (1 - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)


class _FakeQuantize(torch.autograd.Function):
    """Rounds with a straight-through gradient.

    It saves `x / scale`, clamped to the range of the levels. The backward kernel of `hardtanh` gives the gradient from
    that, so no mask of the clipped values is built.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, low: float, high: float, rounding: Rounding) -> Tensor:
        clamped = (x / scale).clamp_(low, high)
        ctx.save_for_backward(clamped)
        ctx.bounds = low, high
        ctx.scale_shape = scale.shape
        ctx.rounding = rounding
        # torch 2.11's compiler passes no gradient through a custom function whose last step is in place.
        if torch.compiler.is_compiling():
            return rounding(clamped) * scale
        return rounding(clamped).mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        (clamped,) = ctx.saved_tensors
        # A pooling may return its gradient in another memory layout. Unless it is converted here, that layout would
        # spread to the earlier layers' gradients and slow them all.
        if grad.stride() != clamped.stride():
            grad = torch.empty_like(clamped).copy_(grad)
        grad_x = torch.ops.aten.hardtanh_backward(grad, clamped, *ctx.bounds)  # zero where `x` is clipped
        grad_scale = None
        if ctx.needs_input_grad[1]:  # the scale is learned
            # In LSQ, this is grad * (level - x / scale) inside the range, and grad * level where `x` is clipped.
            terms = ctx.rounding(clamped).mul_(grad).addcmul_(grad_x, clamped, value=-1)
            grad_scale = terms.sum_to_size(ctx.scale_shape)
        return grad_x, grad_scale, None, None, None


def fake_quantize(
    x: Tensor, scale: Tensor, low: int, high: int, *, rectify: bool = False, format: str = "int"
) -> Tensor:
    """Return round(clip(x / scale, low, high)) * scale, in float32.

    The gradient passes to `x` except where `x` is clipped. The gradient of `scale` is that of LSQ (Esser et al., 2020).
    With `rectify` and `low=0`, this also does the work of a ReLU, and like a ReLU passes no gradient where `x` is zero.
    A `format` other than "int" rounds to the values of that number format instead of to whole numbers.
    """
    if not torch.is_grad_enabled():
        clamped = (x.float() / scale).clamp_(low, high)
        return (clamped.round_() if format == "int" else ROUNDINGS[format](clamped)).mul_(scale)
    margin = high * 1e-6  # so that the largest value, which defines the scale, does not count as clipped
    bottom = 0.0 if rectify else low - margin
    return _FakeQuantize.apply(x.float(), scale, bottom, high + margin, ROUNDINGS[format])  # type: ignore[no-any-return]


def round_through(x: Tensor, scale: Tensor) -> Tensor:
    """Round to a multiple of `scale` without clipping; the gradient is the identity."""
    return (x.detach() / scale).round() * scale + (x - x.detach())  # the last term is 0, but has a gradient
