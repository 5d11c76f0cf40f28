"""When quantizers are added and calibrated."""

import inspect
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from paring.analysis import budgets
from paring.analysis.probes import probes_for
from paring.analysis.scanner import Scanner
from paring.callbacks.base import CompressionCallback, Stage
from paring.callbacks.scans import table_for
from paring.errors import ParingError, require_choice
from paring.layers.adoption import adopt
from paring.layers.grids import layer_bits, quantize, quantizers_of
from paring.layers.recipe import recipe_of
from paring.layers.selection import per_layer, select
from paring.quantization.ranges import RANGE_METHODS
from paring.solvers.calibration import calibrate, round_weights

_SHARED = ("module", "inputs", "data", "samples")


class QAT(CompressionCallback):
    """Quantization-aware training. Other keywords are those of `paring.quantize`.

    `size_budget` picks each layer's weight bits, up to `weight_bits`, from a sensitivity scan, so that the
    quantized weights take at most that share of their float size.
    """

    stage = Stage.QUANTIZE
    rule: str | None = None

    def __init__(
        self,
        *,
        calibration: str = "minmax",
        percentile: float = 99.99,
        size_budget: float | None = None,
        validation_samples: int = 1000,
        **options: Any,
    ) -> None:
        super().__init__(**{key: options.pop(key) for key in _SHARED if key in options})
        require_choice("calibration", calibration, RANGE_METHODS)
        self.calibration, self.percentile = calibration, percentile
        self.size_budget, self.validation_samples = size_budget, validation_samples
        self.options = options
        for key in ("weight_quantize_type", "activation_quantize_type") if self.rule else ():
            if options.setdefault(key, self.rule) != self.rule:
                raise ParingError(f"{type(self).__name__} sets {key} itself")

    def _budgeted_overrides(self, budget: float) -> dict[str, dict[str, int]]:
        model, options = self.model, self.options
        layers = adopt(model, self.context.example)
        chosen = {"exclude": options.get("exclude", ()), "layer_types": options.get("quantizable_layer_type")}
        sizes = {n: layer.raw_weight.numel() for n, layer in select(model, layers, "quant", **chosen).items()}
        overrides, most = options.get("overrides") or {}, options.get("weight_bits", 8)
        bits = layer_bits(model, most, options.get("activation_bits", 8), overrides)
        pinned = per_layer(model, {g: e for g, e in overrides.items() if "weight_bits" in e}, "quant.overrides")

        scanner = Scanner(model, self.context.validation_batches(self.validation_samples))
        sizes = {name: size for name, size in sizes.items() if name in scanner.names}
        probes = probes_for("bits", [width for width in (2, 3, 4, 5, 6, 8, 12, most) if width <= most])
        curves = budgets.curves_of(table_for(scanner, probes, self.context, None, sizes), "divergence", sizes)
        for name in pinned.keys() & curves.keys():
            curves[name] = np.array([bits[name]["weight_bits"]], float), np.zeros(1)
        widths = budgets.bits_for_size(curves, sizes, budget)
        plan = {"unit": "weight bits", "layers": widths, "overall": budgets.overall(widths, sizes)}
        self.context.report("plan_bits", plan)
        first = {id(layers[name].raw_weight): width for name, width in widths.items()}
        for name, layer in layers.items():
            bits[name]["weight_bits"] = first.get(id(layer.raw_weight), bits[name]["weight_bits"])
        return bits

    def _differences(self) -> list[str]:
        """The settings in which the model's quantizers are not the ones that this callback would add."""
        model, done = self.model, recipe_of(self.model)["quant"]
        bound = inspect.signature(quantize).bind(model, **self.options)
        bound.apply_defaults()
        asked, layers = bound.arguments, adopt(model)
        chosen = select(model, layers, "quant", exclude=asked["exclude"], layer_types=asked["quantizable_layer_type"])
        bits = layer_bits(model, asked["weight_bits"], asked["activation_bits"], asked["overrides"] or {})
        sources = {name: layer.input_quantizer for name, layer in layers.items()}
        same = {
            "the layers": chosen.keys() == done["weights"].keys(),
            "weight_bits": all(bits[name]["weight_bits"] == width for name, width in done["weights"].items()),
            "activation_bits": all(bits[n]["activation_bits"] == q.bits for n, q in sources.items() if q is not None),
            "weight_quantize_type": asked["weight_quantize_type"] == done["weight_type"],
            "activation_quantize_type": asked["activation_quantize_type"] == done["activation_type"],
            "moving_rate": asked["moving_rate"] == done["moving_rate"],
            "placement": asked["placement"] == "tensors" or not done["plan"]["tensors"],
        }
        if self.size_budget is not None:
            sizes = {name: layers[name].raw_weight.numel() for name in done["weights"]}
            same["weight_bits"] = budgets.overall(done["weights"], sizes) <= 32 * self.size_budget + 1e-9
        return [name for name, agrees in same.items() if not agrees]

    def explains_model(self) -> bool:
        return not self._differences()

    def _add_quantizers(self) -> None:
        options = dict(self.options)
        if "quant" in recipe_of(self.model):
            if differing := self._differences():
                raise ParingError(
                    f"this model is quantized already, with other settings than {type(self).__name__}'s for: "
                    f"{', '.join(differing)}. Use its own, or start from its plain weights (export_safetensors)."
                )
            return
        if self.size_budget is not None:
            options["overrides"] = self._budgeted_overrides(self.size_budget)
        quantize(self.model, example_input=self.context.example, **options)

    def _calibrate(self) -> None:
        calibrate(self.model, self.context.inputs, method=self.calibration, percentile=self.percentile)

    def apply(self) -> None:
        self._add_quantizers()
        self._calibrate()


class LSQ(QAT):
    """QAT with learned steps (Esser et al., 2020): one for each weight channel and each activation."""

    rule = "learned"

    def __init__(self, *, calibration: str = "mse", **options: Any) -> None:
        super().__init__(calibration=calibration, **options)


class PTQ(QAT):
    """Post-training quantization: any training runs in float, and the grids are fitted when it ends."""

    rule = "fixed"

    def __init__(self, *, rounding: str = "gptq", **options: Any) -> None:
        super().__init__(**options)
        require_choice("rounding", rounding, ("gptq", "nearest"))
        self.rounding = rounding

    def apply(self) -> None:
        self._add_quantizers()

    def finish(self) -> None:
        self._calibrate()
        if self.rounding == "gptq":
            round_weights(self.model, self.context.inputs)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        quantizers = quantizers_of(self.model)
        if trainer.state.fn != "fit" and not all(quantizer.calibrated for quantizer in quantizers):
            raise ParingError("this checkpoint is float, since PTQ acts when fit ends; save one after fit")

    on_validation_start = on_predict_start = on_test_start
