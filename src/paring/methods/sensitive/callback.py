"""Pruning each layer by as much as a sensitivity scan says that it can take."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from paring.analysis import budgets
from paring.analysis.accounts import masked_share
from paring.analysis.probes import Probe, multiples_below_one, probes_for
from paring.analysis.scanner import Scanner
from paring.callbacks.base import CompressionCallback, Stage
from paring.callbacks.scans import table_for
from paring.errors import ParingError, require_choice
from paring.layers import pruners
from paring.layers.masks import open_masks, set_mask


class SensitivePruning(CompressionCallback):
    """Plans before training, towards one of three goals, and prunes by magnitude to the plan.

    sparsity            this share of zeros overall
    acc_loss_threshold  each layer, pruned alone, loses at most this share of the accuracy
    max_drop            as sparse as possible while the whole model loses at most this many points

    `metric="auto"` plans with accuracy for a threshold, and else with the less noisy divergence if the table
    has it. With `per_weight`, the level that layers have in common is the loss for each weight that they hold.
    """

    stage = Stage.PRUNE

    def __init__(
        self,
        sparsity: float | None = None,
        *,
        acc_loss_threshold: float | None = None,
        max_drop: float | None = None,
        delta_rate: float = 0.1,
        sensitivities: str | Path | None = None,
        metric: str = "auto",
        per_weight: bool = True,
        validation_samples: int = 1000,
        exclude: Collection[str] = (),
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        require_choice("metric", metric, ("auto", *budgets.METRICS))
        if sum(goal is not None for goal in (sparsity, acc_loss_threshold, max_drop)) != 1:
            raise ParingError("give exactly one of sparsity, acc_loss_threshold and max_drop")
        if acc_loss_threshold is not None and metric == "divergence":
            raise ParingError("acc_loss_threshold is a share of the accuracy, so it cannot use metric=divergence")
        self.sparsity, self.threshold, self.max_drop = sparsity, acc_loss_threshold, max_drop
        self.probes = probes_for("unstructured", multiples_below_one(delta_rate))
        self.sensitivities, self.metric, self.per_weight = sensitivities, metric, per_weight
        self.validation_samples, self.exclude = validation_samples, exclude

    def explains_model(self) -> bool:
        if self.sparsity is None:
            self._warn_unchecked()
        return self.sparsity is None or abs(masked_share(self.model) - self.sparsity) < 0.005

    def apply(self) -> None:
        layers = pruners.prunable_layers(self.model, exclude=self.exclude, example_input=self.context.example)
        scanner = Scanner(self.model, self.context.validation_batches(self.validation_samples), exclude=self.exclude)
        table = table_for(scanner, self.probes, self.context, self.sensitivities, layers)
        sizes = {name: layer.raw_weight.numel() for name, layer in layers.items()}

        def evaluate(ratios: dict[str, float]) -> float:
            return scanner.evaluate({name: Probe("unstructured", r) for name, r in ratios.items()})["accuracy"]

        baseline = scanner.baseline["accuracy"]
        metric = budgets.best_metric(table) if self.metric == "auto" else self.metric
        weights = sizes if self.per_weight else dict.fromkeys(sizes, 1)
        if self.threshold is not None:
            metric = "accuracy"
            ratios = budgets.ratios_within(budgets.curves_of(table, metric, dict.fromkeys(sizes, 1)), self.threshold)
        elif self.sparsity is not None:
            ratios = budgets.ratios_for_sparsity(budgets.curves_of(table, metric, weights), sizes, self.sparsity)
        else:
            floor = baseline - (self.max_drop or 0) / 100 - 1e-12
            curves = budgets.curves_of(table, metric, weights)
            ratios = budgets.sparsest_within(curves, sizes, lambda plan: evaluate(plan) >= floor)
        ratios = {name: min(ratio, 1 - 1 / sizes[name]) for name, ratio in ratios.items()}
        if not any(round(ratio * sizes[name]) for name, ratio in ratios.items()):
            raise ParingError("the plan prunes nothing: every layer loses more than is allowed")

        plan = {
            "unit": "sparsity",
            "layers": ratios,
            "overall": budgets.overall(ratios, sizes),
            "metric": metric,
        }
        self.context.report("plan", {**plan, "baseline": baseline, "accuracy": evaluate(ratios)})
        open_masks(self.model, layers)
        for name, mask in pruners.magnitude_masks(layers, ratios).items():
            set_mask(layers[name], mask)
