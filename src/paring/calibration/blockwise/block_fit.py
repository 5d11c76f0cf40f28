"""Pruning and rounding a block's layers in the order in which they run, each aimed at the dense model's outputs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paring.calibration.blockwise.layer_fits import LayerStats, Pruning, Rounding
from paring.calibration.blockwise.tuning import Tunable, token_weights, tune
from paring.calibration.blockwise.wiring import watch, wiring_of
from paring.calibration.moments import Moments
from paring.formats.coded import Coded
from paring.formats.nm import Pattern
from paring.formats.unstructured import has_pruned_zeros
from paring.graph.blocks import Block
from paring.graph.calls import copy_of
from paring.graph.experts import Expert, Experts
from paring.graph.spool import Spool
from paring.graph.weights import turned

Result = Tensor | Coded
"""A layer's new weight as [outputs, inputs], or the new value of any other parameter."""
Missed = Callable[[Tensor], Tensor | None]
"""For a weight W, the `missed` of `Pruning.apply`."""
_FEW_TOKENS = 4.0  # the least `sample_damping` for an expert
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
class Outcome:
    """What has become of some parameters. A weight goes by its layer's name."""

    results: dict[str, Result] = field(default_factory=dict)
    patterns: dict[str, Pattern | None] = field(default_factory=dict)
    """An entry for each layer that was pruned."""


@dataclass
class Work:
    """What to do to some layers, by their names."""

    prunings: dict[str, Pruning] = field(default_factory=dict)
    roundings: dict[str, Rounding] = field(default_factory=dict)
    pruning_fit: FitSettings = FitSettings()
    rounding_fit: FitSettings = FitSettings()
    keep_zeros: bool = True
    removed: Collection[int] = ()
    """The numbers of the blocks that are left out."""
    refits_gaps: bool = False
    callbacks: dict[str, Callable[[int, Block, Sequence[Tensor], Outcome], Outcome]] = field(default_factory=dict)
    """For `prune` or `quant`, a method that acts through its callback: on a block's number, its copy and its inputs."""

    @property
    def is_aimed(self) -> bool:
        return self.pruning_fit.aimed or self.rounding_fit.aimed

    @property
    def needs_data(self) -> bool:
        return (
            bool(self.callbacks)
            or self.refits_gaps
            or any(p.solver or p.score for p in self.prunings.values())
            or any(rounding.rule != "nearest" or rounding.searched for rounding in self.roundings.values())
        )

    def within(self, prefix: str) -> "Work":
        prunings = {n.removeprefix(prefix): p for n, p in self.prunings.items() if n.startswith(prefix)}
        roundings = {n.removeprefix(prefix): r for n, r in self.roundings.items() if n.startswith(prefix)}
        return replace(self, prunings=prunings, roundings=roundings)

    def alone(self, name: str, weight: Tensor, stats: LayerStats | None = None) -> Result:
        if name in self.prunings:
            weight = self.prunings[name].apply(weight, self.kept(name, weight, pruned=False), None, None)
        if name not in self.roundings:
            return weight
        return self.roundings[name].apply(weight, self.kept(name, weight, pruned=name in self.prunings), stats, None)

    def kept(self, name: str, weight: Tensor, *, pruned: bool) -> Tensor:
        held = pruned or (self.keep_zeros and has_pruned_zeros(weight))
        return weight != 0 if held else torch.ones_like(weight, dtype=torch.bool)


def weight_in(result: Result) -> Tensor:
    return result.weight() if isinstance(result, Coded) else result


def assign(block: Block, results: Mapping[str, Result]) -> None:
    for name, result in results.items():
        if name in dict(block.inner.named_parameters()):
            block.inner.get_parameter(name).copy_(weight_in(result))
        else:
            layer = block.inner.get_submodule(name)
            layer.get_parameter("weight").copy_(turned(layer, weight_in(result).to(block.device)))


def _nothing_missed(weight: Tensor) -> None:
    return None


def _routed_stats(
    routed: Sequence[Any], number: int, fit: FitSettings, dense: Expert | None = None, ours: Expert | None = None
) -> tuple[LayerStats | None, Missed]:
    """Return the stats of an expert's input, or with its `dense` form and `ours`, those of its last layer's input."""
    moments = Moments()
    for states, chosen, shares in routed:
        tokens, slots = (chosen == number).nonzero(as_tuple=True)
        x, share, error = states[tokens], shares[tokens, slots, None], None
        if dense is not None and ours is not None:
            wanted, x = dense.inner(x), ours.inner(x)
            error = ((wanted - x) * share)[None]
        moments.add((x * share)[None], error)
    if not moments.count:
        return None, _nothing_missed
    stats = LayerStats.of(moments, fit.damping, max(fit.sample_damping, _FEW_TOKENS))
    return stats, (lambda weight: weight @ moments.cross[0]) if fit.aimed and dense is not None else _nothing_missed


