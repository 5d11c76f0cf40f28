"""Quantizers: a grid, and a rule that gives its scale.

A grid is the set of values that a tensor is rounded to. Each is a level times the scale. With 8 signed bits, a weight's
levels run from -127 to 127, so a range of 2.54 gives a scale of 0.02.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paring.errors import ParingError
from paring.formats.integers import MIN_SCALE, fake_quantize, levels
from paring.formats.numbers import FP8_MAX
from paring.graph.recomputation import repeatable
from paring.graph.weights import per_row
from paring.layers.quantizers.gates import FUNCTIONS, along_channels, gated

RULES = ("abs_max", "moving_average_abs_max", "learned", "fixed")
# An activation's scale in FP8 is this many times what its range needs. FP8 is just as precise at a quarter of its
# range, and an input that is larger than those of the calibration then need not be clipped.
_FP8_HEADROOM = 4


class Quantizer(nn.Module):
    """Simulates a tensor of integers or of FP8. The scale is range / highest level, and `rule` gives the range.

    abs_max                 max|x| of the tensor at hand
    moving_average_abs_max  accum / state. Each batch sets accum = moving_rate * accum + max|x|, and the total weight
                            of the batches so far, state = moving_rate * state + 1
    fixed, learned          set by calibration; `learned` then trains log(scale), which suits any optimizer

    A quantizer is in one of three states. The buffer `flags` saves the state as the pair (started, signed).

    state          flags           calibrated  floating  what it does
    new            False, True     False       False     passes values through if `fixed`, and else raises an error
    started        True, either    True        False     rounds
    left in float  False, False    True        True      passes values through

    So `calibrated` means that calibration has dealt with the quantizer, not that it rounds: `active` says that.
    In any state, `bypassed` switches the quantizer off for a while. That is not saved.

    With `channels`, there are that many scales, one for each index of the tensor's first axis.
    """

    flags: Tensor
    accum: Tensor
    state: Tensor
    log_step: Tensor  # the logarithm of the scale
    format = "int"
    bypassed = False
    # The state is held twice: in Python, so that a read never waits for the device, and in `flags`, to be saved.
    calibrated = False
    signed = True
    floating = False
    """Whether calibration has found that the tensor must stay float."""

    def __init__(self, bits: int, rule: str, *, channels: int | None = None, moving_rate: float = 0.9) -> None:
        super().__init__()
        self.bits = bits
        self.rule = rule
        self.channels = channels
        self.moving_rate = moving_rate
        self.register_buffer("flags", torch.tensor([False, True]))
        shape = () if channels is None else (channels,)
        if rule == "moving_average_abs_max":
            self.register_buffer("accum", torch.zeros(shape))
            self.register_buffer("state", torch.zeros(()))
        elif rule == "learned":
            self.log_step = nn.Parameter(torch.zeros(shape))
        elif rule == "fixed":
            self.register_buffer("log_step", torch.zeros(shape))

    @property
    def active(self) -> bool:
        """Return whether the quantizer rounds. Raise an error if it is not calibrated, unless its rule is `fixed`."""
        if self.bypassed or self.floating:
            return False
        if not self.calibrated and self.rule != "fixed":
            raise ParingError("the quantizers have no ranges yet: call paring.calibrate or load a checkpoint")
        return self.calibrated

    @property
    def bounds(self) -> tuple[int, int]:
        """Return the lowest and the highest level."""
        return (-FP8_MAX, FP8_MAX) if self.format == "fp8" else levels(self.bits, signed=self.signed)

    def peak(self, x: Tensor) -> Tensor:
        """Return the range that holds all of `x`: one for each channel, or a single one for the whole tensor."""
        axes = range(1, x.dim()) if self.channels else range(x.dim())
        return x.detach().abs().amax(tuple(axes)).float()

    @torch.no_grad()
    def start(self, ranges: Tensor, *, signed: bool = True) -> None:
        """Switch the quantizer on. `ranges` has one entry for each calibration batch.

        A moving average takes the entries in turn. A fixed or learned scale takes the largest.
        """
        self._set_flags(started=True, signed=signed)
        if self.rule == "moving_average_abs_max":
            self.accum.zero_()
            self.state.zero_()
            for peak in ranges:
                self._observe(peak)
        elif self.rule != "abs_max":
            self.log_step.copy_((ranges.amax(0) / self.bounds[1]).clamp_min(MIN_SCALE).log())

    def leave_in_float(self) -> None:
        """Pass values through unrounded from now on. The quantizer then counts as calibrated."""
        self._set_flags(started=False, signed=False)

    def _set_flags(self, started: bool, signed: bool) -> None:
        """Set the saved flags, and the attributes that follow from them. The class's docstring has the table."""
        self.flags.copy_(torch.tensor([started, signed]))
        self.signed = signed
        self.floating = not (started or signed)
        self.calibrated = started or self.floating

    def _observe(self, peak: Tensor) -> None:
        """Add one batch's range to the moving average."""
        self.accum.mul_(self.moving_rate).add_(peak)
        self.state.mul_(self.moving_rate).add_(1)

    def scale(self, x: Tensor | None = None) -> Tensor:
        """Return the distance between levels. Only `abs_max` looks at `x`. Nothing is updated."""
        if self.rule == "abs_max":
            assert x is not None
            scale = self.peak(x) / self.bounds[1]
        elif self.rule == "moving_average_abs_max":
            scale = self.accum / (self.state * self.bounds[1])
        else:
            scale = self.log_step.exp()
        return scale.clamp_min(MIN_SCALE)

    def rows(self, weight: Tensor) -> Tensor:
        """Return the weight with a row for each scale."""
        return weight.flatten(1) if self.channels else weight.reshape(1, -1)

    def grid(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scale and the lowest and highest level, each shaped to broadcast over `weight`."""
        scale = per_row(self.scale(weight), weight)
        return scale, torch.full_like(scale, self.bounds[0]), torch.full_like(scale, self.bounds[1])

    def rounded(self, weight: Tensor) -> Tensor:
        """Round `weight` to the quantizer's own grid."""
        return self.rounded_with(weight, scale=self.grid(weight)[0])

    def rounded_with(self, x: Tensor, scale: Tensor, *, rectify: bool = False) -> Tensor:
        """Round `x` to the quantizer's levels at this `scale`. With `rectify`, the clipping also stands for a ReLU."""
        return fake_quantize(x, scale, *self.bounds, rectify=rectify, format=self.format)

    def observe(self, x: Tensor) -> None:
        """Update the moving average of the range from `x`, if there is one and the module is training."""
        if self.training and self.rule == "moving_average_abs_max":
            self._observe(self.peak(x))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Apply `fn` as torch does, but keep each dtype. Under `model.half()`, small scales would become zero."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._set_flags(*self.flags.tolist())

    def extra_repr(self) -> str:
        return f"bits={self.bits}, rule={self.rule}, signed={self.signed}"


class ActivationQuantizer(Quantizer):
    """Quantizes one tensor of the forward pass.

    `sign` is "signed" or "unsigned" if the model's graph shows which the tensor is, as it does after a ReLU. None
    leaves that to calibration.

    As in an integer runtime, the quantizer may also compute the activation before it. A `ceiling` of infinity stands
    for a ReLU, and one of 6 for a ReLU6. `function` names a SiLU, hard-swish or hard sigmoid. Values outside the
    interval `window` do not widen the range.

    With `asymmetric`, a signed tensor gets a zero point. Calibration sets the zero point, and training moves only the
    scale.

    With `factors`, each channel is divided by its own factor before it is rounded, and multiplied by it again
    afterwards. So only the exported graph carries the divided values.
    """

    zero_point: Tensor
    factors: Tensor
    has_factors = False
    """Whether the quantizer has `factors` that are not all one."""
    factor_gain = 1.0
    """The noise that calibration expected without the factors, divided by the noise with them. It is not saved."""
    asymmetric = False
    function: str | None = None
    window: list[float] | None = None
    float_gate = False
    """Whether the runtime computes a hard-swish, and a SiLU with factors, in float, without rounding their sigmoid."""

    def __init__(
        self,
        bits: int,
        rule: str,
        *,
        moving_rate: float = 0.9,
        sign: str | None = None,
        ceiling: float | None = None,
        asymmetric: bool = False,
        function: str | None = None,
        window: list[float] | None = None,
    ) -> None:
        super().__init__(bits, rule, moving_rate=moving_rate)
        self.sign = sign
        self.ceiling = ceiling
        self.asymmetric = asymmetric
        self.function = function
        self.window = window
        if asymmetric:
            self.register_buffer("zero_point", torch.zeros((), dtype=torch.int32))
            self.place_zero(-1.0, 1.0)  # in the middle, until calibration moves it

    def place_zero(self, low: float, high: float) -> None:
        """Set the zero point for values from `low` to `high`, with at least one level on each side of it."""
        top = 2**self.bits - 1
        # `zero` repeats the buffer `zero_point` as a Python number, so that a read never waits for the device.
        self.zero = min(max(math.ceil(top * -low / (high - low)), 1), top - 1)
        self.zero_point.fill_(self.zero)

    def open_factors(self, channels: int) -> None:
        """Add a factor of one for each channel."""
        self.register_buffer("factors", torch.ones(channels, device=self.flags.device))

    def set_factors(self, factors: Tensor) -> None:
        self.factors.copy_(factors)
        self.has_factors = bool((factors != 1).any())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if "factors" in self._buffers:
            self.set_factors(self.factors)
        if self.asymmetric:
            self.zero = int(self.zero_point)

    @property
    def bounds(self) -> tuple[int, int]:
        """Return the lowest and the highest level, as counted from the zero point."""
        if self.asymmetric and self.signed:
            return -self.zero, 2**self.bits - 1 - self.zero
        if self.format == "fp8":  # repeated from the base class, since torch.compile cannot follow `super().bounds`
            return -FP8_MAX, FP8_MAX
        low, high = levels(self.bits, signed=self.signed)
        if self.signed and self.bits in (8, 16):
            low -= 1  # ONNX's QuantizeLinear saturates at -128, and clipping that one level away would cost an operator
        return low, high

    def clamped(self, x: Tensor) -> Tensor:
        """Clamp `x` to the window, if there is one."""
        return x if self.window is None else x.clamp(*self.window)

    def peak(self, x: Tensor) -> Tensor:
        """Return the range that holds all of `x`, once it is clamped to the window and divided by any factors."""
        x = x.detach()
        # With factors, each channel (axis 1) keeps its own extremes, so that they can be divided by its factor.
        axes = [axis for axis in range(x.dim()) if axis != 1 or not self.has_factors]
        extremes = self.clamped(torch.stack([x.amin(axes), x.amax(axes)]).float())
        return self.range_for(extremes / self.factors if self.has_factors else extremes)

    def range_for(self, values: Tensor) -> Tensor:
        """Return the smallest range whose grid holds all of `values`. A range is the scale times the highest level."""
        least, most = values.amin(), values.amax()
        if self.asymmetric and self.signed:
            low, high = self.bounds
            # The second term is the range at which the lowest level just reaches `least`.
            return torch.maximum(most, least * (high / low))
        peak = torch.maximum(most, -least if self.signed else torch.zeros_like(most))
        return peak if self.ceiling is None else peak.clamp_max(self.ceiling)

    def scale(self, x: Tensor | None = None) -> Tensor:
        scale = super().scale(x)
        if self.format == "fp8":
            return scale * _FP8_HEADROOM
        if self.ceiling is None or self.rule != "learned":
            return scale
        # Training must not move the highest level above the ceiling, since the grid's clipping stands for it.
        return scale.clamp_max(self.ceiling / self.bounds[1])

    def unrounded(self, x: Tensor) -> Tensor:
        """Return what the float model has in this place: `x`, after any activation that the quantizer stands for."""
        if self.function is not None:
            x = FUNCTIONS[self.function](x)
        if self.ceiling == math.inf:
            return x.relu()
        return x if self.ceiling is None else x.clamp(0, self.ceiling)

    def forward(self, x: Tensor) -> Tensor:
        return self.simulated(x) if self.active else self.unrounded(x)

    def simulated(self, x: Tensor) -> Tensor:
        """Return the values that the integer runtime has in this place, whether or not the quantizer is active."""
        if self.function is not None:
            # `gated` computes the activation function in the way that the integer runtime does.
            x = gated(self.function, x, has_factors=self.has_factors, float_gate=self.float_gate)
        # Activation checkpointing runs this twice, and the moving average must be updated only once. `repeatable` sees
        # to that for the module that it is given. The other rules update nothing, so they give it None.
        with repeatable(x, self if self.rule == "moving_average_abs_max" else None):
            self.observe(x)
            scale = self.scale(x)
        if self.has_factors:
            scale = scale * along_channels(self.factors, x)
        rounded = self.rounded_with(x, scale, rectify=self.ceiling is not None)
        # `rounded` is float32, so a model in another float type needs it cast back, unless autocast sees to that.
        skip_cast = x.dtype == torch.float32 or not x.is_floating_point() or torch.is_autocast_enabled(x.device.type)
        return rounded if skip_cast else rounded.to(x.dtype)

    def restate(self, x: Tensor) -> Tensor:
        """Mark `x` as still on this grid after a pooling or reshape. Only the export acts on it."""
        return x
