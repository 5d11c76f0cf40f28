"""Pruning and rounding a block's layers, in the order in which they run.

In an "aimed" fit, each layer is fitted to give what it gave in the dense model, and so makes up for the errors of the
layers before it. A block's `Wiring` lists its groups, which are layers that share an input, and its writers, which are
the layers whose outputs are added to the residual stream. A layer's "stats" are the moments of its inputs.

`Work` says how each layer is pruned and rounded. A layer's "result" is its new weight, which is `Coded` (codes and
scales) if it is rounded. `States` has the hidden states of each window of text, in a list that can spill to disk.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from paring.calibration.blockwise.layer_fits import LayerRounding, LayerStats, Pruning
from paring.calibration.blockwise.tuning import Tunable, token_weights, tune
from paring.calibration.blockwise.wiring import Wiring, watch, wiring_of
from paring.calibration.blockwise.work import FitSettings, Outcome, Result, Work, dequantized
from paring.calibration.moments import Moments
from paring.errors import ParingError
from paring.formats.coded import Coded
from paring.graph.blocks import Block, States, weight_of
from paring.graph.calls import copy_of
from paring.graph.experts import Expert, Experts
from paring.graph.spool import Spool
from paring.graph.trees import NamedTensors

_GroupStats = tuple[Sequence[str], LayerStats | None]
"""The names of the layers that share an input, and the stats of that input, or None if it was not measured."""
_LEAST_EXPERT_DAMPING = 4.0  # the lowest `sample_damping` for an expert, since an expert sees few tokens
_KEPT_WEIGHT_RATE = 0.005  # the learning rate of kept weights, as a share of their row's root mean square
_SCALE_RATE = 0.001  # the learning rate of scales, as a share of each scale


def assign(block: Block, results: Mapping[str, Result]) -> None:
    """Copy the results into the block's parameters."""
    parameters = dict(block.inner.named_parameters())
    for name, result in results.items():
        target = parameters[name] if name in parameters else weight_of(block.inner, name)
        target.copy_(dequantized(result))


def _routed_stats(
    routed: Sequence[Any], number: int, fit: FitSettings, dense_and_current: tuple[Expert, Expert] | None = None
) -> LayerStats | None:
    """Return the stats of the input of expert `number`, or None if no token is routed to it.

    `routed` has the arguments of each call of `Experts`: the tokens' states, the experts chosen for each token, and
    those experts' shares in its output. If `dense_and_current` has the dense expert and the expert as it is now, the
    stats are instead those of the input of the expert's last layer, `down_proj`.
    """
    moments = Moments()
    for states, chosen, shares in routed:
        tokens, slots = (chosen == number).nonzero(as_tuple=True)  # a slot is a place among a token's chosen experts
        x = states[tokens]
        share = shares[tokens, slots, None]
        error = None
        if dense_and_current is not None:
            dense, current = dense_and_current
            dense_x = dense.inner(x)  # what the expert's first two layers give
            x = current.inner(x)
            if fit.aimed:
                error = ((dense_x - x) * share)[None]
        moments.add((x * share)[None], error)  # `[None]` adds the axis for conv groups that `Moments` expects
    if not moments.count:
        return None
    return LayerStats.of(moments, max(fit.sample_damping, _LEAST_EXPERT_DAMPING), fit.damping)


def _tunable_weight(weight: Tensor) -> Tunable:
    """Return a tunable that changes the non-zero weights, in units of their row's root mean square.

    A tunable is a pair: the change to learn, which starts at zero, and a function that gives the weight for a change.
    """
    unit = (weight != 0) * weight.square().mean(1, keepdim=True).sqrt()
    return torch.zeros_like(weight), lambda change: torch.addcmul(weight, change, unit)


def _tunable_scales(coded: Coded) -> Tunable:
    """Return a tunable that changes the logarithm of each scale, while the codes stay as they are."""
    scales = coded.parts["scales"]
    weight = coded.weight().reshape(*scales.shape, -1)
    return torch.zeros_like(scales), lambda change: (weight * change.exp()[..., None]).flatten(1)


