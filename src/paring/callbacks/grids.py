"""What the quantization methods share: when quantizers are added and calibrated.

A model's "recipe" is its record of how it is compressed, and a "target" is the runtime that it is made for. A layer is
"pinned" if the user has set its bits. A layer's "bits" are two numbers: those of its weight, and those of its input.

To "widen" a layer is to leave it in float. A kernel "saturates" if its sums of products overflow 16 bits, which
8-bit weights can cause on some x86 processors.
"""

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from typing import TypeVar

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from paring.algorithms import budgets
from paring.calibration.damage import HeldOut
from paring.calibration.ranges import calibrate
from paring.calibration.scans.probes import probes_for
from paring.calibration.scans.scanner import Scanner
from paring.callbacks.base import CompressionCallback
from paring.callbacks.context import Context
from paring.callbacks.options import Grids
from paring.callbacks.order import Stage
from paring.callbacks.precision import Precision, Widening
from paring.callbacks.scans import table_for
from paring.errors import ParingError, ParingWarning, warn
from paring.graph.axes import of_size
from paring.graph.calls import copy_of
from paring.graph.weights import TABLES
from paring.layers.adoption import make_compressible
from paring.layers.compressed import NamedLayers, compressed_layers, layer_at
from paring.layers.folds import fold_bn
from paring.layers.grids import (
    LayerWidths,
    layer_bits,
    never_saturates,
    quantizable_layers,
    quantize,
    quantizers_of,
    remove_quantizers,
)
from paring.layers.placement import placement_of
from paring.layers.quantizers.dynamic import DynamicQuantizer
from paring.layers.recipe import Bits, format_of, note_skipped, recipe_of, runtime_of
from paring.layers.selection import per_layer
from paring.layers.sync import averaged_tensors, blend
from paring.plugins.registry import TARGETS
from paring.system.seeding import kept_generators
from paring.targets.backend import backend_of

Grid = TypeVar("Grid", bound=Grids)  # the class of a quantization method's options
_SAFE_BITS = 7  # with weights of this many bits, no x86 kernel saturates
_SCANNED_BITS = (2, 3, 4, 5, 6, 8, 12)  # a size budget chooses from these and `weight_bits`, up to `weight_bits`
_QUANTIZE_KEYWORDS = ("weight_bits", "activation_bits", "weight_quantize_type", "activation_quantize_type", "exclude",
                      "moving_rate", "quantizable_layer_type", "placement", "runtime", "activation_grid",
                      "group_size", "symmetric", "smoothing", "format")  # fmt: skip


def _as_share(budget: float, sizes: budgets.Sizes) -> float:
    """Return a size budget as a share of the bytes that weights of these sizes take in float32.

    A budget up to 1 is such a share already, and a larger one is a number of bytes.
    """
    return budget if budget <= 1 else budget / (4 * sum(sizes.values()))


