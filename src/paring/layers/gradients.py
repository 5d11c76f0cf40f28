"""What a score may know of each weight beside its value: its inputs, its gradient, and the flow through it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.calls import call, copy_of, device_of
from paring.graph.inputs import Inputs
from paring.graph.trees import NamedTensors, first_tensor, has_rows, map_tensors
from paring.graph.weights import transposed_if_needed
from paring.layers.compressed import NamedLayers, compressed_layers
from paring.layers.grids import quantizers_of
from paring.layers.masks import Layers


def _cross_entropy(model: nn.Module, inputs: Inputs, target: Any) -> Tensor:
    return F.cross_entropy(first_tensor(call(model, inputs)), target)


@dataclass(frozen=True)
class Evidence:
    """Holds the data that scores are found from. Each part is read only if a score names something that needs it."""

    inputs: Callable[[], Iterable[Inputs]]
    labelled: Callable[[], Iterable[tuple[Inputs, Any]]]
    """The same batches, each with its target."""
    loss: Callable[[nn.Module, Inputs, Any], Tensor] = _cross_entropy
    """Gives a model's mean loss on a batch's inputs and target."""
    movement: NamedTensors | None = None
    seed: int = 0


def _in_float(model: nn.Module, layers: Layers) -> tuple[nn.Module, NamedLayers]:
    """Return a copy in evaluation mode in which pruned weights have gradients too, and its `layers`."""
    if computed := [name for name, layer in layers.items() if layer.computed]:
        raise ParingError(f"torch computes the weight of {computed[0]}, so it has no gradient to score; exclude it")
    twin = copy_of(model).eval().requires_grad_(False)
    for quantizer in quantizers_of(twin):
        quantizer.bypassed = True
    found = compressed_layers(twin)
    for layer in found.values():
        layer.straight_through = True
    for name in layers:
        found[name].parameter.requires_grad_()
    return twin, {name: found[name] for name in layers}


def _gradients(value: Tensor, layers: Layers) -> NamedTensors:
    """Return the gradient of `value` for each layer's weight, laid out as `raw_weight` is."""
    found = torch.autograd.grad(value, [layer.parameter for layer in layers.values()], materialize_grads=True)
    return {
        name: transposed_if_needed(layer, gradient)
        for (name, layer), gradient in zip(layers.items(), found, strict=True)
    }


def _one_by_one(batches: Iterable[tuple[Inputs, Any]]) -> Iterator[tuple[Inputs, Any]]:
    """Yield each sample as a batch. A batch stays whole unless each of its tensors has a row for each sample."""
    for inputs, target in batches:
        if isinstance(target, Tensor) and has_rows(inputs, len(target)):
            for row in range(len(target)):
                yield map_tensors(lambda _, x, row=row: x[row : row + 1], (inputs, target))  # type: ignore[misc]
        else:
            yield inputs, target


@torch.enable_grad()
def mean_gradient(model: nn.Module, layers: Layers, evidence: Evidence, *, squared: bool = False) -> NamedTensors:
    """Return the gradient of the mean loss, or the mean of each sample's `squared` one: the empirical Fisher.

    The gradient is the one that a training step would take, so norms use each batch's statistics. A lone sample has
    none, so the Fisher is taken in evaluation mode.
    """
    twin, own = _in_float(model, layers)
    totals = {name: torch.zeros_like(layer.raw_weight) for name, layer in own.items()}
    count = 0
    batches = _one_by_one(evidence.labelled()) if squared else evidence.labelled()
    for inputs, target in batches:
        twin.train(not squared and len(target) > 1)
        loss = evidence.loss(twin, inputs, map_tensors(lambda _, y: y.to(device_of(twin)), target))
        for name, gradient in _gradients(loss, own).items():
            totals[name] += len(target) * (gradient.square() if squared else gradient)
        count += len(target)
    if not any(total.any() for total in totals.values()):
        raise ParingError("a score that takes gradient or fisher needs batches with labels, and a loss above zero")
    return {name: total.detach() / count for name, total in totals.items()}


@torch.enable_grad()
def flow(model: nn.Module, layers: Layers, evidence: Evidence) -> NamedTensors:
    """Return the gradient of the log of the summed output, with positive weights and ones for an input."""
    twin, own = _in_float(model, layers)
    for name, tensor in twin.double().state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith("running_mean"):
            tensor.zero_()
        else:
            tensor.abs_()
    x = next(iter(evidence.inputs()), None)
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise ParingError("a score that takes flow, as synflow does, needs batches of one floating-point input")
    total = first_tensor(call(twin, torch.ones_like(x[:1], dtype=torch.float64))).sum()
    return {name: (gradient / total.detach()).float() for name, gradient in _gradients(total, own).items()}