class BlockFit:
    """`ours` are the block's inputs in the model as compressed so far, and `dense` those in the dense one.

    Without them, each layer is compressed by its weights alone. The caller switches gradients off.
    """

    def __init__(self, block: Block, ours: Sequence[Tensor], dense: Sequence[Tensor], scratch: Path | None) -> None:
        self.block, self.ours, self.scratch = block, ours, scratch
        self.outcome = Outcome()
        self.results = self.outcome.results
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

    def _stats(self, group: Sequence[str], fit: FitSettings) -> tuple[LayerStats, Missed]:
        first, moments = group[0], Moments()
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
            moments.add(x[None], error[None] if fit.aimed else None)
        stats = LayerStats.of(moments, fit.damping, fit.sample_damping)
        if not fit.aimed:
            return stats, _nothing_missed
        lacking = moments.cross[0]
        return stats, lambda weight: lacking if writes else weight @ lacking

    def _expert_stats(self, fit: FitSettings) -> Iterator[tuple[list[str], LayerStats | None, Missed]]:
        """Yield the stats of each expert's layers, from the tokens that the router sends it, weighted by their shares.

        The damping grows with the inputs for each token. So one with few tokens is rounded much as if it had none.
        """
        for path, experts in self.block.inner.named_modules():
            if not isinstance(experts, Experts) or not self.ours:
                continue
            routed: Spool[Any] = Spool((), self.scratch)
            with experts.register_forward_pre_hook(lambda _, given, routed=routed: routed.append(list(given))):
                for states in self.ours:
                    self.block(states)
            for number, expert in enumerate(experts):
                dense = copy_of(expert)
                for roles in (("gate", "up"), ("down",)):
                    stats = _routed_stats(routed, number, fit, *((dense, expert) if roles == ("down",) else ()))
                    yield [f"{path}.{number}.{role}_proj" for role in roles], *stats

    def _fit(self, work: Work, methods: Mapping[str, Pruning | Rounding], fit: FitSettings) -> None:
        groups, left = self.wiring.groups if self.ours else [], dict(methods)
        alone = [name for name in methods if not any(name in group for group in groups) and not self._is_routed(name)]
        shared = ((group, *self._stats(group, fit)) for group in groups if methods.keys() & group)
        steps = chain([(alone, None, _nothing_missed)], shared, self._expert_stats(fit) if methods else ())
        for group, stats, missed in steps:
            for name in (name for name in group if name in left):
                weight = self._weight(name)
                kept = work.kept(name, weight, pruned=name in self.outcome.patterns)
                self.results[name] = left.pop(name).apply(weight, kept, stats, missed(weight))
                assign(self.block, {name: self.results[name]})

    def _is_routed(self, name: str) -> bool:
        return bool(self.ours) and hasattr(self.block.inner.get_submodule(name), "routed")

    def _tune(self, tunables: Mapping[str, Tunable], fit: FitSettings, rate: float) -> None:
        running = {name for group in self.wiring.groups for name in group}
        if used := {name: tunable for name, tunable in tunables.items() if name in running or self._is_routed(name)}:
            tune(self.block, used, self.ours, self.targets, epochs=fit.epochs, rate=rate)

    def by_callback(self, work: Work, group: str, index: int) -> None:
        if group in work.callbacks:
            found = work.callbacks[group](index, self.block, self.ours, self.outcome)
            self.results |= found.results
            self.outcome.patterns |= found.patterns
            assign(self.block, found.results)

    def prune(self, work: Work) -> None:
        self._fit(work, work.prunings, fit := work.pruning_fit)
        self.outcome.patterns |= {name: pruning.pattern for name, pruning in work.prunings.items()}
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
        if self.results and fit.aimed:  # pruning has made up for what it could, and rounding must not undo that
            self._aim_at(self.ours)
        self._fit(work, work.roundings, fit)
        if fit.aimed and fit.epochs:
            self.targets = targets
            fitted = {name: result for name, result in self.results.items() if isinstance(result, Coded)}

            def tunable(result: Coded) -> Tunable:
                weight = result.weight().reshape(*(scales := result.parts["scales"]).shape, -1)
                return torch.zeros_like(scales), lambda change: (weight * change.exp()[..., None]).flatten(1)

            self._tune(tunables := {name: tunable(result) for name, result in fitted.items()}, fit, _SCALE_RATE)
            self.results |= {name: result.rescaled(tunables[name][0].exp()) for name, result in fitted.items()}
            assign(self.block, self.results)
