"""Removing channels before training."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from paring.analysis import budgets
from paring.analysis.probes import multiples_below_one, probes_for
from paring.analysis.scanner import Scanner
from paring.callbacks.base import CompressionCallback, Stage
from paring.callbacks.scans import table_for
from paring.errors import ParingError, require_choice
from paring.graph.spool import Spool
from paring.methods.channels.planner import ChannelPlanner
from paring.methods.channels.scores import SCORES, Loss, classification_loss


class ChannelPruning(CompressionCallback):
    """Cuts the model to the share `macs` of its MACs, or cuts the share `sparsity` of each layer's channels.

    `allocation` shares a MAC target among layers: by `score`, `uniform`ly, or by a filter `sensitivity` scan.
    `loss(model, batch)` serves the Taylor score.
    """

    stage = Stage.SHRINK

    def __init__(
        self,
        *,
        macs: float | None = None,
        sparsity: float | None = None,
        score: str = "l1",
        allocation: str = "score",
        refit: bool = False,
        round_to: int = 8,
        max_ratio: float = 0.9,
        sensitivities: str | Path | None = None,
        delta_rate: float = 0.25,
        validation_samples: int = 1000,
        exclude: Collection[str] = (),
        loss: Loss = classification_loss,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        require_choice("score", score, SCORES)
        require_choice("allocation", allocation, ("score", "uniform", "sensitivity"))
        if (macs is None) == (sparsity is None) or not 0 < (macs or sparsity or 0) < 1:
            raise ParingError("give either macs or sparsity, as a share above 0 and below 1")
        if macs is None and (sensitivities is not None or allocation == "sensitivity"):
            raise ParingError("a sensitivity plan needs a target in macs; sparsity cuts every layer alike")
        self.macs, self.sparsity, self.sensitivities, self.refit = macs, sparsity, sensitivities, refit
        self.allocation = allocation if sensitivities is None else "sensitivity"
        self.probes, self.validation_samples = (
            probes_for("filter", multiples_below_one(delta_rate)),
            validation_samples,
        )
        self.options: dict[str, Any] = {
            "score": score,
            "round_to": round_to,
            "max_ratio": max_ratio,
            "exclude": exclude,
            "loss": loss,
        }

    def _by_sensitivity(self, planner: ChannelPlanner, macs: float) -> dict[str, int]:
        """A group is as sensitive as the most sensitive layer that produces its channels."""
        producers = {g.root: [m.name for m in g.layers(self.model, "out")] for g in planner.groups}
        names = [name for names in producers.values() for name in names]
        scanner = Scanner(self.model, self.context.validation_batches(self.validation_samples))
        table = table_for(scanner, self.probes, self.context, self.sensitivities, names)
        curves = budgets.extended(budgets.curves_of(table, budgets.best_metric(table), dict.fromkeys(names, 1)))

        def counts_at(loss: float) -> dict[str, int]:
            ratios = budgets.ratios_within(curves, loss)
            return planner.rounded({root: min(ratios[name] for name in names) for root, names in producers.items()})

        return budgets.bisect(curves, counts_at, lambda counts: planner.macs_left(counts) <= macs)

    def explains_model(self) -> bool:
        self._warn_unchecked()
        return True

    def apply(self) -> None:
        batches: Sequence[Any] = self.context.batches if self.options["score"] == "taylor" else []
        if batches and self.options["loss"] is classification_loss:
            batches = Spool((inputs, batch[1]) for inputs, batch in zip(self.context.inputs, batches, strict=True))
        planner = ChannelPlanner(
            self.model, self.context.example, batches=batches, progress=self.context.progress, **self.options
        )
        if self.macs is None:
            counts = planner.rounded(dict.fromkeys(planner.order, self.sparsity or 0.0))
        elif self.allocation == "score":
            counts = planner.for_macs(self.macs)
        elif self.allocation == "sensitivity":
            counts = self._by_sensitivity(planner, self.macs)
        else:
            plans = (planner.rounded(dict.fromkeys(planner.order, percent / 100)) for percent in range(101))
            counts = next((c for c in plans if planner.macs_left(c) <= self.macs), dict.fromkeys(planner.order, 0))
        if self.macs is not None and planner.macs_left(counts) > self.macs:
            raise planner.unreachable(self.macs)
        ratios = {group.root: counts[group.root] / group.width for group in planner.groups}
        self.context.report("plan", {"unit": "channels removed", "layers": ratios, "macs": planner.macs_left(counts)})
        planner.warn_if_off_target(counts, self.macs, self.sparsity)
        planner.cut(counts, self.context.inputs if self.refit else ())
