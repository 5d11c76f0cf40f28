"""Pruning each layer by as much as a sensitivity scan says that it can take."""

from paring.algorithms import budgets
from paring.calibration.scans.probes import Probe, multiples_below_one, probes_for
from paring.calibration.scans.scanner import Scanner
from paring.callbacks.base import CompressionCallback
from paring.callbacks.order import Stage
from paring.callbacks.scans import table_for
from paring.errors import ParingError
from paring.layers import pruners
from paring.layers.accounts import masked_share
from paring.layers.masks import open_masks, set_mask
from paring.layers.scores import scores_of
from paring.methods.sensitive import SensitiveOptions


class SensitivePruning(CompressionCallback[SensitiveOptions]):
    """Plans before training, towards one of three goals, and prunes to the plan.

    `metric="auto"` plans with accuracy for a threshold, and else with the less noisy divergence if the table has it.
    """

    stage, declared, positional = Stage.PRUNE, SensitiveOptions, ("sparsity",)

    def explains_model(self) -> bool:
        if self.options.sparsity is None:
            self._warn_unchecked()
        return self.options.sparsity is None or abs(masked_share(self.model) - self.options.sparsity) < 0.005

    def apply(self) -> None:
        layers = pruners.prunable_layers(self.model, exclude=self.options.exclude, example_input=self.context.example)
        batches = self.context.validation_batches(self.options.validation_samples)
        scores = scores_of(self.model, layers, self.options.score, self.context.evidence)
        scanner = Scanner(self.model, batches, exclude=self.options.exclude, scores=scores, task=self.context.task)
        probes = probes_for("unstructured", multiples_below_one(self.options.delta_rate))
        table = table_for(scanner, probes, self.context, self.options.sensitivities, layers)
        sizes = {name: layer.raw_weight.numel() for name, layer in layers.items()}

        score = scanner.task.metric

        def evaluate(ratios: dict[str, float]) -> float:
            return scanner.evaluate({name: Probe("unstructured", r) for name, r in ratios.items()})[score.name]

        baseline = scanner.baseline[score.name]
        metric = budgets.best_metric(table) if self.options.metric == "auto" else self.options.metric
        weights = sizes if self.options.per_weight else dict.fromkeys(sizes, 1)
        if self.options.acc_loss_threshold is not None:
            metric = "accuracy"
            ratios = budgets.ratios_within(
                budgets.curves_of(table, metric, dict.fromkeys(sizes, 1)), self.options.acc_loss_threshold
            )
        elif self.options.sparsity is not None:
            ratios = budgets.ratios_for_sparsity(
                budgets.curves_of(table, metric, weights), sizes, self.options.sparsity
            )
        else:
            most = (self.options.max_drop or 0) + 1e-10
            curves = budgets.curves_of(table, metric, weights)
            ratios = budgets.sparsest_within(curves, sizes, lambda plan: score.lost(baseline, evaluate(plan)) <= most)
        ratios = {name: min(ratio, 1 - 1 / sizes[name]) for name, ratio in ratios.items()}
        if not any(round(ratio * sizes[name]) for name, ratio in ratios.items()):
            raise ParingError("the plan prunes nothing: every layer loses more than is allowed")

        plan = {
            "unit": "sparsity",
            "layers": ratios,
            "overall": budgets.overall(ratios, sizes),
            "metric": metric,
        }
        self.context.report(
            "plan", {**plan, "baseline": baseline, score.name: evaluate(ratios), "score": score.stored()}
        )
        open_masks(self.model, layers)
        for name, mask in pruners.magnitude_masks(layers, ratios, scores=scores).items():
            set_mask(layers[name], mask)
