"""Pruning each layer by as much as a sensitivity scan says that it can take."""

from paring.algorithms import budgets
from paring.calibration.scans.probes import Probe, multiples_below_one, probes_for
from paring.calibration.scans.scanner import Scanner
from paring.callbacks.base import CompressionCallback
from paring.callbacks.order import Stage
from paring.callbacks.scans import table_for
from paring.errors import ParingError
from paring.layers.accounts import masked_share
from paring.layers.masks import open_masks, set_mask
from paring.layers.pruners import magnitude_masks, prunable_layers
from paring.layers.scores import scores_of
from paring.methods.sensitive import SensitiveOptions


def _score_at(scanner: Scanner, ratios: budgets.Ratios) -> float:
    """Return the model's validation score with each layer pruned to its ratio."""
    probes = {name: Probe("unstructured", ratio) for name, ratio in ratios.items()}
    return scanner.evaluate(probes)[scanner.task.metric.name]


class SensitivePruning(CompressionCallback[SensitiveOptions]):
    """Before training, plans each layer's sparsity from a sensitivity scan, and prunes to that plan.

    The scan prunes one layer at a time by rising ratios, and gives a table of the model's scores. The goal is one of:
    - `sparsity`, the share of zeros in all the layers together.
    - `acc_loss_threshold`, the share of the accuracy that pruning any one layer alone may cost.
    - `max_drop`, the points that the whole pruned model may lose.

    With `metric="auto"`, the plan for `acc_loss_threshold` uses accuracy. The other two use the divergence from the
    dense model if the table has it, since it is less noisy.
    """

    stage = Stage.PRUNE  # its place in the order in which the methods act
    declared = SensitiveOptions  # the class of `self.options`
    positional = ("sparsity",)  # the option that may be passed without a keyword

    def explains_model(self) -> bool:
        """Return whether these settings could have produced the model. Only a `sparsity` can be checked.

        This is asked when a fit starts, if the model's file does not record its settings. False makes `apply` run
        again.
        """
        if self.options.sparsity is None:
            self._warn_unchecked()
            return True
        return abs(masked_share(self.model) - self.options.sparsity) < 0.005  # to within half a point

    def _plan(self, curves: budgets.Curves, sizes: budgets.Sizes, scanner: Scanner) -> budgets.Ratios:
        """Return each layer's sparsity for the goal.

        `curves` has each layer's loss at each sparsity, and `sizes` has its number of weights.
        """
        options = self.options
        if options.acc_loss_threshold is not None:
            return budgets.ratios_within(curves, options.acc_loss_threshold)
        if options.sparsity is not None:
            return budgets.ratios_for_sparsity(curves, sizes, options.sparsity)
        # The goal is `max_drop`, so each plan is tried on the whole model.
        metric = scanner.task.metric

        def is_within_drop(ratios: budgets.Ratios) -> bool:
            drop = metric.lost(scanner.baseline[metric.name], _score_at(scanner, ratios))
            return drop <= (options.max_drop or 0) + 1e-10  # with room for rounding errors

        return budgets.sparsest_within(curves, sizes, is_within_drop)

    def apply(self) -> None:  # called once, before training
        options = self.options
        context = self.context
        layers = prunable_layers(self.model, exclude=options.exclude, example_input=context.example)
        batches = context.validation_batches(options.validation_samples)
        weight_scores = scores_of(self.model, layers, options.score, context.evidence)  # None ranks by magnitude
        scanner = Scanner(self.model, batches, exclude=options.exclude, scores=weight_scores, task=context.task)
        # A probe is one sparsity to try. `table_for` runs the scan, or reads its table from the file `sensitivities`.
        probes = probes_for("unstructured", multiples_below_one(options.delta_rate))
        table = table_for(scanner, probes, context, options.sensitivities, layers)
        metric = scanner.task.metric

        sizes = {name: layer.raw_weight.numel() for name, layer in layers.items()}
        by_threshold = options.acc_loss_threshold is not None
        usual_loss_name = "accuracy" if by_threshold else budgets.best_metric(table)
        loss_name = usual_loss_name if options.metric == "auto" else options.metric
        # With `per_weight`, a layer's loss is divided by its number of weights, so that large layers are pruned more.
        divisors = sizes if options.per_weight and not by_threshold else dict.fromkeys(sizes, 1)
        ratios = self._plan(budgets.curves_of(table, loss_name, divisors), sizes, scanner)
        # Each layer keeps at least one weight.
        ratios = {name: min(ratio, 1 - 1 / sizes[name]) for name, ratio in ratios.items()}
        if not any(round(ratio * sizes[name]) for name, ratio in ratios.items()):
            raise ParingError("the plan prunes nothing: every layer loses more than is allowed")
        plan = {
            "unit": "sparsity",
            "layers": ratios,
            "overall": budgets.weighted_mean(ratios, sizes),
            "metric": loss_name,  # the loss by which the layers were compared
            "baseline": scanner.baseline[metric.name],
            metric.name: _score_at(scanner, ratios),
            "score": metric.stored(),  # describes the task's metric, in which the two values above are given
        }
        context.report("plan", plan)  # stores it with the run's results
        open_masks(self.model, layers)  # gives the layers masks
        for name, mask in magnitude_masks(layers, ratios, scores=weight_scores).items():
            set_mask(layers[name], mask)
