"""How far quantization has moved a model's outputs, and how much of that each rounded tensor causes.

The distance between the quantized model's outputs and the float model's is called the divergence. A tensor's damage is
the divergence that rounding this one tensor would cause.

`Deployed` holds a layer's weight and bias as evaluation computes with them. It is also used here for their errors.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paring.graph.calls import call, evaluating, in_mode, without_tf32
from paring.graph.inputs import Inputs
from paring.graph.trees import finite_or_zero, first_tensor, tensor_list
from paring.graph.weights import WEIGHTED
from paring.layers.compressed import CompressedLayer, Deployed, compressed_layers
from paring.layers.grids import in_float
from paring.layers.placement import placement_of
from paring.layers.quantizers.tensors import ActivationQuantizer
from paring.layers.watching import hooked
from paring.scoring.classes import ClassScorer
from paring.scoring.logits import as_rows, log_probabilities, logits_of, usual_class_axis
from paring.scoring.scorer import Scorer

_HELD_OUT_SAMPLES = 64  # this many samples give the mean divergence to within about a quarter
_VALUES_AT_ONCE = 1 << 20  # the most input values in one backward pass, since that keeps every activation


@dataclass
class Divergence:
    """Divides each output's mean squared error by that output's variance, and takes the mean over the outputs."""

    name = "relative squared error"
    gist: Callable[[Any], Any] | None = None
    """A task's function that turns an output into comparable tensors, if it cannot be compared value by value."""

    def _values(self, output: Any) -> list[Tensor]:
        """Return the output's floating-point tensors, with zeros for values that are not finite."""
        output = output if self.gist is None else self.gist(output)
        return [finite_or_zero(y.float()) for y in tensor_list(output) if y.is_floating_point()]

    @staticmethod
    def _variance(y: Tensor) -> Tensor:
        """Return the variance, with a floor so that a constant output is measured against its size instead."""
        return y.var(correction=0).clamp_min(1e-4 * y.square().mean()).clamp_min(1e-12).detach()

    def between(self, output: Any, reference: Any) -> float:
        """Return the divergence. Outputs whose shapes differ from the reference, as after a threshold, are ignored."""
        pairs = zip(self._values(output), self._values(reference), strict=False)
        errors = [
            float((x - y).square().mean() / self._variance(y)) for x, y in pairs if x.shape == y.shape and y.numel()
        ]
        return sum(errors) / max(len(errors), 1)

    def projection(self, output: Any, generator: torch.Generator) -> Tensor:
        """Return a sum of the output's values with random signs: one number whose gradient stands for all of them.

        If a change in the output moves this sum by d, then d^2 is, on average over the signs, the divergence that the
        change causes. The terms are scaled to make that so.
        """
        values = [y for y in self._values(output) if y.numel()]
        terms = [
            (y * _signs(y, generator)).sum() / (self._variance(y) * y.numel() * len(values)).sqrt() for y in values
        ]
        return torch.stack(terms).sum()


class ClassDivergence(Divergence):
    """Measures KL(reference || output) between class probabilities, as the mean over samples, tokens or pixels."""

    name = "KL"

    @staticmethod
    def _rows(output: Any) -> Tensor:
        """Return the log probabilities, as [samples x positions, classes]."""
        scores = logits_of(output).float()
        return log_probabilities(as_rows(scores, usual_class_axis(scores)))

    def between(self, output: Any, reference: Any) -> float:
        log_output = self._rows(output)
        log_reference = self._rows(reference)
        return float((log_reference.exp() * (log_reference - log_output)).sum(1).mean())

    def projection(self, output: Any, generator: torch.Generator) -> Tensor:
        """Return a random sum whose squared change is on average the KL.

        For small changes d of the log probabilities, the KL is the sum of p d^2 / 2.
        """
        rows = self._rows(output)
        # Each log probability is weighted by the square root of p, which is exp(log p / 2).
        return (rows * (rows.detach() / 2).exp() * _signs(rows, generator)).sum() / math.sqrt(2 * len(rows))


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return random values of 1 and -1, shaped like `like`."""
    return (2 * torch.randint(2, like.shape, generator=generator) - 1).to(like)


Damage = defaultdict[nn.Module, float]
"""The divergence that each activation quantizer, and each layer's rounded weight, would cause by itself.

Their sum is roughly the whole model's divergence.
"""


def _rounding_errors(layer: CompressedLayer, unrounded: Deployed) -> Deployed:
    """Return how far quantization has moved the layer's weight and its bias."""
    weight, bias, *_ = layer.deployed()  # what the layer computes with; the rest are scales
    bias_error = None if bias is None or unrounded.bias is None else bias - unrounded.bias
    return Deployed(weight - unrounded.weight, bias_error)