class Quantization(CompressionCallback[Grid]):
    """Adds the quantizers and calibrates them, before training."""

    stage = Stage.QUANTIZE

    def attach(self, model: nn.Module, context: Context) -> None:
        super().attach(model, context)
        context.number_format = self._quantize_for_timing  # for the methods that time a model as it will be shipped

    def _quantize_for_timing(self, model: nn.Module) -> None:
        """Fold the batch norms of `model`, which is a copy, then quantize and roughly calibrate it for timing."""
        fold_bn(model, example_input=self.context.example)
        self._quantize(model, planned={}, widened=self._widened_by_task(model))
        calibrate(model, [self.context.example])

    def _widened_by_task(self, model: nn.Module) -> list[str]:
        """Return the layers that compute in float from the start, since the task knows that integers gain nothing."""
        wanted = set(self.context.float_input_layers(model))
        if not wanted or not self.may_widen():
            return []
        make_compressible(model, self.context.example)
        wanted -= self._pinned(model, "activation_bits") | self._pinned(model, "weight_bits")
        return [name for name in self._layers_to_quantize(model) if name in wanted]

    def _pinned(self, model: nn.Module, key: str) -> set[str]:
        """Return the layers for which `quant.overrides` sets `key`, which is `weight_bits` or `activation_bits`."""
        overrides = {glob: entry for glob, entry in (self.options.overrides or {}).items() if key in entry}
        return set(per_layer(model, overrides, "quant.overrides"))  # `per_layer` expands the globs to layers' names

    def _layers_to_quantize(self, model: nn.Module) -> NamedLayers:
        """Return the layers to quantize, in the order in which they run."""
        options = self.options
        return quantizable_layers(model, options.exclude, options.quantizable_layer_type, options.runtime)

    def _first_layers(self, model: nn.Module, count: int | None) -> list[str]:
        """Return the first `count` of the layers to quantize. None stands for no layers."""
        return list(self._layers_to_quantize(model))[:count] if count else []

    def _layer_bits(self, model: nn.Module, in_float: Collection[str], planned: Bits) -> LayerWidths:
        """Return the bits of every layer's weight and input.

        They come from the options, except that `planned` sets the bits of some weights, and that the inputs of the
        layers `in_float` are not rounded. With the option `mixed`, which lets the precision vary between layers, a
        7-bit weight gets 8 bits wherever no kernel can saturate.
        """
        options = self.options
        bits = layer_bits(model, options.weight_bits, options.activation_bits, options.overrides or {})
        for name, width in planned.items():
            bits[name]["weight_bits"] = width
        for name in in_float:
            bits[name]["activation_bits"] = None  # not rounded
        if options.mixed and options.weight_bits == _SAFE_BITS and options.size_budget is None:
            layers = make_compressible(model)
            for name in bits.keys() - self._pinned(model, "weight_bits"):
                # A tied layer shares its weight with another, whose kernel may saturate.
                if name in in_float or (never_saturates(layers[name]) and layers[name].tied_to is None):
                    bits[name]["weight_bits"] = 8
        return bits

    def _quantize(self, model: nn.Module, planned: Bits, widened: Sequence[str] = ()) -> None:
        """Add the quantizers. The first `float_layers` and the layers `widened` stay float, and are noted as such.

        `planned` has the weight bits that a size budget has chosen, and is empty without a budget.
        """
        make_compressible(model, self.context.example)
        first = self._first_layers(model, self.options.float_layers)
        keywords = self.keywords(*_QUANTIZE_KEYWORDS)
        in_float = [*first, *widened]
        # Usually a layer that computes in float still stores its weight as integers, and only its input is not rounded.
        # If the target cannot expand such a weight to floats, the layer is excluded from quantization altogether.
        if not TARGETS[self.options.runtime].expands_weights:
            keywords["exclude"] = [*self.options.exclude, *in_float]
            in_float = []
        bits = self._layer_bits(model, in_float, planned)
        quantize(model, example_input=self.context.example, overrides=bits, **keywords)
        recipe = recipe_of(model)
        entry = recipe["quant"]
        # `quantize` has noted the float layers as excluded, if they were. Those notes make way for the true reasons.
        for note in list(recipe.get("skipped", ())):
            if note["method"] == "quant" and note["name"] in (*first, *widened):
                recipe["skipped"].remove(note)
        for name in first:
            note_skipped(model, name, "quant", f"its input stays float: it is one of quant.float_layers={len(first)}")
        for name in widened:
            note_skipped(model, name, "quant", "it computes in float, since integers there cost accuracy or time")
        if first:
            entry["float_layers"] = len(first)
        if widened:
            entry["widened"] = list(widened)

    def may_widen(self) -> bool:
        """Return whether measurements may choose the layers that compute in float.

        The user must have left that open, and the format must be the usual 8-bit one.
        """
        options = self.options
        is_8_bit = options.activation_bits == 8 and options.weight_bits in (_SAFE_BITS, 8) and options.symmetric
        is_open = options.mixed and options.float_layers is None and options.size_budget is None
        return is_open and is_8_bit and not options.group_size and options.placement == "auto"

    def choose_precision(
        self, fit: Callable[[], None], held_out: HeldOut | None = None, most_divergence: float = math.inf
    ) -> float:
        """Calibrate, move layers to float where measurements show that it pays, and return the divergence left.

        `fit` calibrates the model. It is called once at the start, and again each time that the quantizers are
        replaced. The divergence from the float model is measured on the inputs `held_out`, and should not exceed
        `most_divergence`.
        """
        model = self.model
        if not self.may_widen():
            fit()
            return 0.0 if held_out is None else held_out.distance()

        widened_earlier = recipe_of(model)["quant"].get("widened", [])
        tensors = averaged_tensors(model)
        unrounded = deepcopy(tensors)  # the parameters and the norms' statistics, before `fit` changes them
        fit()

        def requantize(widening: Widening) -> None:
            """Quantize and calibrate again from the float weights, with the exceptions that `widening` lists."""
            remove_quantizers(model)
            blend(unrounded, tensors, decay=0)  # copies the unrounded weights back into the model
            # The warnings are ignored, since the first quantization has given them already.
            with warnings.catch_warnings(action="ignore", category=ParingWarning):
                self._quantize(model, planned={}, widened=[*widened_earlier, *widening.in_float])
            # A group's tensors share a scaling factor for each channel. A "declined" group goes without its factors.
            for group in placement_of(model).get("factor_groups", ()):
                if group["quantizers"][0] in widening.without_factors:  # a group is named by its first quantizer
                    group["declined"] = True
            fit()

        pinned = self._pinned(model, "activation_bits") | self._pinned(model, "weight_bits")
        unpinned = self._layers_to_quantize(model).keys() - pinned
        # The clock times kernels in the target runtime, on a batch of the size that the user will run.
        clock = backend_of(TARGETS[self.options.runtime]).clock(self.options.latency_threads, self.context.scratch)
        batch = of_size(model, self.context.example, self.options.latency_batch)
        # `settle` makes the choice, and calls `requantize` to apply it. The random generators are restored afterwards.
        with kept_generators():
            return Precision(model, batch, unpinned, requantize, clock, held_out, most_divergence).settle()

    def _copy_with_8_bit_weights(self, names: Collection[str]) -> nn.Module:
        """Return a quantized and roughly calibrated copy of the model, in which these layers have 8-bit weights."""
        bits = self._layer_bits(self.model, in_float=(), planned=dict.fromkeys(names, 8))
        trial = copy_of(self.model)
        quantize(trial, example_input=self.context.example, overrides=bits, **self.keywords(*_QUANTIZE_KEYWORDS))
        calibrate(trial, [self.context.example])
        return trial

    def _bits_within(self, curves: budgets.Curves, sizes: budgets.Sizes, budget: float) -> Bits:
        """Return each layer's weight bits, so that `budget` is met.

        A budget up to 1 is a share of the float size, and a larger one is a number of bytes. It limits the whole file
        on disk if the context can work out that size, and otherwise the weights alone. `curves` say what each layer
        loses at each number of bits, and `sizes` has each layer's number of weights.
        """
        float_bytes = 4 * sum(sizes.values())
        if self.context.weight_bytes is not None:
            bytes_left = self.context.weight_bytes(self._copy_with_8_bit_weights(sizes), sizes, budget)
            densities = {}
            if TARGETS[self.options.runtime].packs_zeros:  # its files store a pruned weight without the zeros
                layers = compressed_layers(self.model).items()
                densities = {name: float(layer.mask.float().mean()) for name, layer in layers if layer.mask is not None}
            try:
                return budgets.bits_for_size(curves, sizes, bytes_left / float_bytes, densities)
            except ParingError:
                message = (
                    f"quant.size_budget={budget:g} is out of reach on disk: it leaves {max(bytes_left, 0):,.0f} bytes "
                    f"for {float_bytes // 4:,} weights, beside the graph, the scales and the biases"
                )
                if budget > 1:
                    raise ParingError(message) from None
                warn(f"{message}. It is applied to the weights alone.")
        return budgets.bits_for_size(curves, sizes, _as_share(budget, sizes))

    def _budgeted_bits(self, budget: float) -> Bits:
        """Scan each layer's sensitivity to its weight bits, and return the bits that meet `budget`."""
        model = self.model
        context = self.context
        layers = make_compressible(model, context.example)
        to_quantize = self._layers_to_quantize(model)
        bits = self._layer_bits(model, in_float=(), planned={})
        scanner = Scanner(model, context.validation_batches(self.options.validation_samples), task=context.task)
        sizes = {name: layer.raw_weight.numel() for name, layer in to_quantize.items() if name in scanner.names}
        most_bits = self.options.weight_bits
        probes = probes_for("bits", [width for width in (*_SCANNED_BITS, most_bits) if width <= most_bits])
        # Score the model with each layer in turn rounded to each of those bits. No saved table is `given`.
        table = table_for(scanner, probes, context, given=None, names=sizes, suffix="_bits")
        # A layer's curve is two arrays: the bits that it may get, and the divergence per weight that each causes.
        curves = budgets.curves_of(table, "divergence", sizes)
        for name in self._pinned(model, "weight_bits") & curves.keys():  # a curve of one point leaves no choice
            curves[name] = np.array([bits[name]["weight_bits"]], float), np.zeros(1)
        planned = self._bits_within(curves, sizes, budget)
        context.report(
            "plan_bits", {"unit": "weight bits", "layers": planned, "overall": budgets.weighted_mean(planned, sizes)}
        )
        # Layers that share a weight all get the bits that were planned for it.
        by_parameter = {layers[name].parameter: width for name, width in planned.items()}
        return {
            name: by_parameter[layer.parameter] for name, layer in layers.items() if layer.parameter in by_parameter
        }

    def _has_weight_bits(self, bits: LayerWidths) -> bool:
        """Return whether the model's weights have these `bits`. With a size budget, return whether they meet it."""
        widths = recipe_of(self.model)["quant"]["weights"]
        if self.options.size_budget is None:
            return all(bits[name]["weight_bits"] == width for name, width in widths.items())
        sizes = {name: layer_at(self.model, name).raw_weight.numel() for name in widths}
        # Compare the mean bits of a weight with the budget's share of a float's 32 bits.
        return budgets.weighted_mean(widths, sizes) <= 32 * _as_share(self.options.size_budget, sizes) + 1e-9

    def _has_activation_bits(self, bits: LayerWidths, chosen: Collection[str], in_float: Collection[str]) -> bool:
        """Return whether each layer whose input is rounded, or could be, has the activation bits that `bits` gives.

        `chosen` are the layers to quantize. The layers `in_float` are not checked.
        """
        for name, layer in make_compressible(self.model).items():
            if bits[name]["activation_bits"] is None and isinstance(layer.input_quantizer, DynamicQuantizer):
                continue  # the runtime rounds this input, even if the options ask for it to stay float
            present_bits = None if layer.input_quantizer is None else layer.input_quantizer.bits
            # An exposed layer's weight is read without calling it, and a table (an embedding) takes integers.
            could_round = name in chosen and not layer.exposed and not isinstance(layer, TABLES)
            is_checked = (present_bits is not None or could_round) and name not in in_float
            if is_checked and bits[name]["activation_bits"] != present_bits:
                return False
        return True

    def _differences(self) -> list[str]:
        """Return the settings in which the model's quantizers differ from those that this callback would add."""
        model = self.model
        asked = self.options
        recorded = recipe_of(model)["quant"]
        plan = recorded["plan"]  # where the activation quantizers are
        chosen = self._layers_to_quantize(model)
        float_layers = recorded.get("float_layers", 0)
        first = self._first_layers(model, float_layers if asked.float_layers is None else asked.float_layers)
        widened = recorded.get("widened", []) if self.may_widen() else []
        bits = self._layer_bits(model, first + widened, planned={})
        # The placement is not stored, but only `placement=auto` writes the key "opened".
        placement = "auto" if "opened" in plan else "tensors"
        # Only a tensor that may be negative shows whether zero points were asked for.
        signed = [spec for spec in plan["quantizers"].values() if spec["sign"] != "unsigned"]
        grids = {"asymmetric" if spec.get("asymmetric") else "symmetric" for spec in signed}
        agreement = {
            "the layers": chosen.keys() == recorded["weights"].keys() | {*first, *widened},
            "weight_bits": self._has_weight_bits(bits),
            "activation_bits": self._has_activation_bits(bits, chosen, first + widened),
            "float_layers": len(first) == float_layers,
            "weight_quantize_type": asked.weight_quantize_type == recorded["weight_type"],
            "activation_quantize_type": asked.activation_quantize_type == recorded["activation_type"],
            "moving_rate": asked.moving_rate == recorded["moving_rate"],
            # If only layers' inputs are rounded, the plan has no tensors, and does not show the placement.
            "placement": not plan["tensors"] or asked.placement == placement,
            "runtime": asked.runtime == runtime_of(model),
            "format": asked.format == format_of(model),
            "group_size": asked.group_size == recorded.get("group_size"),
            "symmetric": asked.symmetric == recorded.get("symmetric", True),
            "activation_grid": asked.activation_grid == "auto" or grids <= {asked.activation_grid},
        }
        return [name for name, agrees in agreement.items() if not agrees]

    def explains_model(self) -> bool:
        return not self._differences()

    def add_quantizers(self) -> None:
        """Add the quantizers. A model that already has some keeps them, or is refused if their settings differ."""
        if "quant" in recipe_of(self.model):
            if differing := self._differences():
                raise ParingError(
                    f"this model is quantized already, with other settings than {type(self).__name__}'s for: "
                    f"{', '.join(differing)}. Use its own, or start from its plain weights (export_safetensors)."
                )
            return
        budget = self.options.size_budget
        planned = {} if budget is None else self._budgeted_bits(budget)
        self._quantize(self.model, planned, widened=self._widened_by_task(self.model))

    def calibrate(self) -> None:
        """Set every range from the calibration inputs."""
        calibrate(
            self.model,
            self.context.inputs,
            method=self.options.calibration,
            percentile=self.options.percentile,
            averaged=self.context.trains,
        )

    def apply(self) -> None:
        came_quantized = "quant" in recipe_of(self.model)
        self.add_quantizers()
        if came_quantized:  # its layers' precisions have been chosen already
            self.calibrate()
        else:
            self.choose_precision(self.calibrate)


class LateQuantization(Quantization[Grid]):
    """Adds quantizers that pass values through until `finish` has fitted them."""

    def apply(self) -> None:
        self.add_quantizers()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Refuse to evaluate a checkpoint that was saved before `finish` calibrated the quantizers.
        if trainer.state.fn != "fit" and not all(quantizer.calibrated for quantizer in quantizers_of(self.model)):
            raise ParingError("this checkpoint is float, since PTQ acts when fit ends; save one after fit")

    on_validation_start = on_predict_start = on_test_start
