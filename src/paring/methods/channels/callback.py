"""Removing channels before training.

A group is a set of channels that several layers share, and that must be removed from all of them at once. It is named
by its `root` layer. A cut, of the type `Counts`, says how many channels each group loses.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import distributed

from paring.algorithms import budgets
from paring.calibration.scans.probes import multiples_below_one, probes_for
from paring.calibration.scans.scanner import Scanner
from paring.callbacks.base import CompressionCallback
from paring.callbacks.context import labels_of
from paring.callbacks.order import Stage
from paring.callbacks.scans import table_for
from paring.errors import ParingError, warn
from paring.graph.spool import Spool
from paring.layers.recipe import recipe_of
from paring.methods.channels import ChannelOptions
from paring.methods.channels.allocation import Allocation, Counts, Left
from paring.methods.channels.latency import Deployment, TimedCut, cut_for_latency
from paring.methods.channels.planner import ChannelPlanner
from paring.methods.channels.scores import summed_loss
from paring.records.summaries import Figures


def _on_one_rank(work: Callable[[], TimedCut]) -> TimedCut:
    """Do the work on rank 0, and send its result to the others.

    If each rank did its own timing, they would disagree, and would slow each other down.
    """
    if not (distributed.is_available() and distributed.is_initialized()):
        return work()
    results: list[Any] = [work() if distributed.get_rank() == 0 else None]
    distributed.broadcast_object_list(results)
    return results[0]  # type: ignore[no-any-return]


class ChannelPruning(CompressionCallback[ChannelOptions]):
    """Cuts the model to a share of its `macs`, its `weights` or its `latency`, or by `sparsity` in each layer.

    For the Taylor score, `loss(model, batch)` replaces the task's loss. For `latency`, the file is timed in `runtime`.
    If the Trainer also has a quantization callback, the file is quantized as that callback would do it.
    """

    stage = Stage.SHRINK  # its place in the order in which the methods act
    declared = ChannelOptions  # the class of `self.options`

    @property
    def _suffix(self) -> str:
        """Return the suffix that keeps a `shrink` step's plan and scan apart from those of a later `prune` step.

        The option `group` is no group of channels, but the section of the config in which this method was chosen.
        """
        return "_channels" if self.options.group == "shrink" else ""

    def _by_sensitivity(self, planner: ChannelPlanner, left: Left, share: float) -> Counts:
        """Return a cut that takes the most channels from the layers that are least sensitive to losing filters.

        `left(cut)` is the share of some cost, such as MACs, that a cut leaves, and it must be at most `share`. A group
        is as sensitive as the most sensitive layer that produces its channels.
        """
        names = [name for group in planner.groups for name in group.producers]
        scanner = Scanner(
            self.model, self.context.validation_batches(self.options.validation_samples), task=self.context.task
        )
        # The scan scores the model with one layer at a time losing each of these shares of its filters. `table_for`
        # runs it, or reads its table from the file `sensitivities`.
        probes = probes_for("filter", multiples_below_one(self.options.delta_rate))
        table = table_for(scanner, probes, self.context, self.options.sensitivities, names, self._suffix)
        # A layer's curve gives the loss of score at each sparsity. The same divisor for all makes them count equally.
        scanned = budgets.curves_of(table, budgets.best_metric(table), divisors=dict.fromkeys(names, 1))
        curves = budgets.extrapolated(scanned)  # continues them beyond the highest sparsity that was scanned

        def counts_at(loss: float) -> Counts:
            """Return the largest cut at which no layer alone loses more than `loss`."""
            ratios = budgets.ratios_within(curves, loss)
            return planner.rounded(
                {group.root: min(ratios[name] for name in group.producers) for group in planner.groups}
            )

        # This searches for the lowest loss whose cut is deep enough, and returns that cut.
        return budgets.mildest_sufficient_plan(curves, counts_at, lambda counts: left(counts) <= share)

    def _planned(self, planner: ChannelPlanner) -> tuple[Counts, Figures]:
        """Return the cut that meets the goal, and the figures that were measured on the way."""
        options = self.options
        allocation: Allocation | None = None  # how the cut is shared among the groups; None leaves that to the planner
        if options.allocation == "sensitivity" or options.sensitivities is not None:
            allocation = partial(self._by_sensitivity, planner)
        elif options.allocation == "uniform":
            allocation = planner.uniformly
        if options.latency is None:
            # Exactly one goal is set.
            goal = next(goal for goal in ("sparsity", "weights", "macs") if getattr(options, goal) is not None)
            return planner.for_share(goal, getattr(options, goal), allocation), {}
        deployment = Deployment(
            options.runtime,
            options.latency_batch,
            options.latency_threads,
            self.context.number_format,
            self.context.scratch,
        )
        cut = _on_one_rank(partial(cut_for_latency, planner, options.latency, deployment, allocation))
        return cut.counts, {"latency": cut.measured}

    def explains_model(self) -> bool:
        # This is asked when a fit starts, of a cut model whose file does not record its settings. The model is accepted
        # with a warning, so `apply` does not cut it again.
        self._warn_unchecked()
        return True

    def apply(self) -> None:  # called once, before training
        options = self.options
        context = self.context
        # If an earlier fit has cut this model, the model's recipe has that fit's options, and `changed` names those
        # that differ now. Cutting it again needs a new goal: one of `macs`, `weights`, `latency` and `sparsity`.
        if changed := self.changed_since(recipe_of(self.model)):
            if not set(options.goals).intersection(changed):
                raise ParingError(f"this model has been cut to this target already, with another {', '.join(changed)}")
            warn("this model has been cut before, and the new target is a share of what was left")
        batches: Sequence[Any] = context.batches if options.score == "taylor" else []
        if batches and options.loss is None:
            # The task's loss takes (inputs, labels). A `Spool` is a sequence that overflows to a file in `scratch`.
            batches = Spool(zip(context.inputs, map(labels_of, batches), strict=True), context.scratch)
        planner = ChannelPlanner(
            self.model,
            context.example,
            batches=batches,
            inputs=context.inputs if options.score == "obs" else (),
            loss=options.loss or partial(summed_loss, context.task),
            progress=context.progress,
            method=options.group,
            **self.keywords("score", "round_to", "max_ratio", "exclude"),
        )
        counts, figures = self._planned(planner)
        ratios = {group.root: counts[group.root] / group.width for group in planner.groups}
        plan = {"unit": "channels removed", "layers": ratios, "macs": planner.macs_left(counts)}
        context.report(f"plan{self._suffix}", plan | figures)  # stores the plan with the run's results
        planner.warn_if_off_target(counts, options.macs, options.sparsity)
        # Refitting makes the weights larger, which would mislead a later pruning that ranks them across layers.
        # `rescale` moves that growth into the batch norms. `context.prunes` says that such a pruning follows.
        rescale = options.refit and options.score == "obs" and context.prunes
        planner.cut(counts, context.inputs if options.refit else (), rescale=rescale)
