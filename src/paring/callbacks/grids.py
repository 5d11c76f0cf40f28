"""What the quantization methods share: when quantizers are added and calibrated."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from paring.algorithms import budgets
from paring.calibration.ranges import calibrate
from paring.calibration.scans.probes import probes_for
from paring.calibration.scans.scanner import Scanner
from paring.callbacks.base import CompressionCallback
from paring.callbacks.context import Context
from paring.callbacks.options import Grids
from paring.callbacks.order import Stage
from paring.callbacks.scans import table_for
from paring.errors import ParingError, ParingWarning
from paring.graph.calls import copy_of
from paring.layers.adoption import adopt
from paring.layers.compressed import CompressedLayer
from paring.layers.folds import fold_bn
from paring.layers.grids import layer_bits, quantizable_layers, quantize, quantizers_of
from paring.layers.recipe import note_skipped, recipe_of
from paring.layers.selection import per_layer
from paring.targets.onnx.float_prefix import float_prefix

Grid = TypeVar("Grid", bound=Grids)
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
        self._for_timing(model, self.options.float_layers or 0)

    def _for_timing(self, model: nn.Module, float_layers: int) -> None:
        self._quantize(model, self.options.overrides or {}, float_layers)
        calibrate(model, [self.context.example])

    def _quantize(self, model: nn.Module, overrides: Mapping[str, Any], float_layers: int) -> None:
        options = self.options
        first = self._in_order(model)[:float_layers] if float_layers else []
        if first:
            overrides = layer_bits(model, options.weight_bits, options.activation_bits, overrides)
        for name in first:
            overrides[name]["activation_bits"] = None
        keywords: dict[str, Any] = self.keywords(*_QUANTIZE_KEYWORDS) | {"overrides": overrides}
        quantize(model, example_input=self.context.example, **keywords)
        for name in first:
            note_skipped(model, name, "quant", f"its input stays float: it is one of quant.float_layers={len(first)}")
        if first:
            recipe_of(model)["quant"]["float_layers"] = len(first)

    def _in_order(self, model: nn.Module) -> list[str]:
        options = self.options
        adopt(model, self.context.example)
        chosen = quantizable_layers(model, options.exclude, options.quantizable_layer_type, options.runtime)
        return [name for name in recipe_of(model)["layers"] if name in chosen]

    def _float_layers(self) -> int:
        """They are timed only for the usual integer kernels, and where the placement is left to the target."""
        options, context = self.options, self.context
        if options.float_layers is not None:
            return options.float_layers
        usual = options.weight_bits < 8 == options.activation_bits and options.symmetric and not options.group_size
        placed = options.size_budget or any("activation_bits" in entry for entry in (options.overrides or {}).values())
        if placed or not usual or options.placement != "auto" or options.runtime not in ("cpu", "openvino"):
            return 0
        running = options.runtime, options.latency_batch, options.latency_threads, context.scratch
        return float_prefix(self.model, context.example, self._in_order(self.model), self._for_timing, *running)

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
                    curves, sizes, left / whole, densities if self.options.runtime == "cpu" else {}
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
        layers, (chosen, bits), asked = adopt(model), self._wanted(), self.options
        in_float = done.get("float_layers", 0)
        count = in_float if asked.float_layers is None else asked.float_layers
        first = self._in_order(model)[:count] if count else []
        sources = {name: layer.input_quantizer for name, layer in layers.items() if name not in first}
        same = {
            "the layers": chosen.keys() == done["weights"].keys(),
            "weight_bits": all(bits[name]["weight_bits"] == width for name, width in done["weights"].items()),
            "activation_bits": all(
                bits[n]["activation_bits"] == (q and q.bits)
                for n, q in sources.items()
                if q or (n in chosen and not layers[n].exposed and not isinstance(layers[n], nn.Embedding))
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
        self._quantize(self.model, overrides, self._float_layers())

    def calibrate(self) -> None:
        options: dict[str, Any] = {"percentile": self.options.percentile, "averaged": self.context.trains}
        calibrate(self.model, self.context.inputs, method=self.options.calibration, **options)

    def apply(self) -> None:
        self.add_quantizers()
        self.calibrate()


class LateQuantization(Quantization[Grid]):
    """Its quantizers pass values through until `finish` has fitted them."""

    def apply(self) -> None:
        self.add_quantizers()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        quantizers = quantizers_of(self.model)
        if trainer.state.fn != "fit" and not all(quantizer.calibrated for quantizer in quantizers):
            raise ParingError("this checkpoint is float, since PTQ acts when fit ends; save one after fit")

    on_validation_start = on_predict_start = on_test_start
