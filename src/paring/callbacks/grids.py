"""What the quantization methods share: when quantizers are added and calibrated."""

import math
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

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
from paring.errors import ParingError, ParingWarning
from paring.graph.axes import of_size
from paring.graph.calls import copy_of
from paring.graph.weights import TABLES
from paring.layers.adoption import adopt
from paring.layers.compressed import CompressedLayer
from paring.layers.folds import fold_bn
from paring.layers.grids import (
    layer_bits,
    never_saturates,
    quantizable_layers,
    quantize,
    quantizers_of,
    remove_quantizers,
)
from paring.layers.recipe import note_skipped, recipe_of
from paring.layers.selection import per_layer
from paring.layers.sync import averaged_tensors, blend
from paring.plugins.registry import TARGETS
from paring.system.seeding import kept_generators
from paring.targets.backend import backend_of

Grid = TypeVar("Grid", bound=Grids)
_SAFE_BITS = 7  # of a weight, with which no x86 kernel saturates
_QUANTIZE_KEYWORDS = ("weight_bits", "activation_bits", "weight_quantize_type", "activation_quantize_type", "exclude",
                      "moving_rate", "quantizable_layer_type", "overrides", "placement", "runtime", "activation_grid",
                      "group_size", "symmetric", "smoothing", "format")  # fmt: skip