class BlockFit:
    """Prunes and rounds one block's copy in place, and gathers the `outcome`. The caller switches gradients off.

    `compressed_inputs` are the block's inputs in the model as compressed so far. If there are none, each layer is
    compressed by its weights alone. `dense` are the block's inputs in the dense model, which only an aimed fit needs.
    """

    def __init__(self, block: Block, compressed_inputs: States, dense: States) -> None:
        self.block = block
        self.compressed_inputs = compressed_inputs
        self.outcome = Outcome()
        self.wiring = wiring_of(block, compressed_inputs[0]) if compressed_inputs else Wiring(groups=[], writers=[])
        self._record_targets(dense)
        self.dense_outputs = self.targets  # these stay, whereas `_round` may replace the targets

    def _record_targets(self, inputs: States) -> None:
        """Run the block as it is now on `inputs`, and record what the later fits aim at.

        `targets` gets the block's outputs. `target_inputs` gets each group's input and each writer's residual stream.
        """
        self.target_inputs: Spool[list[NamedTensors]] = Spool((), inputs.folder)  # empty; may spill to that folder
        self.targets: States = Spool((), inputs.folder)
        for states in inputs:
            recorded = watch(self.block, self.wiring, states)
            self.target_inputs.append([recorded.inputs, recorded.streams])
            self.targets.append(recorded.output.cpu())

    def _weight(self, name: str) -> Tensor:
        return weight_of(self.block.inner, name).contiguous()

    def _apply_results(self, results: Mapping[str, Result]) -> None:
        """Add the results to the outcome, and put them into the block."""
        self.outcome.results |= results
        assign(self.block, results)

    def _stats(self, group: Sequence[str], fit: FitSettings) -> LayerStats:
        """Return the stats of the input that a group of layers shares.

        In an aimed fit, the stats include the error to make up for. If the group is a single layer that writes to the
        residual stream, that is the error of the layer's outputs, plus the share `fit.drift` of the error in the
        stream. For any other group it is the error of the inputs, which each layer's weight then maps to its outputs.
        """
        first = group[0]
        is_lone_writer = len(group) == 1 and first in self.wiring.writers
        moments = Moments()
        for window, states in enumerate(self.compressed_inputs):
            recorded = watch(self.block, self.wiring, states, until=first)
            x = recorded.inputs[first]
            if not fit.aimed:
                moments.add(x[None])
                continue
            target_inputs, target_streams = self.target_inputs[window]
            error = target_inputs[first] - x
            if is_lone_writer:
                error = error @ self._weight(first).T + fit.drift * (target_streams[first] - recorded.streams[first])
                emphasis = token_weights(self.targets[window]).reshape(-1, 1).to(x)  # one over each token's size
                x = x * emphasis
                error = error * emphasis
            moments.add(x[None], error[None])
        return LayerStats.of(moments, fit.sample_damping, fit.damping, is_output_error=is_lone_writer)

    def _expert_stats(self, fit: FitSettings) -> Iterator[_GroupStats]:
        """Yield the stats of each expert's layers, from the tokens that the router sends it, weighted by their shares.

        The fewer tokens an expert sees, the more it is damped. So an expert with few tokens is rounded much as if there
        were no data.
        """
        for path, experts in self.block.inner.named_modules():
            if not isinstance(experts, Experts):
                continue
            routed: Spool[Any] = Spool((), self.compressed_inputs.folder)
            # Run the block once, to record the arguments of each call of these experts.
            with experts.register_forward_pre_hook(lambda _, args, routed=routed: routed.append(list(args))):
                for states in self.compressed_inputs:
                    self.block(states)
            for number, expert in enumerate(experts):
                assert isinstance(expert, Expert)
                dense = copy_of(expert)
                name = f"{path}.{number}"
                # The caller compresses the first two layers before it asks for the stats of the third.
                yield [f"{name}.gate_proj", f"{name}.up_proj"], _routed_stats(routed, number, fit)
                yield [f"{name}.down_proj"], _routed_stats(routed, number, fit, (dense, expert))

    def _groups_in_turn(self, names: Collection[str], fit: FitSettings) -> Iterator[_GroupStats]:
        """Yield each group that has one of the layers in `names`, with its stats.

        The layers whose inputs cannot be measured come first, without stats, and the experts come last. Each group is
        measured only when it is asked for, so its stats reflect what was done to the earlier groups.
        """
        yield [name for name in names if not self._is_measured(name)], None
        for group in self.wiring.groups:
            if any(name in names for name in group):
                yield group, self._stats(group, fit)
        if names and self.compressed_inputs:
            yield from self._expert_stats(fit)

    def _fit(self, work: Work, methods: Mapping[str, Pruning | LayerRounding], fit: FitSettings) -> None:
        """Apply each layer's method, in the order in which the layers run."""
        for group, stats in self._groups_in_turn(methods, fit):
            for name in group:
                if name in methods:
                    weight = self._weight(name)
                    # This mask is False at the zeros that an earlier pruning made, and that must stay.
                    kept = work.kept(weight, pruned=name in self.outcome.patterns)
                    self._apply_results({name: methods[name].apply(weight, kept, stats)})

    def _is_measured(self, name: str) -> bool:
        """Return whether the layer's inputs can be measured: it is in a group of the wiring, or in an expert."""
        if any(name in group for group in self.wiring.groups):
            return True
        # An expert's layers are marked `routed`.
        return bool(self.compressed_inputs) and hasattr(self.block.inner.get_submodule(name), "routed")

    def _tune(self, tunables: Mapping[str, Tunable], fit: FitSettings, rate: float) -> None:
        """Tune the measured layers together. This always aims at the dense model's outputs."""
        used = {name: tunable for name, tunable in tunables.items() if self._is_measured(name)}
        if used:
            tune(self.block, used, self.compressed_inputs, self.dense_outputs, epochs=fit.epochs, rate=rate)

    def _prune(self, work: Work) -> None:
        """Prune the layers one by one, and then tune the kept weights together."""
        fit = work.pruning_fit
        self._fit(work, work.prunings, fit)
        self.outcome.patterns |= work.patterns
        if fit.aimed and fit.epochs:
            tunables = {name: _tunable_weight(self._weight(name).clone()) for name in work.prunings}
            self._tune(tunables, fit, _KEPT_WEIGHT_RATE)
            self._apply_results({name: weight_for(change) for name, (change, weight_for) in tunables.items()})

    def _round(self, work: Work) -> None:
        """Round the layers one by one, and then tune their scales together."""
        fit = work.rounding_fit
        results = self.outcome.results
        if results and fit.aimed:  # there are results if the block has been pruned
            # Aim at the pruned block. Pruning has made up for what error it could, and rounding must not undo that.
            self._record_targets(self.compressed_inputs)
        self._fit(work, work.roundings, fit)
        if fit.aimed and fit.epochs:
            fitted = {name: result for name, result in results.items() if isinstance(result, Coded)}
            tunables = {name: _tunable_scales(result) for name, result in fitted.items()}
            self._tune(tunables, fit, _SCALE_RATE)
            self._apply_results({name: fitted[name].rescaled(change.exp()) for name, (change, _) in tunables.items()})

    def run(self, work: Work, index: int) -> None:
        """Prune the block, whose number is `index`, and then round it.

        A step may have a callback, which is a general compression method that treats the block as a model. It runs
        before this class's own layer-by-layer fit.
        """
        try:
            for step, solve in {"prune": self._prune, "quant": self._round}.items():
                if step in work.callbacks:
                    callback_outcome = work.callbacks[step](index, self.block, self.compressed_inputs, self.outcome)
                    self._apply_results(callback_outcome.results)
                    self.outcome.patterns |= callback_outcome.patterns
                solve(work)
        except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
            raise ParingError(f"block {index} cannot be solved; raise the damping. {error}") from error
