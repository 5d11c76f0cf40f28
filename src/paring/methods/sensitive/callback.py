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
from paring.records.scans import Table


def _score_at(scanner: Scanner, ratios: budgets.Ratios) -> float:
    """Return the model's validation score with each layer pruned to its ratio."""
    probes = {name: Probe("unstructured", ratio) for name, ratio in ratios.items()}
    return scanner.evaluate(probes)[scanner.task.metric.name]


class SensitivePruning(CompressionCallback[SensitiveOptions]):
    """Before training, plans each layer's sparsity from a sensitivity scan, and prunes to that plan.

    The goal is one of `sparsity`, `acc_loss_threshold` and `max_drop`. With `metric="auto"`, the plan for
    `acc_loss_threshold` uses accuracy. The other two use the divergence if the table has it, since it is less noisy.
    """

    stage = Stage.PRUNE
    declared = SensitiveOptions
    positional = ("sparsity",)

    def explains_model(self) -> bool:
        if self.options.sparsity is None:
            self._warn_unchecked()
            return True
        return abs(masked_share(self.model) - self.options.sparsity) < 0.005

    def _plan(self, table: Table, sizes: budgets.Sizes, scanner: Scanner) -> tuple[budgets.Ratios, str]:
        """Return each layer's sparsity for the goal, and the name of the metric that the plan is based on."""
        options = self.options
        unweighted = dict.fromkeys(sizes, 1)
        if options.acc_loss_threshold is not None:
            curves = budgets.curves_of(table, "accuracy", unweighted)
            return budgets.ratios_within(curves, options.acc_loss_threshold), "accuracy"
        loss = budgets.best_metric(table) if options.metric == "auto" else options.metric
        curves = budgets.curves_of(table, loss, sizes if options.per_weight else unweighted)
        if options.sparsity is not None:
            return budgets.ratios_for_sparsity(curves, sizes, options.sparsity), loss
        metric = scanner.task.metric

        def is_within_drop(ratios: budgets.Ratios) -> bool:
            drop = metric.lost(scanner.baseline[metric.name], _score_at(scanner, ratios))
            return drop <= (options.max_drop or 0) + 1e-10

        return budgets.sparsest_within(curves, sizes, is_within_drop), loss

    def apply(self) -> None:
        options, context = self.options, self.context
        layers = pruners.prunable_layers(self.model, exclude=options.exclude, example_input=context.example)
        batches = context.validation_batches(options.validation_samples)
        scores = scores_of(self.model, layers, options.score, context.evidence)
        scanner = Scanner(self.model, batches, exclude=options.exclude, scores=scores, task=context.task)
        probes = probes_for("unstructured", multiples_below_one(options.delta_rate))
        table = table_for(scanner, probes, context, options.sensitivities, layers)
        metric = scanner.task.metric

        sizes = {name: layer.raw_weight.numel() for name, layer in layers.items()}
        ratios, loss = self._plan(table, sizes, scanner)
        ratios = {name: min(ratio, 1 - 1 / sizes[name]) for name, ratio in ratios.items()}  # one weight stays
        if not any(round(ratio * sizes[name]) for name, ratio in ratios.items()):
            raise ParingError("the plan prunes nothing: every layer loses more than is allowed")
        plan = {
            "unit": "sparsity",
            "layers": ratios,
            "overall": budgets.overall(ratios, sizes),
            "metric": loss,
            "baseline": scanner.baseline[metric.name],
            metric.name: _score_at(scanner, ratios),
            "score": metric.stored(),
        }
        context.report("plan", plan)
        open_masks(self.model, layers)
        for name, mask in pruners.magnitude_masks(layers, ratios, scores=scores).items():
            set_mask(layers[name], mask)
