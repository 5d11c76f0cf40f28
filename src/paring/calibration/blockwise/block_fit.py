"""Pruning and rounding a block's layers in the order in which they run, each aimed at the dense model's outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from paring.calibration.blockwise.layer_fits import LayerStats, Pruning, Rounding
from paring.calibration.blockwise.tuning import Tunable, token_weights, tune
from paring.calibration.blockwise.wiring import watch, wiring_of
from paring.calibration.patches import add_hessian
from paring.formats.groups import Coded
from paring.formats.unstructured import has_pruned_zeros
from paring.graph.blocks import Block
from paring.graph.spool import Spool
from paring.graph.weights import turned

Result = Tensor | Coded
"""A layer's new weight, [outputs, inputs]."""
_PRUNED_RATE, _SCALE_RATE = 0.005, 0.001  # of a row's root mean square, and of a scale


@dataclass(frozen=True)
class FitSettings:
    aimed: bool = False
    """At the dense model's outputs, and not at each layer's own."""
    drift: float = 0.5
    """The share of the residual stream's error that a layer which adds to it makes up for."""
    damping: float = 0.01
    sample_damping: float = 0.0
    """More damping, for each input for each token: few tokens show correlations that are not there."""
    epochs: int = 0


@dataclass
class Work:
    """What to do to some layers, by their names."""

    prunings: dict[str, Pruning] = field(default_factory=dict)
    roundings: dict[str, Rounding] = field(default_factory=dict)
    pruning_fit: FitSettings = FitSettings()
    rounding_fit: FitSettings = FitSettings()
    keep_zeros: bool = True

    @property
    def is_aimed(self) -> bool:
        return self.pruning_fit.aimed or self.rounding_fit.aimed

    @property
    def needs_data(self) -> bool:
        return any(p.solver or p.score for p in self.prunings.values()) or any(
            rounding.rule != "nearest" or rounding.searched for rounding in self.roundings.values()
        )

    def within(self, prefix: str) -> "Work":
        prunings = {n.removeprefix(prefix): p for n, p in self.prunings.items() if n.startswith(prefix)}
        roundings = {n.removeprefix(prefix): r for n, r in self.roundings.items() if n.startswith(prefix)}
        return replace(self, prunings=prunings, roundings=roundings)

    def without_data(self, name: str, weight: Tensor) -> Result:
        if name in self.prunings:
            weight = self.prunings[name].apply(weight, self.kept(name, weight, pruned=False), None, None)
        if name not in self.roundings:
            return weight
        return self.roundings[name].apply(weight, self.kept(name, weight, pruned=True), None, None)

    def kept(self, name: str, weight: Tensor, *, pruned: bool) -> Tensor:
        held = (pruned and name in self.prunings) or (self.keep_zeros and has_pruned_zeros(weight))
        return weight != 0 if held else torch.ones_like(weight, dtype=torch.bool)


def weight_in(result: Result) -> Tensor:
    return result.weight() if isinstance(result, Coded) else result


def assign(block: Block, results: Mapping[str, Result]) -> None:
    for name, result in results.items():
        layer = block.inner.get_submodule(name)
        layer.get_parameter("weight").copy_(turned(layer, weight_in(result).to(block.device)))


