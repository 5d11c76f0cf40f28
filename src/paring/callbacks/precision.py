"""Choosing which layers of a quantized model compute in float, by the damage and the time that are measured.

There is one rule. Of the choices that keep the model close to the float one, take the fastest. If that is still slower
than the float model, every layer computes in float, and only the weights are stored as integers.

Some words that are used throughout:

- The divergence is how far the quantized model's outputs are from the float model's. It is measured.
- The damage is the divergence that rounding one tensor or one weight would cause by itself. It is estimated.
- Factors even out a tensor's channels: each channel is divided by its own factor before it is rounded. That lowers the
  damage, but may cost a multiplication. A group is a set of tensors that share their factors.
- To widen is to move layers from integers to float.
- The placement is the model's plan of where activations are rounded. Its "quantizers" describes each activation's
  quantizer, by that module's path, and its "inputs" maps each layer to the path of its input's quantizer.
- The file is the exported model.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress

import numpy as np
from torch import nn

from paring.algorithms.widening import Choice, Network, fastest_within
from paring.calibration.damage import Damage, HeldOut
from paring.calibration.equalisation import costs_time
from paring.errors import first_line, warn
from paring.graph.calls import copy_of
from paring.graph.inputs import Inputs
from paring.layers.compressed import compressed_layers, layer_at
from paring.layers.grids import remove_quantizers
from paring.layers.placement import placement_of, quantizers_needed
from paring.layers.recipe import FactorGroup, recipe_of, runtime_of
from paring.layers.watching import output_shapes
from paring.plugins.registry import TARGETS
from paring.targets.clock import Clock, LayerTimes
from paring.targets.kernels import Kernel, kernels_of

_NOISE_MS = 0.02  # a smaller difference in time decides nothing, so that a tiny network's file is always the same
_LEAST_SAVING = 0.03  # a model that is accurate enough is calibrated again only to save this share of its time
_CLEARLY_FASTER = 0.7  # if single kernels predict under this share of the float time, no whole file is timed
# If in one forward pass the convs write fewer values than the first number, and all layers fewer than the second,
# then integers cannot be slower by as much as _NOISE_MS, so nothing is timed.
_FEWEST_CONV_VALUES = 3_000
_FEWEST_VALUES = 100_000
_AIMED_SHARE = 0.8  # aim at this share of the allowed divergence, since the damage is estimated from few samples
_MOST_ROUNDS = 3  # of choosing, calibrating again and measuring
_EIGHTH_BIT_SHARE = 0.75  # an eighth bit removes this share of a weight's rounding noise
# A float weight has three bytes more than an 8-bit one. Reading them takes as long as this many MACs, on a core that
# reads 10 GB/s and does 100 GMAC/s.
_MACS_PER_WEIGHT = 30
Kernels = dict[str, list[Kernel]]
"""For each layer's name, the kernel of each of its calls. A `Kernel` has the sizes of one conv or matrix product."""


@dataclass(frozen=True)
class Widening:
    """Lists the exceptions to the default, which is to run every layer on integers, with factors wherever they help."""

    in_float: Sequence[str] = ()
    """The layers that compute in float."""
    without_factors: Sequence[str] = ()
    """The groups whose factors are not worth their time. Each group is named by the path of its first quantizer."""


