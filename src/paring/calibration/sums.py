"""Keeping an add in float if its operands, called its sides, cannot share a quantization grid.

For example, attention logits of about 10 may be added to a padding mask of -10,000. An 8-bit grid that covers the sum
has steps so large that every logit rounds to zero. A tensor's peak is its largest magnitude.
"""

import math
from collections.abc import Mapping, Sequence

from torch import nn

from paring.graph.calls import probe
from paring.graph.inputs import Inputs
from paring.graph.patching import temporarily
from paring.graph.trees import finite_or_zero
from paring.layers.placement import integer_operators, placement_of
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.layers.recipe import note_skipped

_LOST = 128  # a side whose peak is this many times smaller than the sum's rounds to zero
_DOUBTFUL = 8  # a side whose peak is this many times smaller than another's has lost three bits
_TOLERATED = 0.02  # the relative error of the model's output that one add may cause


def _output_error(model: nn.Module, quantizers: Sequence[ActivationQuantizer], example: Inputs) -> float:
    """Return the relative error of the model's output that these quantizers alone cause."""
    # `probe` runs the model, and gives its output as one vector.
    expected = finite_or_zero(probe(model, example).float())
    with temporarily(quantizers, "bypassed", False):  # switches just these on
        actual = finite_or_zero(probe(model, example))
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))


def keep_lossy_adds_in_float(model: nn.Module, peaks: Mapping[ActivationQuantizer, float], example: Inputs) -> None:
    """Leave an add in float, with the adds and poolings that follow it, if its grid would round one side away.

    `peaks` are the largest magnitudes that calibration saw. Every quantizer is bypassed when this is called.
    """
    # Maps the quantizer of each layer's input to that layer's name.
    reader_of = {model.get_submodule(path): name for name, path in placement_of(model)["inputs"].items()}
    # Each add or average comes with its node's key, its operands' quantizers, and its result's quantizer.
    for key, sides, result in integer_operators(model):
        quantizers = [*sides, result]
        narrowest = min((peaks[side] for side in sides if peaks[side] > 0), default=math.inf)
        # These tensors have far larger peaks than the narrowest side. Unlike `>`, `not <=` is true for a peak of NaN.
        wide = [quantizer for quantizer in quantizers if not peaks[quantizer] <= _DOUBTFUL * narrowest]
        # A side would round to zero, or there is no finite grid at all.
        is_lossy = peaks[result] > _LOST * narrowest or not all(math.isfinite(peaks[q]) for q in quantizers)
        has_one_side = len(sides) == 1  # as an average has
        # If a side has been left in float (`floating`), the operator stays in float too. An add with a wide tensor is
        # the exception, and is judged by its own error.
        follows_float = any(side.floating for side in sides) and (has_one_side or not wide)
        is_doubtful = bool(wide) and not has_one_side
        stays_float = is_lossy or follows_float
        if is_doubtful and not stays_float:
            stays_float = _output_error(model, [*wide, result], example) > _TOLERATED
        if not stays_float:
            continue
        # A quantizer that a layer reads goes on rounding. The exception is the result of an add that loses precision
        # by itself, and does not merely follow a float operand.
        to_leave = {*wide, result} - reader_of.keys()
        if not follows_float:
            to_leave.add(result)
        for quantizer in to_leave:
            quantizer.leave_in_float()
        if result.floating:
            note_skipped(model, f"({key})", "quant", "it stays float: its sides do not survive one grid")
            if result in reader_of:
                note_skipped(
                    model, reader_of[result], "quant", "its input stays float: it is a sum that does not survive a grid"
                )
