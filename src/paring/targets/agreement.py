"""Measuring how far an exported file's outputs are from the model's, and how much of that rounding can explain.

Suppose that quantizing the activations changes one of the model's outputs by 2%. The file's output may then be twice
that far from the model's, plus 0.1% because its runtime adds in another order. So rounding explains an error of 4.1%,
and a file that is 5% off is wrong.

Throughout, `half` says that the file computes in 16 bits.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paring.graph.calls import call, evaluating, without_tf32
from paring.graph.channels.trials import Ranking
from paring.graph.inputs import Inputs
from paring.graph.trees import finite_or_zero, map_floats, map_tensors, tensor_list
from paring.layers.compressed import compressed_layers
from paring.layers.grids import in_float, quantizers_of
from paring.layers.quantizers.groups import BlockQuantizer
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.layers.watching import hooked
from paring.targets.runner import Runner

# The relative error that a file is always allowed, by the way in which its runtime computes.
_TOLERANCE_FOR_SUM_ORDER = 1e-3
_TOLERANCE_FOR_WEIGHT_ONLY = 0.03  # weight-only kernels round their float input to 8 bits
_TOLERANCE_FOR_HALF = 0.01

# On top of that, a file may be off by these multiples of the change that a kind of rounding makes to the output.
_ACTIVATION_MARGIN = 2  # for quantizing the activations
_HALF_MARGIN = 4  # for computing in 16 bits
_WEIGHT_ONLY_MARGIN = 2  # for the rounding within weight-only kernels; it counts only if it exceeds their tolerance

_WEIGHT_ONLY_BLOCK = 32  # ONNX Runtime's weight-only kernel finds a range for each run of so many inputs

_ENOUGH_VALUES = 1024  # an output needs this many values for its measured error to be steady
_VARIANTS = 12  # the number of further batches on which an output with fewer values is checked
_LEAST_MEAN_SQUARE = 1e-10  # errors are divided by an output's size, which therefore must not be zero


def _outputs(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    with evaluating(model), without_tf32():
        return tensor_list(call(model, inputs))


def _outputs_in_bfloat16(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """Return the outputs as they would be if every module rounded its result to 16 bits."""

    def rounded(_: nn.Module, args: Any, output: Any) -> Any:
        return map_floats(lambda y: y.bfloat16().to(y.dtype), output)

    with hooked(dict.fromkeys(model.modules(), rounded)):
        return _outputs(model, inputs)


def _weight_only_layers(model: nn.Module) -> list[nn.Module]:
    """Return the linear layers whose weight is rounded, and whose input is not."""
    return [
        layer
        for layer in compressed_layers(model).values()
        if isinstance(layer, nn.Linear) and layer.weight_quantizer is not None and layer.input_quantizer is None
    ]


def _outputs_with_weight_only_kernels(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """Return the outputs as they would be if each weight-only layer rounded its input to 8 bits, block by block."""

    def rounded(x: Tensor) -> Tensor:
        width = x.shape[-1]
        blocks = nn.functional.pad(x, (0, -width % _WEIGHT_ONLY_BLOCK)).unflatten(-1, (-1, _WEIGHT_ONLY_BLOCK))
        scales = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_min(torch.finfo(x.dtype).tiny)
        on_grid: Tensor = (blocks / scales).round() * scales
        return on_grid.flatten(-2)[..., :width]

    with hooked(dict.fromkeys(_weight_only_layers(model), lambda _, args: map_floats(rounded, args)), before=True):
        return _outputs(model, inputs)


def _squared_distances(actual: Sequence[Tensor], expected: Sequence[Tensor], *, ranked: bool) -> list[float]:
    """Return the squared distance between each pair of outputs.

    A distance is infinite if the two outputs differ in shape, or in which of their values are finite. `ranked` says
    that the model sorts its results, as a detector does. Rounding may change how many results it keeps, so the longer
    output is then cut to the length of the shorter.
    """
    if len(actual) != len(expected):
        return [math.inf] * len(expected)
    distances = []
    for output, reference in zip(actual, expected, strict=True):
        if ranked and output.dim() and reference.dim():
            output, reference = output[: len(reference)], reference[: len(output)]
        # A forward that ends in `squeeze()` loses a batch of one, which the file keeps.
        output = output.squeeze().to(reference.device, torch.float64)
        reference = reference.squeeze().double()
        if output.shape != reference.shape or not output.isfinite().equal(reference.isfinite()):
            distances.append(math.inf)
        else:
            # A place at which neither value is finite counts as no difference.
            distances.append(float(finite_or_zero(output - reference).square().sum()))
    return distances


def _least_tolerance(model: nn.Module, half: bool) -> float:
    """Return the relative error that the runtime's own arithmetic explains."""
    if half:
        return _TOLERANCE_FOR_HALF
    for layer in compressed_layers(model).values():
        if layer.weight_quantizer is None:
            continue
        # In these cases the layer may get a weight-only kernel. "Exposed" means that other code reads its weight.
        if layer.exposed or layer.input_quantizer is None or isinstance(layer.weight_quantizer, BlockQuantizer):
            return _TOLERANCE_FOR_WEIGHT_ONLY
    return _TOLERANCE_FOR_SUM_ORDER