class HeldOut:
    """Compares a quantized model with its float self, on inputs that calibration has not seen."""

    def __init__(self, model: nn.Module, batches: Sequence[Inputs], divergence: Divergence) -> None:
        """Record the outputs and weights of `model`, which must still compute in float.

        Once the model's quantizers are calibrated, `distance` and `damage` compare it with this record. A layer's
        `deployed()` gives the weight and the bias that it computes with at that moment.
        """
        self.model = model
        self.batches = list(_in_small_parts(batches))
        self.divergence = divergence
        layers = compressed_layers(model).values()
        with evaluating(model), without_tf32():
            self.references = [call(model, inputs) for inputs in self.batches]
            self.unrounded = {layer: deepcopy(layer.deployed()) for layer in layers if isinstance(layer, WEIGHTED)}

    def distance(self) -> float:
        """Return the divergence of the model, as it now is, from the float one."""
        with evaluating(self.model), without_tf32():
            outputs = (call(self.model, inputs) for inputs in self.batches)
            return sum(map(self.divergence.between, outputs, self.references)) / len(self.batches)

    def damage(self) -> Damage:
        """Estimate every tensor's damage, from one backward pass for each batch.

        Each tensor x gets a dummy variable z, which is zero and is there only for its gradient. The model runs in float
        with x + z e in place of x, where e is the error that rounding x would make. So no value changes.

        The output is reduced to one number, its `projection`. If that has the gradient g at x, its gradient at z is
        g . e, which is how far e would move it. The square of this is, on average, the divergence that e causes.
        There is one z for each sample, so that the samples' errors do not cancel.
        """
        totals: Damage = defaultdict(float)
        dummies = []  # for the present batch, each z with the module whose error it multiplies

        def with_error(module: nn.Module, output: Tensor, error: Tensor) -> Tensor:
            """Return output + z e, which has the output's values, and note z for the backward pass."""
            # The shape is [samples, 1, ..., 1].
            dummy = output.new_zeros(*output.shape[:1], *[1] * (output.dim() - 1), requires_grad=True)
            dummies.append((module, dummy))
            return torch.addcmul(output, dummy, error)

        def on_activation(quantizer: ActivationQuantizer, args: Any, output: Any) -> Any:
            # A floating quantizer leaves its tensor in float, and so causes no error.
            if quantizer.floating or not isinstance(output, Tensor):
                return output
            with torch.no_grad():
                error = quantizer.simulated(args[0]) - output  # the output is not rounded, since quantizers are off
            return with_error(quantizer, output, error)

        def on_layer(errors: Deployed, layer: CompressedLayer, args: Any, output: Tensor) -> Tensor:
            if not args:  # the input was passed by keyword, and this hook does not get it
                return output
            with torch.no_grad():
                # The layer is linear in its weight and bias, so applying it with their errors gives the output's error.
                error = layer.operate(args[0], errors.weight, errors.bias)
            return with_error(layer, output, error) if error.shape == output.shape else output

        with torch.no_grad():
            layer_hooks = {
                layer: partial(on_layer, _rounding_errors(layer, unrounded))
                for layer, unrounded in self.unrounded.items()
            }
        # The placement is the model's record of where activations are rounded. It lists the quantizers by path.
        quantizers = map(self.model.get_submodule, placement_of(self.model)["quantizers"])
        generator = torch.Generator().manual_seed(0)
        with (
            hooked(dict.fromkeys(quantizers, on_activation)),
            hooked(layer_hooks),
            in_mode(self.model, training=False),
            torch.enable_grad(),
            in_float(self.model),  # otherwise one tensor's clipping could hide the error of another
        ):
            for inputs in self.batches:
                dummies.clear()
                projection = self.divergence.projection(call(self.model, inputs), generator)
                if not projection.requires_grad:  # no rounded tensor reaches the output with a gradient
                    continue
                moves = torch.autograd.grad(projection, [dummy for _, dummy in dummies], materialize_grads=True)
                for (module, _), move in zip(dummies, moves, strict=True):
                    totals[module] += float(finite_or_zero(move).square().sum()) / len(self.batches)
        return totals


def divergence_for(task: Scorer) -> Divergence:
    """Return the KL for a task that gives one class for each sample or position, or else the relative squared error."""
    # "top_class" is the metric of a model without labels whose outputs are class scores.
    gives_class_scores = isinstance(task, ClassScorer) or task.metric.name == "top_class"
    if gives_class_scores and not getattr(task, "multi_label", False):
        return ClassDivergence()
    return Divergence(getattr(task, "gist", None))


def set_aside(batches: Sequence[Inputs]) -> tuple[Sequence[Inputs], Sequence[Inputs]]:
    """Return the batches to calibrate on, and those to hold out: the last quarter, or about 64 samples if that is less.

    A single batch is used for both, unless it is a plain tensor with enough samples to split.
    """
    first = batches[0]
    if len(batches) == 1:
        if not isinstance(first, Tensor) or len(first) < _HELD_OUT_SAMPLES // 2:
            return batches, batches
        count = min(len(first) // 4, _HELD_OUT_SAMPLES)
        return [first[:-count]], [first[-count:]]
    # Here whole batches are counted, and at least one is held out.
    count = max(min(len(batches) // 4, math.ceil(_HELD_OUT_SAMPLES / len(first_tensor(first)))), 1)
    return batches[:-count], batches[-count:]


def _in_small_parts(batches: Sequence[Inputs]) -> Iterator[Inputs]:
    """Yield the batches, split so that a backward pass takes little memory. Only a plain tensor can be split."""
    for inputs in batches:
        if isinstance(inputs, Tensor):
            yield from inputs.tensor_split(min(math.ceil(inputs.numel() / _VALUES_AT_ONCE), len(inputs)))
        else:
            yield inputs
