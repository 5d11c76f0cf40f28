"""The groups that can be cut, the order in which their channels go, and what a cut saves."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from paring.calibration.channel_damage import Order, order_by_damage
from paring.errors import ParingError, require_choice
from paring.graph.channels.edits import PlainCuts, width_of
from paring.graph.channels.groups import ChannelGroup, channel_groups, cuts_for, scrambled
from paring.graph.channels.read_weights import read_layers
from paring.graph.channels.ties import FIXED_WIDTH
from paring.graph.channels.trials import verdicts
from paring.graph.inputs import Inputs
from paring.graph.weights import TABLES
from paring.layers.adoption import make_compressible
from paring.layers.compressed import CompressedLayer
from paring.layers.macs import layer_macs
from paring.layers.masks import keep_zeros
from paring.layers.recipe import note_fallback, note_skipped, recipe_of
from paring.layers.selection import matching, nothing_to_do
from paring.methods.channels.allocation import Counts, Left, allocate
from paring.methods.channels.scores import CLASSIFICATION_LOSS, SCORES, Loss, taylor_scores, weight_scores
from paring.system.progress import OccasionalLines, Progress, counted


def _obstacles(
    model: nn.Module, groups: Sequence[ChannelGroup], layers: Mapping[str, CompressedLayer], excluded: set[str]
) -> dict[str, str]:
    """Return why each group must stay whole, by its root, for the groups where that is known without a trial cut."""
    masked = {name for name in read_layers(model) if layers[name].live_mask is not None}
    reasons = {}
    for group in groups:
        if excluded_producers := excluded.intersection(group.producers):
            reasons[group.root] = f"its channels are tied to {min(excluded_producers)}, which is excluded"
        elif masked.intersection(member.name for member in group.members):
            reasons[group.root] = "its parent reads a weight that is masked already"
        elif reason := group.obstacle or group.mixed:
            reasons[group.root] = reason
        elif group.width < 2 * group.parts or group.root not in layers:
            reasons[group.root] = "it has no channel to spare"
    return reasons


def _cuttable_groups(
    model: nn.Module, example: Inputs, exclude: Collection[str], progress: Progress, method: str
) -> list[ChannelGroup]:
    """Return the groups whose channels can be removed. The others are noted as skipped."""
    layers = make_compressible(model, example)
    keep_zeros(model)
    if any(entry["pattern"] and not entry.get("inherited") for entry in recipe_of(model).get("masks", {}).values()):
        raise ParingError("remove channels before adding masks with a pattern, whose groups a cut would break up")
    excluded = matching(model, exclude, f"{method}.exclude")
    all_groups = channel_groups(model, example)
    reasons = _obstacles(model, all_groups, layers, excluded)
    candidates = [group for group in all_groups if group.root not in reasons]
    trial_results = verdicts(scrambled(model), candidates, example)
    groups = []
    for group, safe in zip(counted(candidates, "Trying cuts", progress), trial_results, strict=True):
        if safe:
            groups.append(group)
        else:
            reasons[group.root] = "a trial cut changed what the other channels compute, or did not run"
    producers = {group.root: group.producers for group in all_groups}
    skipped = {name: reason for root, reason in reasons.items() for name in producers[root]}
    in_some_group = {name for group in all_groups for name in group.producers}
    for name, layer in layers.items():
        if name not in in_some_group and not isinstance(layer, TABLES) and not name.endswith("out_proj"):
            plain = width_of(layer, "out") is not None and not layer.exposed
            skipped[name] = FIXED_WIDTH if plain else "its weight is recurrent, computed, or read by its parent"
    for name, reason in skipped.items():
        note_skipped(model, name, method, "excluded" if name in excluded else reason)
    if not groups:
        raise nothing_to_do(model, method)
    return groups


class RankedGroups:
    """Ranks the channels of each group that can be cut, and works out what a cut would cost and save."""

    def __init__(
        self,
        model: nn.Module,
        example_input: Inputs,
        *,
        score: str = "l1",
        round_to: int = 8,
        max_ratio: float = 0.9,
        exclude: Collection[str] = (),
        batches: Sequence[Any] = (),
        loss: Loss = CLASSIFICATION_LOSS,
        progress: Progress | None = None,
        group: str = "prune",
        inputs: Sequence[Inputs] = (),
    ) -> None:
        require_choice("score", score, SCORES)
        if score == "taylor" and not batches:
            raise ParingError("the Taylor score needs batches of labelled data")
        if score == "obs" and not inputs:
            inputs = [batch if isinstance(batch, Tensor) else batch[0] for batch in batches]
            if not inputs:
                raise ParingError("score='obs' needs batches of the model's inputs, as refit_on or inputs")
        if round_to < 1:
            raise ParingError(f"round_to={round_to} must be at least 1")
        self.model = model
        self.example = example_input
        self.round_to = round_to
        self.max_ratio = max_ratio
        self.method = group  # "shrink" or "prune": the section of the config, which notes and messages name
        self.score = score
        self.progress = progress or OccasionalLines()
        self.groups = _cuttable_groups(model, example_input, exclude, self.progress, group)
        self.macs, self.total_macs = layer_macs(model, example_input)
        self.sizes = {name: layer.raw_weight.numel() for name, layer in make_compressible(model).items()}
        self.macs |= {name: 0 for name in self.sizes if isinstance(model.get_submodule(name), nn.MultiheadAttention)}
        self.order = self._rank(batches, loss, inputs)
        # For each group, entry k is the total damage of removing k channels from each of its parts.
        self._damage = {root: [0.0, *order.costs.cumsum(0).tolist()] for root, order in self.order.items()}
        self._shares = [
            (g.root, (member.name, member.side), int((member.channels >= 0).sum()) / g.width)
            for g in self.groups
            for member in g.members
            if member.name in self.macs and member.side in ("in", "out")
        ]
        """Has a (root, (layer, side), ratio) for each side of a layer in a group.

        The ratio is how many channels that side loses for each channel that the group loses.
        """
        self._widths = {
            (name, side): width_of(model.get_submodule(name), side) or 1 for _, (name, side), _ in self._shares
        }

    def _rank(self, batches: Sequence[Any], loss: Loss, inputs: Sequence[Inputs]) -> dict[str, Order]:
        """Return the order in which each group's channels are removed, with the score that is lost at each step."""
        model = self.model
        if self.score == "taylor":
            scores = taylor_scores(model, self.groups, counted(batches, "Scoring channels", self.progress), loss)
        else:
            scores = {group.root: weight_scores(model, group, self.score) for group in self.groups}
        orders = {}
        for group in self.groups:
            ranked = scores[group.root].cpu().reshape(group.parts, -1).sort(stable=True)
            orders[group.root] = Order(ranked.indices, ranked.values.sum(0).double())
        if self.score == "obs":
            refitted = order_by_damage(model, self.groups, inputs, self.progress)
            for root in orders.keys() - refitted.keys():
                note_fallback(model, root, "scored by L1: no layer that reads its channels can be refitted")
            orders |= refitted
        return orders

    def counts(self, group: ChannelGroup, most: int | None = None) -> list[int]:
        """Return the numbers of channels that the group may lose, rising from 0.

        Each leaves a width that is a multiple of `round_to`. With `most`, the step between the widths is doubled until
        there are at most that many.
        """
        # One channel of the group may stand for a bundle of a layer's channels, such as a whole attention head.
        bundle = min(member.channels.shape[1] for member in (*group.readers.values(), *group.producers.values()))
        step = math.lcm(self.round_to // math.gcd(self.round_to, bundle), group.parts)
        while most is not None and group.width > most * step:
            step *= 2
        options = [group.width - left for left in range(step, group.width, step)]
        return [0, *sorted(count for count in options if count <= self.max_ratio * group.width)]

    def rounded(self, ratios: Mapping[str, float]) -> Counts:
        """Return the allowed count nearest to each group's ratio."""
        counts = {}
        for group in self.groups:
            wanted = ratios.get(group.root, 0) * group.width
            counts[group.root] = min(self.counts(group), key=lambda count: abs(count - wanted))
        return counts

    def channels_gone(self, counts: Counts) -> dict[tuple[str, str], int]:
        """Return how many channels each layer loses, by (layer, side), where the side is "in" or "out"."""
        gone = dict.fromkeys(self._widths, 0)
        for root, side, share in self._shares:
            gone[side] += round(counts[root] * share)
        return gone

    def other_macs_gone(self, counts: Counts) -> float:
        """Return the MACs that the cut saves outside the layers."""
        return sum(group.macs * counts[group.root] / group.width for group in self.groups)

    def _saved(self, costs: Mapping[str, int], counts: Counts) -> float:
        """Return how much of the layers' `costs` the cut saves.

        If a layer loses both inputs and outputs, the shares that the two sides leave are multiplied.
        """
        left = dict.fromkeys(self.macs, 1.0)
        for (name, side), gone in self.channels_gone(counts).items():
            left[name] *= 1 - gone / self._widths[name, side]
        return sum(costs[name] * (1 - share) for name, share in left.items())

    def macs_left(self, counts: Counts) -> float:
        """Return the share of the model's MACs that remains."""
        return 1 - (self._saved(self.macs, counts) + self.other_macs_gone(counts)) / self.total_macs

    def weights_left(self, counts: Counts) -> float:
        return 1 - self._saved(self.sizes, counts) / sum(self.sizes.values())

    def damage(self, root: str, count: int) -> float:
        """Return the score that is lost if `count` of the group's channels are removed."""
        parts = len(self.order[root].channels)
        return self._damage[root][count // parts]

    def by_score(self, left: Left, target: float, most: int | None = None) -> Counts | None:
        """Cut wherever the least score is lost for what is saved, until `left` is at most `target`.

        `most` limits the number of widths that each group may have, and lets one step go to any of them.
        """
        options = {group.root: self.counts(group, most) for group in self.groups}
        return allocate(options, self.damage, left, target, most or 1, thorough=self.score == "obs" or most is not None)

    def uniformly(self, left: Left, target: float) -> Counts | None:
        """Cut the same share of each group: the smallest share with which `left` is at most `target`."""
        plans = (self.rounded(dict.fromkeys(self.order, percent / 100)) for percent in range(101))
        return next((counts for counts in plans if left(counts) <= target), None)

    def cuts(self, counts: Counts) -> PlainCuts:
        """Return the channels to remove from each module, which are the lowest-ranked ones of each group."""
        removed = {}
        for group in self.groups:
            places = self.order[group.root].channels[:, : counts[group.root] // group.parts]
            removed[group.root] = group.channels_at(places)
        return cuts_for(self.groups, removed)