def _compared_outputs(model: nn.Module, file: Runner, inputs: Inputs, half: bool) -> Tensor:
    """Return a row for each of the model's outputs on one batch: five squared distances, and its number of values.

    The distances are those to the file's output, to the model's output without rounded activations, to the model's
    output in 16 bits, to its output with weight-only kernels, and to zero, which is the output's own squared size.
    """
    quantizers = nn.ModuleList(q for q in quantizers_of(model) if isinstance(q, ActivationQuantizer))
    with Ranking() as ranking:  # sets `seen` if the forward sorts anything, as with `topk` or `nms`
        expected = _outputs(model, inputs)
    with in_float(quantizers):  # switches these quantizers off
        unrounded = _outputs(model, inputs) if quantizers else expected
    actual = list(file.predict(inputs).values())
    in_half = _outputs_in_bfloat16(model, inputs) if half else expected
    has_weight_only_kernels = not half and bool(_weight_only_layers(model))
    with_kernels = _outputs_with_weight_only_kernels(model, inputs) if has_weight_only_kernels else expected
    # The distance to zeros is an output's size. Values that are not finite stay, or that distance would be infinite.
    zeros = [y.double().masked_fill(y.isfinite(), 0) for y in expected]
    ranked = ranking.seen and (bool(quantizers) or half)  # only rounding excuses another number of results
    others = actual, unrounded, in_half, with_kernels, zeros
    distances = [_squared_distances(other, expected, ranked=ranked) for other in others]
    sums = torch.tensor([*distances, [y.numel() for y in expected]], dtype=torch.float64)
    sums[1:] = finite_or_zero(sums[1:])  # only the first row, the distances to the file, may be infinite
    return sums.T


def _worst_output(model: nn.Module, file: Runner, batches: Iterable[Inputs], half: bool) -> tuple[float, float, int]:
    """Find the output whose error in the file is largest, compared with the error that rounding explains.

    Return these two errors, relative to the output's size, and the number of its values in all the batches.
    """
    totals: dict[int, Tensor] = {}  # for each output, its row of `_compared_outputs`, summed over the batches
    for inputs in batches:
        for index, sums in enumerate(_compared_outputs(model, file, inputs, half)):
            totals[index] = totals.get(index, 0) + sums

    tolerance = _least_tolerance(model, half)
    worst_error, worst_explained, worst_count = 0.0, tolerance, 0
    for sums in totals.values():
        *_, squared_size, count = sums.tolist()
        squared_size = max(squared_size, _LEAST_MEAN_SQUARE * max(count, 1))
        error, activation_noise, half_noise, kernel_noise, *_ = (sums / squared_size).sqrt().tolist()
        arithmetic = max(tolerance, _WEIGHT_ONLY_MARGIN * kernel_noise)
        explained = _ACTIVATION_MARGIN * activation_noise + _HALF_MARGIN * half_noise + arithmetic
        if error / explained >= worst_error / worst_explained:
            worst_error, worst_explained, worst_count = error, explained, count
    return worst_error, worst_explained, worst_count


def _variant(inputs: Inputs, step: int) -> Any:
    """Return inputs that are like the given ones, but whose values round differently when they are quantized.

    Floats shrink by `step` per cent, and tokens move along by `step` places.
    """

    def varied(_: object, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x * (1 - step / 100)
        holds_tokens = x.dim() > 1 and x.numel() > 0 and x.max() > 1  # a mask holds only 0 and 1
        return x.roll(step, -1) if holds_tokens else x

    return map_tensors(varied, inputs)


def disagreement(error: float, explained: float) -> str:
    """Say how a file with these errors differs from its model, in words that follow "the file"."""
    if math.isinf(error):
        return "has outputs of other shapes than the model, or NaN in other places"
    return f"is {error:.1%} off, where rounding explains {explained:.1%}"


def export_error(
    model: nn.Module, file: Runner, batches: Sequence[Inputs], *, half: bool = False
) -> tuple[float, float]:
    """Return the file's error, and the largest error that rounding explains, for the output that does worst.

    Both are relative to that output's size. With `half`, the file computes in 16 bits.

    Even a correct file differs from the model. A value midway between two levels may round either way, and the layers
    after it then round differently too. At worst, the rounding errors of the file and of the model are independent. If
    rounding the activations moves the output by e, the distance between the two is then sqrt(2) * e. An output with few
    values can exceed that by chance, so if such an output fails, it is measured again on more inputs. So is any output
    of a model with weight-only layers. Such a model may be a decoder, all of whose logits move together for one token.
    """
    error, explained, value_count = _worst_output(model, file, batches, half)
    has_few_values = value_count < _ENOUGH_VALUES
    is_rounded = half or bool(quantizers_of(model))
    may_fail_by_chance = (has_few_values and is_rounded) or bool(_weight_only_layers(model))
    if explained < error < math.inf and may_fail_by_chance:
        variants = [_variant(batches[step % len(batches)], step) for step in range(_VARIANTS)]
        error, explained, _ = _worst_output(model, file, [*batches, *variants], half)
    return error, explained
