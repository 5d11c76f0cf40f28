"""Removing whole channels, so that the model really gets smaller and faster."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from paring.calibration.second_order import refit_for_cuts
from paring.errors import ParingError, ParingWarning, name_some
from paring.formats.nm import check_sparsity
from paring.graph.calls import call, evaluating
from paring.graph.channels.edits import remove_channels
from paring.graph.channels.groups import Removed, scrambled
from paring.graph.channels.trials import is_exact
from paring.graph.inputs import Inputs
from paring.graph.loaders import stored_inputs
from paring.layers.adoption import adopt, uncompiled
from paring.layers.compressed import CompressedLayer
from paring.layers.coverage import warn_if_missed
from paring.layers.folds import find_pairs
from paring.layers.norm import norm_scale
from paring.layers.recipe import recipe_of
from paring.methods.channels.allocation import Counts
from paring.methods.channels.latency import WIDTHS, Deployment, counts_for_latency
from paring.methods.channels.ranking import RankedGroups, cuttable_groups

__all__ = ["ChannelPlanner", "Deployment", "Removed", "cuttable_groups", "prune_channels"]


def _drop_broken_patterns(model: nn.Module) -> None:
    layers, masks = adopt(model), recipe_of(model).get("masks", {})
    broken = [n for n, e in masks.items() if e["pattern"] and not check_sparsity(layers[n].raw_weight, **e["pattern"])]
    for name in broken:
        masks[name]["pattern"] = None
    if broken:
        message = f"removing channels broke the N:M pattern of {name_some(broken)}; remove channels before pruning"
        warnings.warn(message, ParingWarning, stacklevel=3)


def _root_mean_square(layer: CompressedLayer) -> float:
    return float(layer.raw_weight.detach().float().square().mean().sqrt())


@torch.no_grad()
def _restore_sizes(model: nn.Module, example: Inputs, sizes: Mapping[str, float]) -> None:
    """Scale each layer that a batch norm follows back to its size. The model computes what it did."""
    layers = adopt(model)
    shared = {layer.twin for layer in layers.values()}
    for name, path in find_pairs(model, example).items():
        layer, norm = layers[name], cast(Any, model.get_submodule(path))
        if (
            layer.fittable
            and layer not in shared
            and norm.weight is not None
            and _root_mean_square(layer) > sizes[name]
        ):
            factor, before = sizes[name] / _root_mean_square(layer), norm_scale(norm)
            for tensor in (layer.parameter, layer.raw_bias, norm.running_mean, norm.running_var, norm.running_var):
                if tensor is not None:
                    tensor.mul_(factor)
            norm.weight.mul_((before / (factor * norm_scale(norm))).nan_to_num(1.0))  # for the norm's epsilon


class ChannelPlanner(RankedGroups):
    """Ranks each group's channels, plans a cut and makes it."""

    def unreachable(self, macs: float, goal: str = "macs") -> ParingError:
        left, what = (self.macs_left, "MACs") if goal == "macs" else (self.weights_left, goal)
        least = left({group.root: self.counts(group)[-1] for group in self.groups})
        return ParingError(
            f"{self.method}.{goal}={macs} is out of reach: safe cuts leave at least {least:.3f} of the {what} with "
            f"round_to={self.round_to} and max_ratio={self.max_ratio}"
        )

    def for_weights(self, share: float) -> dict[str, int]:
        if (counts := self.by_score(self.weights_left, share)) is None:
            raise self.unreachable(share, "weights")
        return counts

    def for_macs(self, macs: float) -> dict[str, int]:
        """Cut, one step at a time, wherever the least score is lost for each MAC saved."""
        if (counts := self.by_score(self.macs_left, macs)) is None:
            raise self.unreachable(macs)
        return counts

    def for_latency(self, share: float, deployment: Deployment) -> tuple[Counts, float]:
        """The same for time, and the share of the uncut file's time that the cut model's was measured at."""
        return counts_for_latency(self, share, deployment, partial(self.by_score, most=WIDTHS))

    def warn_if_off_target(self, counts: Mapping[str, int], macs: float | None, sparsity: float | None) -> None:
        """Groups that stay whole, and rounding to `round_to`, can leave a plan far from what was asked."""
        layers, notes = adopt(self.model), recipe_of(self.model).get("skipped", [])
        warn_if_missed(self.model, self.method, layers.values())
        by_choice = ("excluded", "the model's output")
        whole = {e["name"] for e in notes if e["method"] == self.method and not e["reason"].endswith(by_choice)}
        widths = [(len(group.layers(self.model, "out")), group) for group in self.groups]
        total = sum(n * group.width for n, group in widths) + sum(
            len(layers[n].raw_weight) for n in whole & set(layers)
        )
        removed, left = sum(n * counts[group.root] for n, group in widths) / total, self.macs_left(counts)
        if sparsity is not None and not 0.7 * sparsity <= removed <= sparsity + 0.15:
            message = f"{removed:.0%} of the channels go instead of {sparsity:.0%}; see round_to and the skipped layers"
        elif macs is not None and left < 0.7 * macs:
            message = f"{left:.0%} of the MACs are left instead of {macs:.0%}; a lower round_to gives finer steps"
        else:
            return
        warnings.warn(message, ParingWarning, stacklevel=3)

    def cut(self, counts: Mapping[str, int], refit_on: Sequence[Inputs] = (), *, rescale: bool = False) -> None:
        """Remove each group's lowest-scoring channels, and record them in the recipe.

        With `refit_on`, least squares first moves as much of their work as it can onto the channels that stay.
        That makes weights larger. `rescale` moves the growth into their norms, for a pruning that ranks across layers.
        """
        if not (cuts := self.cuts(counts)):
            raise ParingError(f"no channel would be removed; ask for more, or lower round_to={self.round_to}")
        if not is_exact(scrambled(self.model), cuts, self.example):
            raise ParingError("the planned cuts are safe one by one but not together; exclude some of the layers")
        sizes = {name: _root_mean_square(layer) for name, layer in adopt(self.model).items()} if rescale else {}
        if refit_on:
            refit_for_cuts(self.model, refit_on, cuts, self.progress, directly=self.score == "obs")
        remove_channels(self.model, cuts)
        recipe_of(self.model).setdefault("channels", []).append(cuts)
        if rescale:
            _restore_sizes(self.model, self.example, sizes)
        _drop_broken_patterns(self.model)
        with evaluating(self.model):
            call(self.model, self.example)