class BlockFit:
    """`ours` are the block's inputs in the model as compressed so far, and `dense` those in the dense one.

    Without them, each layer is compressed by its weights alone. The caller switches gradients off.
    """

    def __init__(self, block: Block, ours: Sequence[Tensor], dense: Sequence[Tensor], scratch: Path | None) -> None:
        self.block, self.ours, self.scratch = block, ours, scratch
        self.results: dict[str, Result] = {}
        if ours:
            self.wiring = wiring_of(block, ours[0])
        self._aim_at(dense)
        self.dense_outputs = self.targets

    def _aim_at(self, inputs: Sequence[Tensor]) -> None:
        """At what the block, as it is now, makes of `inputs`."""
        self.dense_inputs: Spool[list[dict[str, Tensor]]] = Spool((), self.scratch)
        self.targets: Spool[Tensor] = Spool((), self.scratch)
        for seen in (watch(self.block, self.wiring, states) for states in inputs):
            assert seen.output is not None
            self.dense_inputs.append([seen.inputs, seen.streams])
            self.targets.append(seen.output.cpu())

    def _weight(self, name: str) -> Tensor:
        layer = self.block.inner.get_submodule(name)
        return turned(layer, layer.get_parameter("weight")).contiguous()

    def _stats(self, group: Sequence[str], fit: FitSettings) -> tuple[LayerStats, Callable[[Tensor], Tensor | None]]:
        """And, for a weight W, the `missed` of `Pruning.apply`."""
        first, hessian, lacking, count = group[0], None, torch.zeros(()), 0
        writes = fit.aimed and list(group) == [first] and first in self.wiring.writers
        for window, states in enumerate(self.ours):
            seen = watch(self.block, self.wiring, states, until=first)
            x = seen.inputs[first]
            if fit.aimed:
                inputs, streams = self.dense_inputs[window]
                error = inputs[first] - x
                if writes:
                    error = error @ self._weight(first).T + fit.drift * (streams[first] - seen.streams[first])
                    weights = token_weights(self.targets[window]).reshape(-1, 1).to(x)
                    x, error = x * weights, error * weights
                lacking = lacking + error.T @ x
            hessian, count = add_hessian(hessian, x[None]), count + len(x)
        assert hessian is not None
        lacking = lacking / count
        stats = LayerStats(hessian[0] / count, fit.damping + fit.sample_damping * hessian.shape[1] / count)
        return stats, lambda weight: (lacking if writes else weight @ lacking) if fit.aimed else None

    def _fit(self, work: Work, methods: Mapping[str, Pruning | Rounding], fit: FitSettings, *, pruned: bool) -> None:
        groups = self.wiring.groups if self.ours else []
        alone = [[name] for name in methods if not any(name in group for group in groups)]
        for group in (group for group in (*alone, *groups) if methods.keys() & group):
            stats, missed = self._stats(group, fit) if group in groups else (None, lambda _: None)
            for name in (name for name in group if name in methods):
                weight = self._weight(name)
                kept = work.kept(name, weight, pruned=pruned)
                self.results[name] = methods[name].apply(weight, kept, stats, missed(weight))
                assign(self.block, {name: self.results[name]})

    def _tune(self, tunables: Mapping[str, Tunable], fit: FitSettings, rate: float) -> None:
        if used := {
            name: tunable for name, tunable in tunables.items() if any(name in group for group in self.wiring.groups)
        }:
            tune(self.block, used, self.ours, self.targets, epochs=fit.epochs, rate=rate)

    def prune(self, work: Work) -> None:
        self._fit(work, work.prunings, fit := work.pruning_fit, pruned=False)
        if fit.aimed and fit.epochs:

            def tunable(weight: Tensor) -> Tunable:
                unit = (weight != 0) * weight.square().mean(1, keepdim=True).sqrt()
                return torch.zeros_like(weight), lambda change: torch.addcmul(weight, change, unit)

            tunables = {name: tunable(self._weight(name).clone()) for name in work.prunings}
            self._tune(tunables, fit, _PRUNED_RATE)
            self.results |= {name: weight_for(change) for name, (change, weight_for) in tunables.items()}
            assign(self.block, self.results)

    def round(self, work: Work) -> None:
        fit, targets = work.rounding_fit, self.targets
        if work.prunings and fit.aimed:  # pruning has made up for what it could, and rounding must not undo that
            self._aim_at(self.ours)
        self._fit(work, work.roundings, fit, pruned=True)
        if fit.aimed and fit.epochs:
            self.targets = targets
            fitted = {name: result for name, result in self.results.items() if isinstance(result, Coded)}

            def tunable(result: Coded) -> Tunable:
                weight = result.weight().reshape(*result.scales.shape, -1)
                return torch.zeros_like(result.scales), lambda change: (weight * change.exp()[..., None]).flatten(1)

            self._tune(tunables := {name: tunable(result) for name, result in fitted.items()}, fit, _SCALE_RATE)
            for name, result in fitted.items():
                scales = work.roundings[name].form.stored(result.scales * tunables[name][0].exp())
                self.results[name] = result._replace(scales=scales)
            assign(self.block, self.results)
