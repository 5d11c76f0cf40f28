"""Removing channels before training."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from paring.analysis import budgets
from paring.analysis.probes import multiples_below_one, probes_for
from paring.analysis.scanner import Scanner
from paring.callbacks.base import CompressionCallback, Stage
from paring.callbacks.context import labels_of
from paring.callbacks.scans import table_for
from paring.errors import ParingError, ParingWarning
from paring.graph.spool import Spool
from paring.layers.recipe import recipe_of
from paring.methods.channels import ChannelOptions
from paring.methods.channels.planner import ChannelPlanner
from paring.methods.channels.scores import summed_loss


class ChannelPruning(CompressionCallback[ChannelOptions]):
    """Cuts the model to the share `macs` of its MACs, or cuts the share `sparsity` of each layer's channels.

    `loss(model, batch)` serves the Taylor score, in place of the task's own.
    """

    stage, declared = Stage.SHRINK, ChannelOptions

    @property
    def _suffix(self) -> str:
        """As a step before pruning, its plan and its scan must leave room for those of the pruning."""
        return "_channels" if self.options.group == "shrink" else ""

    def _by_sensitivity(self, planner: ChannelPlanner, macs: float) -> dict[str, int]:
        """A group is as sensitive as the most sensitive layer that produces its channels."""
        producers = {g.root: [m.name for m in g.layers(self.model, "out")] for g in planner.groups}
        names = [name for names in producers.values() for name in names]
        scanner = Scanner(
            self.model, self.context.validation_batches(self.options.validation_samples), task=self.context.task
        )
        probes = probes_for("filter", multiples_below_one(self.options.delta_rate))
        table = table_for(scanner, probes, self.context, self.options.sensitivities, names, self._suffix)
        curves = budgets.extended(budgets.curves_of(table, budgets.best_metric(table), dict.fromkeys(names, 1)))

        def counts_at(loss: float) -> dict[str, int]:
            ratios = budgets.ratios_within(curves, loss)
            return planner.rounded({root: min(ratios[name] for name in names) for root, names in producers.items()})

        return budgets.bisect(curves, counts_at, lambda counts: planner.macs_left(counts) <= macs)

    def explains_model(self) -> bool:
        self._warn_unchecked()
        return True

    def apply(self) -> None:
        options, context = self.options, self.context
        if changed := self.changed_since(recipe_of(self.model)):
            if not {"macs", "sparsity"}.intersection(changed):
                raise ParingError(f"this model has been cut to this target already, with another {', '.join(changed)}")
            message = "this model has been cut before, and the new target is a share of what was left"
            warnings.warn(message, ParingWarning, stacklevel=1)
        batches: Sequence[Any] = context.batches if options.score == "taylor" else []
        if batches and options.loss is None:
            batches = Spool(zip(context.inputs, map(labels_of, batches), strict=True), context.scratch)
        settings = self.keywords("score", "round_to", "max_ratio", "exclude", "group")
        loss = options.loss or partial(summed_loss, context.task)
        planner = ChannelPlanner(
            self.model, context.example, batches=batches, loss=loss, progress=context.progress, **settings
        )
        if self.options.macs is None:
            counts = planner.rounded(dict.fromkeys(planner.order, self.options.sparsity or 0.0))
        elif self.options.allocation == "score" and self.options.sensitivities is None:
            counts = planner.for_macs(self.options.macs)
        elif self.options.allocation == "sensitivity" or self.options.sensitivities is not None:
            counts = self._by_sensitivity(planner, self.options.macs)
        else:
            plans = (planner.rounded(dict.fromkeys(planner.order, percent / 100)) for percent in range(101))
            counts = next(
                (c for c in plans if planner.macs_left(c) <= self.options.macs), dict.fromkeys(planner.order, 0)
            )
        if self.options.macs is not None and planner.macs_left(counts) > self.options.macs:
            raise planner.unreachable(self.options.macs)
        ratios = {group.root: counts[group.root] / group.width for group in planner.groups}
        self.context.report(
            f"plan{self._suffix}", {"unit": "channels removed", "layers": ratios, "macs": planner.macs_left(counts)}
        )
        planner.warn_if_off_target(counts, self.options.macs, self.options.sparsity)
        planner.cut(counts, self.context.inputs if self.options.refit else ())