def prune_channels(
    model: nn.Module,
    example_input: Inputs,
    *,
    macs: float | None = None,
    sparsity: float | None = None,
    refit_on: Iterable[Any] = (),
    latency: float | None = None,
    weights: float | None = None,
    deployment: Deployment | None = None,
    **options: Any,
) -> None:
    """Remove channels in place, until the share `macs` of the MACs, `weights` of the weights or `latency` of the
    exported file's time is left, or the share `sparsity` of each group's channels has gone.

    `score="obs"` with `refit_on`, some batches of inputs, loses the least. `deployment` says how the file is timed.
    The other `options` are those of `ChannelPlanner`. Make the optimizer afterwards.
    """
    targets = [target for target in (macs, sparsity, latency, weights) if target is not None]
    if len(targets) != 1 or not 0 < targets[0] < 1:
        raise ParingError("give either macs or sparsity or latency or weights, as a share above 0 and below 1")
    refit_on = stored_inputs(uncompiled(model), refit_on)
    planner = ChannelPlanner(uncompiled(model), example_input, **{"inputs": refit_on, **options})
    if latency is not None:
        counts = planner.for_latency(latency, deployment or Deployment())[0]
    elif weights is not None:
        counts = planner.for_weights(weights)
    else:
        counts = planner.rounded(dict.fromkeys(planner.order, targets[0])) if macs is None else planner.for_macs(macs)
    planner.warn_if_off_target(counts, macs, sparsity)
    planner.cut(counts, refit_on)
