"""How far an exported file is from the model as its user evaluates it, and how far rounding alone would put it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from paring.graph.calls import call, evaluating, without_tf32
from paring.graph.channels.trials import Ranking
from paring.graph.inputs import Inputs
from paring.graph.trees import map_floats, map_tensors, tensor_list
from paring.layers.compressed import compressed_layers
from paring.layers.grids import in_float, quantizers_of
from paring.layers.quantizers.groups import BlockQuantizer
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.targets.runner import Runner

# The relative errors that every file of a kind is allowed.
_SUMS_IN_ANOTHER_ORDER = 1e-3
_RUNTIMES_OWN_ROUNDING = 0.03  # weight-only kernels round their float input to 8 bits
_SIXTEEN_BITS = 0.01

_ENOUGH_VALUES = 1024  # of an output, for its error and its noise to be steady
_VARIANTS = 12  # further batches on which an output with fewer values is checked
_LEAST_MEAN_SQUARE = 1e-10  # of an output, so that one of zeros can be divided by


def _outputs(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    with evaluating(model), without_tf32():
        return tensor_list(call(model, inputs))


def _in_bfloat16(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """Return the outputs as they would be if every module rounded its result to 16 bits."""

    def rounded(_: nn.Module, args: Any, output: Any) -> Any:
        return map_floats(lambda y: y.bfloat16().to(y.dtype), output)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(rounded))
        return _outputs(model, inputs)


def _squared_distances(actual: Sequence[Tensor], expected: Sequence[Tensor], *, ranked: bool) -> Tensor:
    """Return the squared distance between each pair of outputs.

    It is infinite where the two differ in shape or in which of their values are finite. Rounding may change how many
    results a model that ranks them keeps, so `ranked` outputs are compared as far as both go.
    """
    if len(actual) != len(expected):
        return torch.full((len(expected),), math.inf, dtype=torch.float64)
    distances = []
    for ours, theirs in zip(actual, expected, strict=True):
        if ranked and ours.dim() and theirs.dim():
            ours, theirs = ours[: len(theirs)], theirs[: len(ours)]
        # A forward that ends in `squeeze()` loses a batch of one, which the file keeps.
        ours = ours.squeeze().to(theirs.device, torch.float64)
        theirs = theirs.squeeze().double()
        if ours.shape != theirs.shape or not ours.isfinite().equal(theirs.isfinite()):
            distances.append(math.inf)
        else:
            distances.append(float((ours - theirs).nan_to_num(0, 0, 0).square().sum()))
    return torch.tensor(distances, dtype=torch.float64)


def _least_tolerance(model: nn.Module, half: bool) -> float:
    """Return the relative error that the runtime's own arithmetic explains."""
    if half:
        return _SIXTEEN_BITS
    for layer in compressed_layers(model).values():
        if layer.weight_quantizer is None:
            continue
        if layer.exposed or layer.input_quantizer is None or isinstance(layer.weight_quantizer, BlockQuantizer):
            return _RUNTIMES_OWN_ROUNDING
    return _SUMS_IN_ANOTHER_ORDER


def _worst_output(model: nn.Module, file: Runner, batches: Iterable[Inputs], half: bool) -> tuple[float, float, int]:
    """Return the error, the error that rounding explains and the number of values of the output that does worst."""
    activations = nn.ModuleList(q for q in quantizers_of(model) if isinstance(q, ActivationQuantizer))
    rounds_activations = len(activations) > 0 or half
    totals: dict[int, Tensor] = {}
    counts = Counter[int]()
    for inputs in batches:
        with Ranking() as ranking:
            expected = _outputs(model, inputs)
        with in_float(activations):
            unrounded = _outputs(model, inputs) if activations else expected
        actual = list(file.predict(inputs).values())
        in_half = _in_bfloat16(model, inputs) if half else expected
        zeros = [y.double().masked_fill(y.isfinite(), 0) for y in expected]  # whose distance is the output's size
        ranked = ranking.seen and rounds_activations
        distances = torch.stack(
            [_squared_distances(side, expected, ranked=ranked) for side in (actual, unrounded, in_half, zeros)]
        )
        distances[1:].nan_to_num_(0, 0, 0)  # only the file's distance may be infinite
        for index, output in enumerate(expected):
            totals[index] = totals.get(index, 0) + distances[:, index]
            counts[index] += output.numel()

    tolerance = _least_tolerance(model, half)
    worst = 0.0, tolerance, 0
    for index, squares in totals.items():
        squared_size = squares[3].clamp_min(_LEAST_MEAN_SQUARE * max(counts[index], 1))
        error, noise, half_noise, _ = (squares / squared_size).sqrt().tolist()
        explained = 2 * noise + 4 * half_noise + tolerance
        if error / explained >= worst[0] / worst[1]:
            worst = error, explained, counts[index]
    return worst


def _variant(inputs: Inputs, step: int) -> Any:
    """Return inputs near the given ones, whose values fall elsewhere between the levels of a grid."""

    def varied(_: object, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x * (1 - step / 100)
        holds_tokens = x.dim() > 1 and x.numel() and x.max() > 1  # and is no mask
        return x.roll(step, -1) if holds_tokens else x

    return map_tensors(varied, inputs)


def export_error(
    model: nn.Module, file: Runner, batches: Iterable[Inputs], *, half: bool = False
) -> tuple[float, float]:
    """Return the file's distance from the model, and the most that rounding explains, for the output that does worst.

    Both are relative to that output's size. A value between two levels may round either way, and the layers after it
    then round otherwise too. At worst the two sides' errors are independent, which puts them sqrt(2) times the error
    of rounding activations apart. With `half`, the file computes in 16 bits. A few values can exceed that by chance,
    so a verdict against the file that rests on few is checked on more inputs.
    """
    batches = list(batches)
    error, explained, values = _worst_output(model, file, batches, half)
    if explained < error < math.inf and values < _ENOUGH_VALUES and (half or quantizers_of(model)):
        variants = [_variant(batches[step % len(batches)], step) for step in range(_VARIANTS)]
        error, explained, _ = _worst_output(model, file, batches + variants, half)
    return error, explained
