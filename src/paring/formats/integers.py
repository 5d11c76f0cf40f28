"""Integer grids, and rounding to them with a straight-through gradient."""

from typing import Any

import torch
from torch import Tensor

from paring.errors import ParingError
from paring.formats.numbers import ROUNDINGS, Rounding

MIN_STEP = 1e-9
"""Floor on every step, since pruning makes all-zero channels."""


def require_bits(bits: object, name: str = "bits") -> None:
    if not isinstance(bits, int) or not 2 <= bits <= 16:
        raise ParingError(f"{name}={bits!r} must be a whole number from 2 to 16")


def levels(bits: int, *, signed: bool) -> tuple[int, int]:
    """The lowest and highest level. Zero is always one of the levels."""
    return (1 - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)


class _FakeQuantize(torch.autograd.Function):
    """Saves the clamped levels, from which one fused kernel gives the gradient; no mask is built."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Tensor, low: float, high: float, rounding: Rounding) -> Tensor:
        clamped = (x / step).clamp_(low, high)
        ctx.save_for_backward(clamped)
        ctx.bounds, ctx.step_shape, ctx.rounding = (low, high), step.shape, rounding
        return rounding(clamped).mul_(step)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        (clamped,) = ctx.saved_tensors
        if grad.stride() != clamped.stride():  # else a pooling's layout would spread, and slow every layer
            grad = torch.empty_like(clamped).copy_(grad)
        grad_x = torch.ops.aten.hardtanh_backward(grad, clamped, *ctx.bounds)
        grad_step = None
        if ctx.needs_input_grad[1]:
            terms = ctx.rounding(clamped).mul_(grad).addcmul_(grad_x, clamped, value=-1)
            grad_step = terms.sum_to_size(ctx.step_shape)
        return grad_x, grad_step, None, None, None


def fake_quantize(
    x: Tensor, step: Tensor, low: int, high: int, *, rectify: bool = False, format: str = "int"
) -> Tensor:
    """round(clip(x / step, low, high)) x step, in float32.

    The gradient passes to `x` except where it is clipped. The gradient of `step` is that of LSQ (Esser et
    al., 2020). With `rectify` (and low = 0) this also stands in for a ReLU, which passes none at zero.
    """
    margin = high * 1e-6  # so that the largest value, which defines the step, does not count as clipped
    bottom = 0.0 if rectify else low - margin
    if not torch.is_grad_enabled():
        clamped = (x.float() / step).clamp_(low, high)
        return (clamped.round_() if format == "int" else ROUNDINGS[format](clamped)).mul_(step)
    result: Tensor = _FakeQuantize.apply(x.float(), step, bottom, high + margin, ROUNDINGS[format])
    return result


def round_through(x: Tensor, step: Tensor) -> Tensor:
    """Round to a multiple of `step` without clipping; the gradient is the identity."""
    return (x.detach() / step).round() * step + (x - x.detach())
