"""Pruning and rounding a block's layers in the order in which they run, each aimed at the dense model's outputs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paring.calibration.blockwise.layer_fits import DAMPING, LayerStats, Pruning, Rounding
from paring.calibration.blockwise.tuning import Tunable, token_weights, tune
from paring.calibration.blockwise.wiring import Wiring, watch, wiring_of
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
"""Maps a weight W to (Y - X W')' X, for the outputs Y to aim at, or to None if the layer aims at its own."""
_GroupStats = tuple[Sequence[str], LayerStats | None, Missed]
"""The layers that share an input, the stats of that input, and what each layer's outputs miss."""
_LEAST_EXPERT_DAMPING = 4.0  # as a `sample_damping`, since an expert sees few tokens
_PRUNED_RATE = 0.005  # the learning rate of kept weights, as a share of their row's root mean square
_SCALE_RATE = 0.001  # the learning rate of scales, as a share of each


@dataclass(frozen=True)
class FitSettings:
    """How a block's layers are fitted while they are pruned, or while they are rounded."""

    aimed: bool = False
    """Whether the fit aims at the dense model's outputs, and not at each layer's own."""
    drift: float = 0.5
    """The share of the residual stream's error that a layer which adds to it makes up for."""
    damping: float = DAMPING
    sample_damping: float = 0.0
    """More damping, for each input for each token: few tokens show correlations that are not there."""
    epochs: int = 0
    """The passes of gradient descent on the whole block that follow an aimed fit."""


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
    """Whether a block is refitted to make up for the removed blocks that follow it."""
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
        """Return the work on the layers whose names have this prefix, under their names without it."""

        def part(methods: Mapping[str, Any]) -> dict[str, Any]:
            return {name.removeprefix(prefix): method for name, method in methods.items() if name.startswith(prefix)}

        return replace(self, prunings=part(self.prunings), roundings=part(self.roundings))

    def alone(self, name: str, weight: Tensor, stats: LayerStats | None) -> Result:
        """Prune and round one weight outside the blocks. Only the rounding uses the `stats`."""
        if name in self.prunings:
            weight = self.prunings[name].apply(weight, self.kept(name, weight, pruned=False), None, None)
        if name not in self.roundings:
            return weight
        return self.roundings[name].apply(weight, self.kept(name, weight, pruned=name in self.prunings), stats, None)

    def kept(self, name: str, weight: Tensor, *, pruned: bool) -> Tensor:
        """Return the mask of the weights that may be other than zero. `pruned` says that this run has pruned it."""
        held = pruned or (self.keep_zeros and has_pruned_zeros(weight))
        return weight != 0 if held else torch.ones_like(weight, dtype=torch.bool)


def weight_in(result: Result) -> Tensor:
    """Return the values that a result stands for."""
    return result.weight() if isinstance(result, Coded) else result


def assign(block: Block, results: Mapping[str, Result]) -> None:
    """Copy the results into the block's parameters."""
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
        x = states[tokens]
        share = shares[tokens, slots, None]
        error = None
        if dense is not None and ours is not None:
            wanted = dense.inner(x)
            x = ours.inner(x)
            error = ((wanted - x) * share)[None]
        moments.add((x * share)[None], error)
    if not moments.count:
        return None, _nothing_missed
    stats = LayerStats.of(moments, fit.damping, max(fit.sample_damping, _LEAST_EXPERT_DAMPING))
    if fit.aimed and dense is not None:
        return stats, lambda weight: weight @ moments.cross[0]
    return stats, _nothing_missed


def _tunable_weight(weight: Tensor) -> Tunable:
    """Let the kept weights move, in units of their row's root mean square."""
    unit = (weight != 0) * weight.square().mean(1, keepdim=True).sqrt()
    return torch.zeros_like(weight), lambda change: torch.addcmul(weight, change, unit)


def _tunable_scales(coded: Coded) -> Tunable:
    """Let the logarithm of each scale move, while the codes stay."""
    scales = coded.parts["scales"]
    weight = coded.weight().reshape(*scales.shape, -1)
    return torch.zeros_like(scales), lambda change: (weight * change.exp()[..., None]).flatten(1)


class BlockFit:
    """Prunes and rounds one block's copy in place, and gathers the `outcome`. The caller switches gradients off.

    `ours` are the block's inputs in the model as compressed so far, and `dense` those in the dense one. Without them,
    each layer is compressed by its weights alone.
    """

    def __init__(self, block: Block, ours: Sequence[Tensor], dense: Sequence[Tensor], scratch: Path | None) -> None:
        self.block = block
        self.ours = ours
        self.scratch = scratch
        self.outcome = Outcome()
        self.results = self.outcome.results
        self.wiring = wiring_of(block, ours[0]) if ours else Wiring([], [])
        self._aim_at(dense)
        self.dense_outputs = self.targets

    def _aim_at(self, inputs: Sequence[Tensor]) -> None:
        """Record the block's outputs on `inputs` as the reconstruction targets, and what its layers read."""
        self.dense_inputs: Spool[list[dict[str, Tensor]]] = Spool((), self.scratch)
        self.targets: Spool[Tensor] = Spool((), self.scratch)
        for states in inputs:
            seen = watch(self.block, self.wiring, states)
            assert seen.output is not None
            self.dense_inputs.append([seen.inputs, seen.streams])
            self.targets.append(seen.output.cpu())

    def _weight(self, name: str) -> Tensor:
        layer = self.block.inner.get_submodule(name)
        return turned(layer, layer.get_parameter("weight")).contiguous()

    def _stats(self, group: Sequence[str], fit: FitSettings) -> tuple[LayerStats, Missed]:
        """Return the stats of the input that a group of layers shares, and what their outputs miss.

        For a lone writer to the residual stream, the error is that of its outputs, with a share of the stream's own.
        For any other group it is that of the inputs, which each layer's weight then maps to its outputs.
        """
        first = group[0]
        writes = len(group) == 1 and first in self.wiring.writers
        moments = Moments()
        for window, states in enumerate(self.ours):
            seen = watch(self.block, self.wiring, states, until=first)
            x = seen.inputs[first]
            if not fit.aimed:
                moments.add(x[None])
                continue
            inputs, streams = self.dense_inputs[window]
            error = inputs[first] - x
            if writes:
                error = error @ self._weight(first).T + fit.drift * (streams[first] - seen.streams[first])
                weights = token_weights(self.targets[window]).reshape(-1, 1).to(x)
                x, error = x * weights, error * weights
            moments.add(x[None], error[None])
        stats = LayerStats.of(moments, fit.damping, fit.sample_damping)
        if not fit.aimed:
            return stats, _nothing_missed
        lacking = moments.cross[0]
        return stats, lambda weight: lacking if writes else weight @ lacking

    def _expert_stats(self, fit: FitSettings) -> Iterator[_GroupStats]:
        """Yield the stats of each expert's layers, from the tokens that the router sends it, weighted by their shares.

        The damping grows with the inputs for each token. So one with few tokens is rounded much as if it had none.
        """
        for path, experts in self.block.inner.named_modules():
            if not isinstance(experts, Experts):
                continue
            routed: Spool[Any] = Spool((), self.scratch)
            with experts.register_forward_pre_hook(lambda _, given, routed=routed: routed.append(list(given))):
                for states in self.ours:
                    self.block(states)
            for number, expert in enumerate(experts):
                assert isinstance(expert, Expert)
                dense = copy_of(expert)
                name = f"{path}.{number}"
                yield [f"{name}.gate_proj", f"{name}.up_proj"], *_routed_stats(routed, number, fit)
                yield [f"{name}.down_proj"], *_routed_stats(routed, number, fit, dense, expert)

    def _groups_in_turn(self, names: Collection[str], fit: FitSettings) -> Iterator[_GroupStats]:
        """Yield the groups that hold these layers, after those layers whose inputs cannot be measured.

        Each group is measured only when it is asked for, so its stats reflect what was done to the earlier ones.
        """
        yield [name for name in names if not self._is_measured(name)], None, _nothing_missed
        for group in self.wiring.groups:
            if any(name in names for name in group):
                yield group, *self._stats(group, fit)
        if names and self.ours:
            yield from self._expert_stats(fit)

    def _fit(self, work: Work, methods: Mapping[str, Pruning | Rounding], fit: FitSettings) -> None:
        """Apply each layer's method, in the order in which the layers run."""
        for group, stats, missed in self._groups_in_turn(methods, fit):
            for name in group:
                if name in methods:
                    weight = self._weight(name)
                    kept = work.kept(name, weight, pruned=name in self.outcome.patterns)
                    self.results[name] = methods[name].apply(weight, kept, stats, missed(weight))
                    assign(self.block, {name: self.results[name]})

    def _is_measured(self, name: str) -> bool:
        """Return whether the layer's inputs can be measured: it is in a group of the wiring, or in an expert."""
        if any(name in group for group in self.wiring.groups):
            return True
        return bool(self.ours) and hasattr(self.block.inner.get_submodule(name), "routed")

    def _tune(self, tunables: Mapping[str, Tunable], fit: FitSettings, rate: float) -> None:
        used = {name: tunable for name, tunable in tunables.items() if self._is_measured(name)}
        if used:
            tune(self.block, used, self.ours, self.targets, epochs=fit.epochs, rate=rate)

    def by_callback(self, work: Work, group: str, index: int) -> None:
        """Let the method of `group`, `prune` or `quant`, act on block `index`, if it does so by a callback."""
        if group in work.callbacks:
            found = work.callbacks[group](index, self.block, self.ours, self.outcome)
            self.results |= found.results
            self.outcome.patterns |= found.patterns
            assign(self.block, found.results)

    def prune(self, work: Work) -> None:
        """Prune the layers one by one, and then tune the kept weights together."""
        fit = work.pruning_fit
        self._fit(work, work.prunings, fit)
        self.outcome.patterns |= {name: pruning.pattern for name, pruning in work.prunings.items()}
        if fit.aimed and fit.epochs:
            tunables = {name: _tunable_weight(self._weight(name).clone()) for name in work.prunings}
            self._tune(tunables, fit, _PRUNED_RATE)
            self.results |= {name: weight_for(change) for name, (change, weight_for) in tunables.items()}
            assign(self.block, self.results)

    def round(self, work: Work) -> None:
        """Round the layers one by one, and then tune their scales together."""
        fit = work.rounding_fit
        if self.results and fit.aimed:  # pruning has made up for what it could, and rounding must not undo that
            self._aim_at(self.ours)
        self._fit(work, work.roundings, fit)
        if fit.aimed and fit.epochs:
            self.targets = self.dense_outputs
            fitted = {name: result for name, result in self.results.items() if isinstance(result, Coded)}
            tunables = {name: _tunable_scales(result) for name, result in fitted.items()}
            self._tune(tunables, fit, _SCALE_RATE)
            self.results |= {name: fitted[name].rescaled(change.exp()) for name, (change, _) in tunables.items()}
            assign(self.block, self.results)
