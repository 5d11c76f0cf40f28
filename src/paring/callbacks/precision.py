"""Choosing which layers of a quantized model compute in float, by the damage and the time that are measured.

There is one rule. Of the choices that keep the model close to the float one, take the fastest. If that is still slower
than the float model, every layer computes in float, and only the weights are stored as integers.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress

import numpy as np
from torch import nn

from paring.algorithms.widening import Choice, Network, fastest_within
from paring.calibration.damage import Damage, HeldOut
from paring.calibration.equalisation import costs_time
from paring.errors import first_line, warn
from paring.graph.calls import copy_of
from paring.graph.inputs import Inputs
from paring.layers.compressed import compressed_layers
from paring.layers.grids import remove_quantizers
from paring.layers.placement import placement_of, quantizers_needed
from paring.layers.recipe import FactorGroup, recipe_of
from paring.layers.watching import output_shapes
from paring.targets.clock import Clock, LayerTimes
from paring.targets.kernels import Kernel, kernels_of

_NOISE_MS = 0.02  # a smaller difference in time decides nothing, so that a tiny network's file is always the same
_LEAST_SAVING = 0.03  # of the time, for which a model that is close enough is calibrated again
_CLEAR_GAIN = 0.7  # where single kernels predict less than this share of float's time, no whole file is timed
# Where one call writes fewer values than both of these, integers cannot lose _NOISE_MS, so nothing is timed.
_FEWEST_CONV_VALUES = 3_000
_FEWEST_VALUES = 100_000
_AIMED_SHARE = 0.8  # of the divergence allowed, since the damage is estimated from few samples
_MOST_ROUNDS = 3  # of choosing, calibrating again and measuring
_EIGHTH_BIT_SHARE = 0.75  # of a weight's rounding noise, which an eighth bit removes


@dataclass(frozen=True)
class Widening:
    """Lists what departs from running every layer on integers, with factors wherever they help."""

    in_float: Sequence[str] = ()
    """The layers that compute in float."""
    without_factors: Sequence[str] = ()
    """The groups, each by its first quantizer, whose factors are not worth their time."""


@dataclass
class Precision:
    """Chooses each layer's precision in a calibrated `model`. `requantize` starts again from its float weights."""

    model: nn.Module
    batch: Inputs
    """The inputs that the file is timed on."""
    free: Collection[str]
    """The layers whose precision the user has left open."""
    requantize: Callable[[Widening], None]
    clock: Clock | None
    """None for a target that cannot be timed here. A layer's MACs then stand for its time."""
    held_out: HeldOut | None = None
    """None where training follows, which mends the damage."""
    most: float = np.inf
    """The divergence that is allowed."""
    widening: Widening = field(default_factory=Widening)

    def settle(self) -> float:
        """Choose the precision, change the model to it, and return its divergence from the float model."""
        distance = self._distance()
        if not self.layers:
            return distance
        if distance > self.most or (self._is_timed and not self._clearly_faster(sum(self.times.on_integers.values()))):
            distance = self._widened(distance)
        return distance

    def _distance(self) -> float:
        return 0.0 if self.held_out is None else self.held_out.distance()

    @cached_property
    def kernels(self) -> dict[str, list[Kernel]]:
        return kernels_of(self.model, self.batch)

    @cached_property
    def layers(self) -> list[str]:
        """Return the layers that run on integers and need not, in the order in which they run."""
        inputs = placement_of(self.model)["inputs"]
        return [
            name
            for name in recipe_of(self.model)["layers"]
            if name in inputs and name in self.free and self.kernels.get(name)
        ]

    @cached_property
    def _is_timed(self) -> bool:
        """Return whether there is a clock, and the layers are large enough for their times to matter."""
        calls = [kernel for name in self.layers for kernel in self.kernels[name]]
        by_convs = sum(kernel.written for kernel in calls if kernel.window)
        is_tiny = by_convs < _FEWEST_CONV_VALUES and sum(kernel.written for kernel in calls) < _FEWEST_VALUES
        return self.clock is not None and not is_tiny

    @cached_property
    def times(self) -> LayerTimes:
        """Return each layer's time on integers and in float. Untimed, these are half its MACs and its MACs."""
        kernels = {name: self.kernels[name] for name in self.layers}
        if self.clock is None or not self._is_timed:
            macs = {name: float(sum(kernel.macs for kernel in calls)) for name, calls in kernels.items()}
            return LayerTimes({name: count / 2 for name, count in macs.items()}, macs)
        specs = placement_of(self.model)["quantizers"]
        gates = {
            _owner_of(path): spec["function"]
            for path, spec in specs.items()
            if spec.get("function") in ("silu", "hardswish")
        }
        return self.clock.layers(kernels, gates)

    def _clearly_faster(self, predicted: float) -> bool:
        return predicted < _CLEAR_GAIN * sum(self.times.in_float.values())

    def _widened(self, distance: float) -> float:
        """Move layers to float until the divergence is allowed, starting from `distance`, and return what is left."""
        groups = [g for g in placement_of(self.model).get("factor_groups", ()) if costs_time(self.model, g)]
        damage = Damage(float) if self.held_out is None else self.held_out.damage()
        network = self._network(groups, damage)
        on_integers = np.zeros(len(self.layers), bool)
        now = network.choice(on_integers, np.ones(len(groups), bool))
        start = now if self.held_out is None else network.choice(on_integers, np.zeros(len(groups), bool))
        # What no step removes, such as the rounding of 8-bit weights.
        rest = sum(damage[layer] for layer in compressed_layers(self.model).values()) - float(
            network.weight_damage.sum()
        )

        def apply(choice: Choice) -> float:
            """Quantize the model as `choice` says, and return its measured divergence."""
            in_float = list(compress(self.layers, choice.in_float))
            without_factors = [group["quantizers"][0] for group in compress(groups, ~choice.with_factors)]
            self.widening = Widening(in_float, without_factors)
            self.requantize(self.widening)
            return self._distance()

        for _ in range(_MOST_ROUNDS):
            # The estimates are scaled so that they explain what was measured last.
            allowed = _AIMED_SHARE * self.most * (now.damage + rest + 1e-30) / max(distance, 1e-30) - rest
            best = fastest_within(network, start, allowed)
            if distance <= self.most and now.time - best.time < max(_LEAST_SAVING * now.time, _NOISE_MS):
                break
            now = best
            distance = apply(best)
            if distance <= self.most or now.in_float.all():
                break
        if not now.in_float.all() and self._is_timed and not self._clearly_faster(now.time) and self._is_slower():
            distance = apply(network.choice(~on_integers, start.with_factors))
        return distance

    def _network(self, groups: Sequence[FactorGroup], damage: Damage) -> Network:
        """Return the times and damages of the layers, the tensors and the factor groups, as the solver takes them."""
        model, layers, times = self.model, self.layers, self.times
        plan = placement_of(model)
        sizes = _sizes(model, self.batch)
        needed = quantizers_needed(model)
        fixed = {path for name, paths in needed.items() if name not in layers for path in paths}
        tensors = [path for path in plan["quantizers"] if path not in fixed]

        def touches(name: str, path: str) -> bool:
            """Return whether the layer writes or reads the tensor that this quantizer rounds."""
            writes = _owner_of(path) == name and sizes[path] <= self.kernels[name][0].written
            return writes or path == plan["inputs"][name]

        def multiplied(group: FactorGroup) -> int:
            """Return how many values must be multiplied for the group's factors."""
            gated = [path for path in group["quantizers"] if "function" in plan["quantizers"][path]]
            return sum(sizes[path] for path in (*gated, *group["dividing"], *group["restoring"]))

        def table(rows: list[list[bool]]) -> np.ndarray:
            return np.array(rows, bool).reshape(len(rows), len(tensors))

        widths = recipe_of(model)["quant"]["weights"]
        narrow_damage = [damage[model.get_submodule(name)] if widths[name] < 8 else 0.0 for name in layers]
        return Network(
            rounds=table([[path in needed[name] for path in tensors] for name in layers]),
            touches=table([[touches(name, path) for path in tensors] for name in layers]),
            members=table([[path in group["quantizers"] for path in tensors] for group in groups]),
            integer_time=np.array([times.on_integers[name] for name in layers]),
            float_time=np.array([times.in_float[name] for name in layers]),
            conversion_time=times.conversion * np.array([sizes[path] for path in tensors]),
            factor_time=times.multiplication * np.array([multiplied(group) for group in groups]),
            tensor_damage=np.array([damage[model.get_submodule(path)] for path in tensors]),
            factor_gain=np.array([model.get_submodule(group["quantizers"][0]).factor_gain for group in groups]),
            weight_damage=_EIGHTH_BIT_SHARE * np.array(narrow_damage),
        )

    def _is_slower(self) -> bool:
        """Return whether the whole file is slower than the float one. Single kernels do not show all that it costs."""
        assert self.clock is not None
        in_float = copy_of(self.model)
        remove_quantizers(in_float)
        identity = [repr(in_float), self.kernels, self.widening]
        try:
            ours, theirs = self.clock.files([self.model, in_float], self.batch, identity)
        except Exception as error:  # the forward is the user's code, and the real export has another way to trace it
            cause = first_line(error)
            message = f"the file may be slower than float, since timing it failed: {cause}"
            warn(f"{message}. Set quant.float_layers to choose.")
            return False
        return ours > theirs + _NOISE_MS


def _owner_of(path: str) -> str:
    """Return the layer that holds this quantizer, which is the last to run before it."""
    return path.rpartition("activations.")[0].removesuffix(".")


def _sizes(model: nn.Module, batch: Inputs) -> dict[str, int]:
    """Return how many values pass through each activation's quantizer in one call."""
    sizes = dict.fromkeys(placement_of(model)["quantizers"], 0)
    paths = {model.get_submodule(path): path for path in sizes}
    for quantizer, shape in output_shapes(model, batch, paths):
        sizes[paths[quantizer]] += shape.numel()
    return sizes
