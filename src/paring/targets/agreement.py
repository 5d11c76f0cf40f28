"""How far an exported file is from the model as its user evaluates it, and how far rounding alone would put it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from paring.graph.calls import call, evaluating, without_tf32
from paring.graph.channels.trials import Ranking
from paring.graph.inputs import Inputs
from paring.graph.trees import map_tensors, tensors_in
from paring.layers.compressed import compressed_layers
from paring.layers.grids import in_float, quantizers_of
from paring.layers.quantizers.groups import BlockQuantizer
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.targets.runner import Runner

_SUMS_IN_ANOTHER_ORDER = 1e-3
_RUNTIMES_OWN_ROUNDING = 0.03  # weight-only kernels round their float input to 8 bits
_SIXTEEN_BITS = 0.01
_ENOUGH_VALUES = 1024  # of an output, for its error and its noise to be steady
_VARIANTS = 12


def _outputs(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    with evaluating(model), without_tf32():
        return list(tensors_in(call(model, inputs)).values())


def _in_bfloat16(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """The outputs if every module rounded its result to 16 bits."""

    def rounded(_: nn.Module, args: Any, output: Any) -> Any:
        return map_tensors(lambda _, y: y.bfloat16().to(y.dtype) if y.is_floating_point() else y, output)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(rounded))
        return _outputs(model, inputs)


def _squared_distances(actual: Sequence[Tensor], expected: Sequence[Tensor], *, ranked: bool) -> Tensor:
    """One for each output, and infinite where the two differ in shape or in which of their values are finite.

    Rounding may change how many results a model that ranks them keeps, so those are compared as far as both go.
    """
    if len(actual) != len(expected):
        return torch.full((len(expected),), math.inf, dtype=torch.float64)
    distances = []
    for ours, theirs in zip(actual, expected, strict=True):
        if ranked and ours.dim() and theirs.dim():
            ours, theirs = ours[: len(theirs)], theirs[: len(ours)]
        # A forward that ends in `squeeze()` loses a batch of one, which the file keeps.
        ours, theirs = ours.squeeze().to(theirs.device, torch.float64), theirs.squeeze().double()
        if ours.shape != theirs.shape or not ours.isfinite().equal(theirs.isfinite()):
            distances.append(math.inf)
        else:
            distances.append(float((ours - theirs).nan_to_num(0, 0, 0).square().sum()))
    return torch.tensor(distances, dtype=torch.float64)


def _floor(model: nn.Module, half: bool) -> float:
    if half:
        return _SIXTEEN_BITS
    layers = [layer for layer in compressed_layers(model).values() if layer.weight_quantizer is not None]
    rounds_inputs = any(
        m.exposed or m.input_quantizer is None or isinstance(m.weight_quantizer, BlockQuantizer) for m in layers
    )
    return _RUNTIMES_OWN_ROUNDING if rounds_inputs else _SUMS_IN_ANOTHER_ORDER


def _measured(model: nn.Module, file: Runner, batches: Iterable[Inputs], half: bool) -> tuple[float, float, int]:
    activations = nn.ModuleList(q for q in quantizers_of(model) if isinstance(q, ActivationQuantizer))
    rounds, totals, values = len(activations) > 0 or half, dict[int, Tensor](), dict[int, int]()
    for inputs in batches:
        with Ranking() as ranking:
            expected = _outputs(model, inputs)
        with in_float(activations):
            unrounded = _outputs(model, inputs) if len(activations) else expected
        zeros = [y.double().masked_fill(y.isfinite(), 0) for y in expected]
        sides = list(file.predict(inputs).values()), unrounded, _in_bfloat16(model, inputs) if half else expected, zeros
        found = torch.stack([_squared_distances(side, expected, ranked=ranking.seen and rounds) for side in sides])
        found[1:] = found[1:].nan_to_num(0, 0, 0)
        for index, output in enumerate(expected):
            totals[index] = totals.get(index, 0) + found[:, index]
            values[index] = values.get(index, 0) + output.numel()
    worst = 0.0, _floor(model, half), 0
    for index, squares in totals.items():
        error, noise, half_noise, _ = (squares / squares[3].clamp_min(1e-10 * max(values[index], 1))).sqrt().tolist()
        explained = 2 * noise + 4 * half_noise + _floor(model, half)
        if error / explained >= worst[0] / worst[1]:
            worst = error, explained, values[index]
    return worst


def _variants(batches: Sequence[Inputs]) -> Iterator[Inputs]:
    """Inputs near the given ones, whose values fall elsewhere between the levels of a grid."""

    def varied(x: Tensor, step: int) -> Tensor:
        if x.is_floating_point():
            return x * (1 - step / 100)
        return x.roll(step, -1) if x.dim() > 1 and x.numel() and x.max() > 1 else x  # tokens, and no mask

    for step in range(_VARIANTS):
        yield map_tensors(lambda _, x, step=step: varied(x, step), batches[step % len(batches)])  # type: ignore[misc]


def export_error(
    model: nn.Module, file: Runner, batches: Iterable[Inputs], *, half: bool = False
) -> tuple[float, float]:
    """The file's distance from the model, and the most that rounding explains, for the output that does worst.

    Both are relative to that output's size. A value between two levels may round either way, and the layers after it
    then round otherwise too. At worst the two sides' errors are independent, which puts them sqrt(2) times the error
    of rounding activations apart. With `half`, the file computes in 16 bits. A few values can exceed that by chance,
    so a verdict against the file that rests on few is checked on more inputs.
    """
    batches = list(batches)
    error, explained, values = _measured(model, file, batches, half)
    if explained < error < math.inf and values < _ENOUGH_VALUES and (half or quantizers_of(model)):
        error, explained, _ = _measured(model, file, [*batches, *_variants(batches)], half)
    return error, explained