class Quantization(CompressionCallback[Grid]):
    """Adds the quantizers and calibrates them, before training."""

    stage = Stage.QUANTIZE

    def attach(self, model: nn.Module, context: Context) -> None:
        super().attach(model, context)
        context.number_format = self._in_number_format

    def _in_number_format(self, model: nn.Module) -> None:
        fold_bn(model, example_input=self.context.example)
        self._quantize(model, self.options.overrides or {}, Widening())
        calibrate(model, [self.context.example])

    def _pinned(self, model: nn.Module, key: str) -> Collection[str]:
        """Return the layers for which `quant.overrides` sets this key."""
        given = {glob: entry for glob, entry in (self.options.overrides or {}).items() if key in entry}
        return per_layer(model, given, "quant.overrides").keys()

    def _first_layers(self, model: nn.Module, count: int | None) -> list[str]:
        return self._in_order(model)[:count] if count else []

    def _layer_bits(self, model: nn.Module, overrides: Mapping[str, Any], in_float: Collection[str]) -> dict[str, Any]:
        """Return every layer's widths. With `mixed`, a weight has 8 bits wherever no kernel can saturate with them."""
        options = self.options
        bits = layer_bits(model, options.weight_bits, options.activation_bits, overrides)
        for name in in_float:
            bits[name]["activation_bits"] = None
        if options.mixed and options.weight_bits == _SAFE_BITS and options.size_budget is None:
            layers, pinned = adopt(model), self._pinned(model, "weight_bits")
            for name in bits.keys() - pinned:
                if name in in_float or (never_saturates(layers[name]) and layers[name].twin is None):
                    bits[name]["weight_bits"] = 8
        return bits

    def _quantize(self, model: nn.Module, overrides: Mapping[str, Any], widening: Widening) -> None:
        adopt(model, self.context.example)
        first, widened = self._first_layers(model, self.options.float_layers), list(widening.in_float)
        keywords: dict[str, Any] = self.keywords(*_QUANTIZE_KEYWORDS)
        if TARGETS[self.options.runtime].zero_points:
            keywords["overrides"] = self._layer_bits(model, overrides, [*first, *widened])
        else:  # such a runtime has no float layer with integer weights
            keywords["overrides"] = self._layer_bits(model, overrides, first)
            keywords["exclude"] = [*self.options.exclude, *widened]
        quantize(model, example_input=self.context.example, **keywords)
        entry = recipe_of(model)["quant"]
        for name in first:
            note_skipped(model, name, "quant", f"its input stays float: it is one of quant.float_layers={len(first)}")
        for name in widened:
            note_skipped(model, name, "quant", "it computes in float, since integers there cost accuracy or time")
        if first:
            entry["float_layers"] = len(first)
        if widened:
            entry["widened"] = widened
        for group in entry["plan"].get("factor_groups", ()):
            if group["quantizers"][0] in widening.without_factors:
                group["declined"] = True

    def _in_order(self, model: nn.Module) -> list[str]:
        options = self.options
        adopt(model, self.context.example)
        chosen = quantizable_layers(model, options.exclude, options.quantizable_layer_type, options.runtime)
        return [name for name in recipe_of(model)["layers"] if name in chosen]

    def may_widen(self) -> bool:
        """Return whether the user has left it open which layers compute in float."""
        options = self.options
        usual = options.activation_bits == 8 and options.weight_bits in (_SAFE_BITS, 8) and options.symmetric
        is_open = options.mixed and options.float_layers is None and options.size_budget is None
        return is_open and usual and not options.group_size and options.placement == "auto"

    def choose_precision(
        self, fit: Callable[[], None], held_out: HeldOut | None = None, most: float = math.inf
    ) -> float:
        """Calibrate, leave layers in float where that is measured to pay, and return the divergence that is left.

        `fit` calibrates the model. It is called here, and again whenever the model has got other quantizers.
        """
        model, options, context = self.model, self.options, self.context
        if not self.may_widen():
            fit()
            return 0.0 if held_out is None else held_out.distance()

        earlier, tensors = recipe_of(model)["quant"].get("widened", []), averaged_tensors(model)
        unrounded = {name: tensor.clone() for name, tensor in tensors.items()}
        fit()

        def requantize(widening: Widening) -> None:
            widening = replace(widening, in_float=[*earlier, *widening.in_float])
            remove_quantizers(model)
            blend(unrounded, tensors, 0)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ParingWarning)  # which the first quantization has given
                self._quantize(model, options.overrides or {}, widening)
            fit()

        pinned = {*self._pinned(model, "activation_bits"), *self._pinned(model, "weight_bits")}
        free = [name for name in self._in_order(model) if name not in pinned]
        clock = backend_of(TARGETS[options.runtime]).clock(options.latency_threads, context.scratch)
        batch = of_size(model, context.example, options.latency_batch)
        with kept_generators():
            return Precision(model, batch, free, requantize, clock, held_out, most).settle()

    def _wanted(self) -> tuple[dict[str, CompressedLayer], dict[str, dict[str, int]]]:
        """The layers to quantize, and the bits of every layer."""
        model, options = self.model, self.options
        chosen = quantizable_layers(model, options.exclude, options.quantizable_layer_type, options.runtime)
        overrides: Any = options.overrides or {}
        return chosen, layer_bits(model, options.weight_bits, options.activation_bits, overrides)

    def _widths(self, curves: Mapping[str, budgets.Curve], sizes: Mapping[str, int], budget: float) -> dict[str, int]:
        """For the bytes on disk where the context can tell them, or else for the weights' share of float's size."""
        whole, layers = 4 * sum(sizes.values()), adopt(self.model)
        if self.context.weight_bytes is not None:
            bits: Any = self._wanted()[1]
            options = self.keywords(*_QUANTIZE_KEYWORDS)
            options["overrides"] = {
                n: {**entry, "weight_bits": 8} if n in sizes else entry for n, entry in bits.items()
            }
            quantize(trial := copy_of(self.model), example_input=self.context.example, **options)
            calibrate(trial, [self.context.example])
            left = self.context.weight_bytes(trial, sizes, budget)
            masks = {name: layers[name].mask for name in sizes}
            densities = {name: float(mask.float().mean()) for name, mask in masks.items() if mask is not None}
            try:
                return budgets.bits_for_size(
                    curves, sizes, left / whole, densities if TARGETS[self.options.runtime].packs_zeros else {}
                )
            except ParingError:
                message = (
                    f"quant.size_budget={budget:g} is out of reach on disk: it leaves {max(left, 0):,.0f} bytes for "
                    f"{whole // 4:,} weights, beside the graph, the scales and the biases"
                )
                if budget > 1:
                    raise ParingError(message) from None
                warnings.warn(f"{message}. It is applied to the weights alone.", ParingWarning, stacklevel=1)
        return budgets.bits_for_size(curves, sizes, budget if budget <= 1 else budget / whole)

    def _budgeted_overrides(self, budget: float) -> dict[str, dict[str, int]]:
        model, layers = self.model, adopt(self.model, self.context.example)
        chosen, bits = self._wanted()
        sizes = {name: layer.raw_weight.numel() for name, layer in chosen.items()}
        overrides, most = self.options.overrides or {}, self.options.weight_bits
        pinned = per_layer(model, {g: e for g, e in overrides.items() if "weight_bits" in e}, "quant.overrides")

        scanner = Scanner(
            model, self.context.validation_batches(self.options.validation_samples), task=self.context.task
        )
        sizes = {name: size for name, size in sizes.items() if name in scanner.names}
        probes = probes_for("bits", [width for width in (2, 3, 4, 5, 6, 8, 12, most) if width <= most])
        curves = budgets.curves_of(table_for(scanner, probes, self.context, None, sizes), "divergence", sizes)
        for name in pinned.keys() & curves.keys():
            curves[name] = np.array([bits[name]["weight_bits"]], float), np.zeros(1)
        widths = self._widths(curves, sizes, budget)
        plan = {"unit": "weight bits", "layers": widths, "overall": budgets.overall(widths, sizes)}
        self.context.report("plan_bits", plan)
        first = {id(layers[name].parameter): width for name, width in widths.items()}
        for name, layer in layers.items():
            bits[name]["weight_bits"] = first.get(id(layer.parameter), bits[name]["weight_bits"])
        return bits

    def _differences(self) -> list[str]:
        """The settings in which the model's quantizers are not the ones that this callback would add."""
        model, done = self.model, recipe_of(self.model)["quant"]
        layers, chosen, asked = adopt(model), self._wanted()[0], self.options
        in_float = done.get("float_layers", 0)
        count = in_float if asked.float_layers is None else asked.float_layers
        first, widened = self._first_layers(model, count), done.get("widened", []) if self.may_widen() else []
        bits = self._layer_bits(model, asked.overrides or {}, [*first, *widened])
        sources = {name: layer.input_quantizer for name, layer in layers.items() if name not in (*first, *widened)}
        same = {
            "the layers": chosen.keys() == done["weights"].keys() | set(widened),
            "weight_bits": all(bits[name]["weight_bits"] == width for name, width in done["weights"].items()),
            "activation_bits": all(
                bits[n]["activation_bits"] == (q and q.bits)
                for n, q in sources.items()
                if q or (n in chosen and not layers[n].exposed and not isinstance(layers[n], TABLES))
            ),
            "float_layers": len(first) == in_float,
            "weight_quantize_type": asked.weight_quantize_type == done["weight_type"],
            "activation_quantize_type": asked.activation_quantize_type == done["activation_type"],
            "moving_rate": asked.moving_rate == done["moving_rate"],
            "placement": not done["plan"]["tensors"]
            or asked.placement == ("auto" if "opened" in done["plan"] else "tensors"),
            "runtime": asked.runtime == done.get("runtime", "cpu"),
            "format": asked.format == done.get("format", "int"),
            "group_size": asked.group_size == done.get("group_size"),
            "symmetric": asked.symmetric == done.get("symmetric", True),
            "activation_grid": asked.activation_grid == "auto"
            or all(
                spec.get("asymmetric", False) == (asked.activation_grid == "asymmetric")
                for spec in done["plan"]["quantizers"].values()
                if spec["sign"] != "unsigned"
            ),
        }
        if self.options.size_budget is not None:
            sizes = {name: layers[name].raw_weight.numel() for name in done["weights"]}
            budget = self.options.size_budget / (1 if self.options.size_budget <= 1 else 4 * sum(sizes.values()))
            same["weight_bits"] = budgets.overall(done["weights"], sizes) <= 32 * budget + 1e-9
        return [name for name, agrees in same.items() if not agrees]

    def explains_model(self) -> bool:
        return not self._differences()

    def add_quantizers(self) -> None:
        if "quant" in recipe_of(self.model):
            if differing := self._differences():
                raise ParingError(
                    f"this model is quantized already, with other settings than {type(self).__name__}'s for: "
                    f"{', '.join(differing)}. Use its own, or start from its plain weights (export_safetensors)."
                )
            return
        budget = self.options.size_budget
        overrides: Any = (self.options.overrides or {}) if budget is None else self._budgeted_overrides(budget)
        self._quantize(self.model, overrides, Widening())

    def calibrate(self) -> None:
        options: dict[str, Any] = {"percentile": self.options.percentile, "averaged": self.context.trains}
        calibrate(self.model, self.context.inputs, method=self.options.calibration, **options)

    def apply(self) -> None:
        came_quantized = "quant" in recipe_of(self.model)
        self.add_quantizers()
        if came_quantized:
            self.calibrate()
        else:
            self.choose_precision(self.calibrate)


class LateQuantization(Quantization[Grid]):
    """Its quantizers pass values through until `finish` has fitted them."""

    def apply(self) -> None:
        self.add_quantizers()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        quantizers = quantizers_of(self.model)
        if trainer.state.fn != "fit" and not all(quantizer.calibrated for quantizer in quantizers):
            raise ParingError("this checkpoint is float, since PTQ acts when fit ends; save one after fit")

    on_validation_start = on_predict_start = on_test_start
