"""Removing whole channels, so that the model really gets smaller and faster.

A "group" is a set of layers that must lose the same channels, such as two convs whose outputs are added. Its
`producers` are the layers that write those channels, and its `root` names it. A plan, `Counts`, says how many channels
each group loses. The model's recipe records the cuts, so that a checkpoint can make them again. MACs are
multiply-accumulates.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from paring.calibration.second_order import refit_for_cuts
from paring.errors import ParingError, name_some, warn
from paring.formats.nm import check_sparsity
from paring.graph.calls import probe
from paring.graph.channels.edits import remove_channels
from paring.graph.channels.groups import scrambled
from paring.graph.channels.trials import is_exact
from paring.graph.inputs import Inputs
from paring.graph.loaders import stored_inputs
from paring.layers.adoption import uncompiled
from paring.layers.compressed import CompressedLayer, layer_at, refittable_layers
from paring.layers.coverage import warn_if_missed
from paring.layers.folds import find_pairs
from paring.layers.norm import norm_scale
from paring.layers.recipe import recipe_of, skipped_by
from paring.methods.channels.allocation import Allocation, Counts
from paring.methods.channels.latency import Deployment, cut_for_latency
from paring.methods.channels.ranking import RankedGroups
from paring.records.summaries import Figures

# Each skipped layer is noted with a reason. A reason with one of these endings is no surprise to the user: they have
# excluded the layer or one that is tied to it, or its channels are the model's output.
_EXPECTED_SKIPS = ("excluded", "the model's output")


def _drop_broken_patterns(model: nn.Module) -> None:
    """Take the N:M patterns that a cut has broken out of the recipe, with a warning."""
    broken = []
    for name, entry in recipe_of(model).get("masks", {}).items():
        if entry["pattern"] and not check_sparsity(layer_at(model, name).raw_weight, **entry["pattern"]):
            entry["pattern"] = None
            broken.append(name)
    if broken:
        message = f"removing channels broke the N:M pattern of {name_some(broken)}; remove channels before pruning"
        warn(message, stacklevel=3)


def _root_mean_square(layer: CompressedLayer) -> float:
    return float(layer.raw_weight.detach().float().square().mean().sqrt())


@torch.no_grad()
def _restore_magnitudes(model: nn.Module, example: Inputs, earlier_rms: Figures) -> None:
    """Where a layer's weight has grown and a batch norm follows it, scale it down to its earlier root mean square.

    The norm is adjusted to match, so the model computes the same as before.
    """
    layers = refittable_layers(model)
    for name, norm_name in find_pairs(model, example).items():
        norm: Any = model.get_submodule(norm_name)
        if name not in layers or norm.weight is None:
            continue
        layer = layers[name]
        rms = _root_mean_square(layer)
        if rms > earlier_rms[name]:
            factor = earlier_rms[name] / rms
            scale_before = norm_scale(norm)  # the norm's weight / sqrt(running variance + epsilon)
            # The variance is listed twice, since it goes with the square of the factor.
            for tensor in (layer.parameter, layer.raw_bias, norm.running_mean, norm.running_var, norm.running_var):
                if tensor is not None:
                    tensor.mul_(factor)
            # The norm's epsilon was not scaled with its variance, so its weight makes up for the small difference.
            norm.weight.mul_((scale_before / (factor * norm_scale(norm))).nan_to_num(nan=1.0))


class ChannelPlanner(RankedGroups):
    """Plans a cut and makes it. The base class finds the groups, ranks their channels, and works out what a cut saves.

    Its `rounded` turns a ratio for each group into the nearest allowed counts. Those leave widths that are multiples of
    `round_to`, and take at most `max_ratio` of a group. Its `method` is the config's section that messages name.
    """

    def for_share(self, goal: str, share: float, allocation: Allocation | None = None) -> Counts:
        """Plan a cut that meets `share`. The `goal` says of what: "macs", "weights" or "sparsity".

        For "macs" and "weights", the default `allocation` cuts wherever the least score is lost for what is saved.
        """
        if goal == "sparsity":  # every group loses the same share, and `order` has an entry for each group
            return self.rounded(dict.fromkeys(self.order, share))
        # `left(counts)` is the share of that cost that a cut leaves.
        left, cost = (self.macs_left, "MACs") if goal == "macs" else (self.weights_left, goal)
        counts = (allocation or self.by_score)(left, share)
        if counts is None or left(counts) > share:
            least = left(self.rounded(dict.fromkeys(self.order, 1)))  # a ratio of 1 gives the deepest allowed cut
            raise ParingError(
                f"{self.method}.{goal}={share} is out of reach: safe cuts leave at least {least:.3f} of the {cost} "
                f"with round_to={self.round_to} and max_ratio={self.max_ratio}"
            )
        return counts

    def warn_if_off_target(self, counts: Counts, macs: float | None, sparsity: float | None) -> None:
        """Warn if the plan is far from the goal, which `round_to` or groups that must stay whole can cause."""
        # This is a separate warning, for a model in which many weights belong to no layer that Paring can compress.
        warn_if_missed(self.model, self.method, self.layers.values())
        # Find the layers that the user would expect to be cut, but that were skipped. They count towards the total.
        unexpectedly_skipped = {
            note["name"] for note in skipped_by(self.model, self.method) if not note["reason"].endswith(_EXPECTED_SKIPS)
        }
        # `total` and `gone` count output channels.
        total = sum(len(self.layers[name].raw_weight) for name in unexpectedly_skipped & self.layers.keys())
        gone = 0
        for group in self.groups:
            producers = len(group.producers)
            total += producers * group.width
            gone += producers * counts[group.root]
        share_gone = gone / total
        macs_left = self.macs_left(counts)
        # "Far" means under 70% of the goal, or for `sparsity` also more than 15 points above it.
        if sparsity is not None and not 0.7 * sparsity <= share_gone <= sparsity + 0.15:
            warn(
                f"{share_gone:.0%} of the channels go instead of {sparsity:.0%}; see round_to and the skipped layers",
                stacklevel=3,
            )
        elif macs is not None and macs_left < 0.7 * macs:
            warn(
                f"{macs_left:.0%} of the MACs are left instead of {macs:.0%}; a lower round_to gives finer steps",
                stacklevel=3,
            )

    def cut(self, counts: Counts, refit_on: Sequence[Inputs] = (), *, rescale: bool = False) -> None:
        """Remove each group's lowest-scoring channels, and record them in the recipe.

        With `refit_on`, least squares first moves as much of their work as it can onto the channels that stay. That
        makes weights larger, which would mislead a later pruning that ranks weights across layers. `rescale` therefore
        moves the growth into the batch norms.
        """
        cuts = self.cuts(counts)  # the indices of the channels to remove from each module
        if not cuts:
            raise ParingError(f"no channel would be removed; ask for more, or lower round_to={self.round_to}")
        # Refuse the cuts if, on a copy with random weights, removing the channels differs from masking them.
        if not is_exact(scrambled(self.model), cuts, self.example):
            raise ParingError("the planned cuts are safe one by one but not together; exclude some of the layers")
        rms_before = {name: _root_mean_square(layer) for name, layer in self.layers.items()}
        if refit_on:
            # `directly` solves each layer in one step where that is possible, and does not iterate.
            refit_for_cuts(self.model, refit_on, cuts, self.progress, directly=self.score == "obs")
        remove_channels(self.model, cuts)
        recipe_of(self.model).setdefault("channels", []).append(cuts)
        if rescale:
            _restore_magnitudes(self.model, self.example, rms_before)
        _drop_broken_patterns(self.model)
        probe(self.model, self.example)  # fails now if the cut model cannot run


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
    """Remove channels in place, until one of these goals is met:

    - `macs`, `weights` or `latency`: this share of the MACs, of the weights or of the exported file's time is left.
    - `sparsity`: this share of each group's channels has been removed.

    The model loses least with `score="obs"` and some batches of inputs as `refit_on`. `deployment` says how the file is
    timed. The other `options` are those of `ChannelPlanner`. Create the optimizer after this call.
    """
    goals = {"macs": macs, "sparsity": sparsity, "latency": latency, "weights": weights}
    set_goals = {goal: share for goal, share in goals.items() if share is not None}
    if len(set_goals) != 1 or not all(0 < share < 1 for share in set_goals.values()):
        raise ParingError("give either macs or sparsity or latency or weights, as a share above 0 and below 1")
    model = uncompiled(model)
    refit_on = stored_inputs(model, refit_on)
    # The score "obs" needs `inputs`. They are the batches of `refit_on`, unless `options` has others.
    planner = ChannelPlanner(model, example_input, **{"inputs": refit_on, **options})
    if latency is not None:
        counts = cut_for_latency(planner, latency, deployment or Deployment()).counts
    else:
        goal, share = set_goals.popitem()
        counts = planner.for_share(goal, share)
    planner.warn_if_off_target(counts, macs, sparsity)
    planner.cut(counts, refit_on)