@dataclass
class Precision:
    """Chooses each layer's precision in a calibrated `model`.

    `requantize(widening)` quantizes and calibrates the model again, starting from its float weights.
    """

    model: nn.Module
    batch: Inputs
    """The inputs that the file is timed on."""
    unpinned: Collection[str]
    """The layers whose precision the user has left open."""
    requantize: Callable[[Widening], None]
    clock: Clock | None
    """Times the layers. It is None for a target that cannot be timed here, and MACs then stand for time."""
    held_out: HeldOut | None
    """Measures the divergence from the float model. It is None if training follows, since that mends the damage."""
    most_divergence: float
    """The largest divergence that is allowed."""
    widening: Widening = Widening()  # the choice that the model is quantized with; at first, all is on integers

    def settle(self) -> float:
        """Choose the precision, change the model to it, and return its divergence from the float model."""
        divergence = self._divergence()
        is_too_far = divergence > self.most_divergence
        if self.movable_layers and (is_too_far or self._may_be_slower(sum(self.times.on_integers.values()))):
            return self._widen(divergence)
        return divergence

    def _divergence(self) -> float:
        """Measure the divergence of the model as it is. Without `held_out` it counts as 0, so only time decides."""
        return 0.0 if self.held_out is None else self.held_out.distance()

    @property
    def _expands_weights(self) -> bool:
        """Return whether a layer that computes in float still stores its weight as integers."""
        return TARGETS[runtime_of(self.model)].expands_weights

    @cached_property
    def kernels(self) -> Kernels:
        return kernels_of(self.model, self.batch)

    @cached_property
    def movable_layers(self) -> Kernels:
        """Return the layers that now run on integers but may be moved to float, in the order in which they run."""
        inputs = placement_of(self.model)["inputs"]  # has the layers whose input is quantized
        return {
            name: self.kernels[name]
            for name in recipe_of(self.model)["layers"]
            if name in inputs and name in self.unpinned and self.kernels.get(name)
        }

    @cached_property
    def _is_timed(self) -> bool:
        """Return whether there is a clock, and the layers are large enough for their times to matter."""
        calls = list(chain(*self.movable_layers.values()))
        written_by_convs = sum(kernel.written for kernel in calls if kernel.window)  # only a conv has a window
        is_tiny = written_by_convs < _FEWEST_CONV_VALUES and sum(kernel.written for kernel in calls) < _FEWEST_VALUES
        return self.clock is not None and not is_tiny

    @cached_property
    def times(self) -> LayerTimes:
        """Return each layer's time on integers and in float.

        If the layers are not timed, a layer's MACs stand for its time in float, and half of them for that on integers.
        Without a clock, the time to read a float weight counts too. Otherwise a layer with many weights but little
        arithmetic would be the first to be moved to float.
        """
        if self.clock is None or not self._is_timed:
            macs = {name: float(sum(kernel.macs for kernel in calls)) for name, calls in self.movable_layers.items()}
            in_float = dict(macs)
            if self.clock is None:
                for name in macs:
                    in_float[name] += _MACS_PER_WEIGHT * layer_at(self.model, name).raw_weight.numel()
            return LayerTimes({name: count / 2 for name, count in macs.items()}, in_float)
        specs = placement_of(self.model)["quantizers"]
        # These are the activation functions that follow a layer and add to its time.
        activations = {
            _owner_of(path): spec["function"]
            for path, spec in specs.items()
            if spec.get("function") in ("silu", "hardswish")
        }
        return self.clock.layers(self.movable_layers, activations)

    def _may_be_slower(self, predicted_time: float) -> bool:
        """Return whether the layers are timed, and `predicted_time` is not clearly below the float model's."""
        return self._is_timed and predicted_time >= _CLEARLY_FASTER * sum(self.times.in_float.values())

    def _widen(self, divergence: float) -> float:
        """Move layers to float until the model is accurate and fast enough, and return the divergence that is left.

        The given `divergence` was measured with every layer on integers.
        """
        # Factors that cost no time are always kept, so the search covers only the other groups.
        groups = [group for group in placement_of(self.model).get("factor_groups", ()) if costs_time(self.model, group)]
        damage: Damage = defaultdict(float) if self.held_out is None else self.held_out.damage()
        network = self._network(groups, damage)
        none_in_float = np.zeros(len(self.movable_layers), bool)
        # `current` is always the choice that the model is quantized with at present.
        current = network.choice(none_in_float, with_factors=np.ones(len(groups), bool))
        # The search starts without factors and adds those that pay. If damage is not measured, all factors stay.
        start = current
        if self.held_out is not None:
            start = network.choice(none_in_float, with_factors=np.zeros(len(groups), bool))
        all_weight_damage = sum(damage[layer] for layer in compressed_layers(self.model).values())
        # No choice removes this part of the damage, which includes the rounding of 8-bit weights.
        unavoidable = all_weight_damage - float(network.weight_damage.sum())

        def apply(choice: Choice) -> float:
            """Quantize the model as `choice` says, and return its measured divergence."""
            in_float = list(compress(self.movable_layers, choice.in_float))
            without_factors = [group["quantizers"][0] for group in compress(groups, ~choice.with_factors)]
            self.widening = Widening(in_float, without_factors)
            self.requantize(self.widening)
            return self._divergence()

        last_accurate = None  # the last choice whose measured divergence was within the limit
        for _ in range(_MOST_ROUNDS):
            # Convert the allowed divergence to estimated damage, by the ratio of the two for the present choice.
            # The 1e-30 guards against a damage or a divergence of zero.
            aimed_divergence = _AIMED_SHARE * self.most_divergence
            total_damage = current.damage + unavoidable + 1e-30
            allowed_damage = aimed_divergence * total_damage / max(divergence, 1e-30) - unavoidable
            best = fastest_within(network, start, allowed_damage)
            saves_little = current.time - best.time < max(_LEAST_SAVING * current.time, _NOISE_MS)
            if divergence <= self.most_divergence and saves_little:
                break
            if best.in_float.all() and not self._expands_weights:  # that would leave nothing quantized
                break
            current = best
            divergence = apply(best)
            if divergence <= self.most_divergence:
                last_accurate = current
            # An accurate choice ends the search, unless float layers have float weights, and so make the file larger.
            # Further rounds then see whether fewer such layers would do.
            if current.in_float.all() or (last_accurate is current and self._expands_weights):
                break
        if last_accurate is not None and divergence > self.most_divergence:  # a later round has gone too far
            current = last_accurate
            divergence = apply(current)
        if not current.in_float.all() and self._may_be_slower(current.time) and self._measures_slower():
            all_in_float = np.ones(len(self.movable_layers), bool)
            divergence = apply(network.choice(all_in_float, start.with_factors))
        return divergence

    def _network(self, groups: Sequence[FactorGroup], damage: Damage) -> Network:
        """Return the times and damages of the layers, the tensors and the factor groups, as the solver takes them.

        Each tensor is named by the path of the quantizer that rounds it.
        """
        model = self.model
        layers = self.movable_layers
        times = self.times
        placement = placement_of(model)
        sizes = _values_per_quantizer(model, self.batch)
        needed = quantizers_needed(model)  # for each layer, the quantizers that it needs to run on integers
        # A tensor stays rounded in any case if a layer that cannot be moved to float needs that.
        always_rounded = {path for name, paths in needed.items() if name not in layers for path in paths}
        optional_quantizers = [path for path in placement["quantizers"] if path not in always_rounded]

        def touched_by(name: str) -> list[str]:
            """Return the quantizers of the tensors that the layer reads and writes."""
            # Of the quantizers that the layer holds, only those no larger than the layer's output count as written.
            written = [
                path
                for path in optional_quantizers
                if _owner_of(path) == name and sizes[path] <= layers[name][0].written
            ]
            return [placement["inputs"][name], *written]

        def multiplied(group: FactorGroup) -> int:
            """Return how many values must be multiplied for the group's factors.

            Three kinds of quantizer multiply: those that compute an activation function, those that divide their input
            by the factors, and those that restore their result for an operator in float.
            """
            with_function = [path for path in group["quantizers"] if "function" in placement["quantizers"][path]]
            return sum(sizes[path] for path in (*with_function, *group["dividing"], *group["restoring"]))

        def matrix(rows: Sequence[Collection[str]]) -> np.ndarray:
            """Return a [rows, optional quantizers] array of whether each of the `rows` lists each quantizer."""
            flags = [path in row for row in rows for path in optional_quantizers]
            return np.array(flags, bool).reshape(len(rows), len(optional_quantizers))  # rows may be empty

        weight_bits = recipe_of(model)["quant"]["weights"]
        # `removed_share` is the share of each weight's damage that moving its layer to float removes.
        if self._expands_weights:  # the weight is still rounded, but gets 8 bits if it had fewer
            removed_share = [_EIGHTH_BIT_SHARE if weight_bits[name] < 8 else 0.0 for name in layers]
        else:  # the weight is not rounded at all
            removed_share = [1.0] * len(layers)
        return Network(
            rounds=matrix([needed[name] for name in layers]),
            touches=matrix([touched_by(name) for name in layers]),
            members=matrix([group["quantizers"] for group in groups]),
            integer_time=np.array([times.on_integers[name] for name in layers]),
            float_time=np.array([times.in_float[name] for name in layers]),
            conversion_time=times.conversion * np.array([sizes[path] for path in optional_quantizers]),
            factor_time=times.multiplication * np.array([multiplied(group) for group in groups]),
            tensor_damage=np.array([damage[model.get_submodule(path)] for path in optional_quantizers]),
            factor_gain=np.array([model.get_submodule(group["quantizers"][0]).factor_gain for group in groups]),
            weight_damage=np.array([damage[model.get_submodule(name)] for name in layers]) * removed_share,
        )

    def _measures_slower(self) -> bool:
        """Time the whole file, and return whether it is slower than the float one. Kernel times miss some costs."""
        assert self.clock is not None
        float_model = copy_of(self.model)
        remove_quantizers(float_model)
        cache_key = [repr(float_model), self.kernels, self.widening]  # the clock stores the timing under it
        try:
            quantized_ms, float_ms = self.clock.files([self.model, float_model], self.batch, cache_key)
        except Exception as error:  # the forward is the user's code, and the real export has another way to trace it
            warn(
                f"the file may be slower than float, since timing it failed: {first_line(error)}. "
                "Set quant.float_layers to choose."
            )
            return False
        return quantized_ms > float_ms + _NOISE_MS


def _owner_of(path: str) -> str:
    """Return the name of the layer that holds this quantizer. That layer is the last one to run before it.

    A quantizer's path is the layer's name, then `.activations.`, and then the quantizer's own name.
    """
    return path.rpartition("activations.")[0].removesuffix(".")


def _values_per_quantizer(model: nn.Module, batch: Inputs) -> dict[str, int]:
    """Return how many values pass through each activation's quantizer in one call."""
    sizes = dict.fromkeys(placement_of(model)["quantizers"], 0)
    paths = {model.get_submodule(path): path for path in sizes}
    for quantizer, shape in output_shapes(model, batch, paths):
        sizes[paths[quantizer]] += shape.numel()
    return sizes
