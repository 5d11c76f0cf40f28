"""What a pruning score may use besides a weight's value: the layer's inputs, the gradient, and the synaptic flow."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paring.errors import ParingError
from paring.graph.calls import call, copy_of, device_of
from paring.graph.inputs import Batch, Inputs
from paring.graph.trees import NamedTensors, first_tensor, has_rows, map_tensors, on_device
from paring.graph.weights import transposed_if_needed
from paring.layers.compressed import NamedLayers, compressed_layers
from paring.layers.grids import quantizers_of
from paring.layers.masks import Layers


def _cross_entropy(model: nn.Module, inputs: Inputs, target: Any) -> Tensor:
    return F.cross_entropy(first_tensor(call(model, inputs)), target)


@dataclass(frozen=True)
class Evidence:
    """Holds the data that scores are computed from. The batches are functions, so that they load only if needed."""

    inputs: Callable[[], Iterable[Inputs]]
    """Gives the model's input for each calibration batch."""
    labelled: Callable[[], Iterable[Batch]]
    """Gives the same batches, each as (inputs, target)."""
    loss: Callable[[nn.Module, Inputs, Any], Tensor] = _cross_entropy
    """Gives a model's mean loss on a batch's inputs and target."""
    movement: NamedTensors | None = None  # each weight's movement score, which gradual pruning sums over its steps
    seed: int = 0  # for a score that draws random numbers


def _float_copy(model: nn.Module, layers: Layers) -> tuple[nn.Module, NamedLayers]:
    """Return a copy of the model to take gradients in, and the copy's counterparts of `layers`.

    The copy is in evaluation mode, its quantizers are bypassed, and its pruned weights get gradients too.
    """
    if computed := [name for name, layer in layers.items() if layer.computed]:  # torch reparametrizes these weights
        raise ParingError(f"torch computes the weight of {computed[0]}, so it has no gradient to score; exclude it")
    copy = copy_of(model).eval().requires_grad_(False)
    for quantizer in quantizers_of(copy):
        quantizer.bypassed = True
    copied_layers = compressed_layers(copy)
    for layer in copied_layers.values():
        layer.straight_through = True  # the gradient passes through the mask
    for name in layers:
        copied_layers[name].parameter.requires_grad_()
    return copy, {name: copied_layers[name] for name in layers}


def _gradients(value: Tensor, layers: Layers) -> NamedTensors:
    """Return the gradient of `value` for each layer's weight, as [outputs, inputs of one group, *kernel]."""
    gradients = torch.autograd.grad(value, [layer.parameter for layer in layers.values()], materialize_grads=True)
    return {
        name: transposed_if_needed(layer, gradient)  # a parameter such as a transposed conv's has the inputs first
        for (name, layer), gradient in zip(layers.items(), gradients, strict=True)
    }


def _one_by_one(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield each sample as a batch. A batch stays whole unless each of its tensors has a row for each sample."""
    for inputs, target in batches:
        if isinstance(target, Tensor) and has_rows(inputs, len(target)):
            for row in range(len(target)):
                # The lambda gets each tensor's path, which it ignores, and the tensor.
                yield map_tensors(lambda _, x, row=row: x[row : row + 1], (inputs, target))  # type: ignore[misc]
        else:
            yield inputs, target


@torch.enable_grad()
def mean_gradient(model: nn.Module, layers: Layers, evidence: Evidence, *, squared: bool = False) -> NamedTensors:
    """Return the gradient of the mean loss. With `squared`, return the mean of each sample's squared gradient.

    The plain gradient is the one that a training step would take, so norms use each batch's statistics. The squared one
    is the empirical Fisher. It is taken in evaluation mode, since a single sample has no batch statistics.
    """
    copy, copied_layers = _float_copy(model, layers)
    totals = {name: torch.zeros_like(layer.raw_weight) for name, layer in copied_layers.items()}
    sample_count = 0
    batches = _one_by_one(evidence.labelled()) if squared else evidence.labelled()
    for inputs, target in batches:
        copy.train(not squared and len(target) > 1)  # a batch of one has no batch statistics either
        loss = evidence.loss(copy, inputs, on_device(target, device_of(copy)))
        for name, gradient in _gradients(loss, copied_layers).items():
            totals[name] += len(target) * (gradient.square() if squared else gradient)
        sample_count += len(target)
    if not any(total.any() for total in totals.values()):
        raise ParingError("a score that takes gradient or fisher needs batches with labels, and a loss above zero")
    return {name: total / sample_count for name, total in totals.items()}


@torch.enable_grad()
def flow(model: nn.Module, layers: Layers, evidence: Evidence) -> NamedTensors:
    """Return each weight's synaptic flow, which is the gradient of the log of the model's summed output.

    It is taken on a copy whose weights are all made positive, for an input of ones.
    """
    copy, copied_layers = _float_copy(model, layers)
    # Make every weight and buffer positive. A norm subtracts its mean, so that is set to zero instead.
    for name, tensor in copy.double().state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith("running_mean"):
            tensor.zero_()
        else:
            tensor.abs_()
    x = next(iter(evidence.inputs()), None)
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise ParingError("a score that takes flow, as synflow does, needs batches of one floating-point input")
    total = first_tensor(call(copy, torch.ones_like(x[:1], dtype=torch.float64))).sum()
    # The gradient of log(total) is the gradient of `total`, divided by `total`.
    return {name: (gradient / total.detach()).float() for name, gradient in _gradients(total, copied_layers).items()}
