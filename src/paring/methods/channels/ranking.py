"""The groups of channels that can be cut, the order in which their channels are removed, and what a cut saves.

A group holds channels that must be removed together, such as a conv's outputs (a producer), its batch norm, and the
next conv's inputs (a reader). It is named by its `root`, which is its first producer. A grouped conv divides a group
into `parts` of `run` channels each, and every part must lose equally many.

A cut is given as `Counts`: the number of channels that each group loses. Its damage is the sum of the importance scores
of those channels. A `Left` is a function that takes a cut, and returns the share of some cost that is left after it.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from paring.algorithms.budgets import Ratios
from paring.calibration.channel_damage import Order, order_by_damage
from paring.errors import ParingError, require_choice
from paring.graph.channels.edits import PlainCuts, width_of
from paring.graph.channels.groups import ChannelGroup, channel_groups, cuts_for, scrambled
from paring.graph.channels.read_weights import exposed_linear_layers
from paring.graph.channels.ties import FIXED_WIDTH
from paring.graph.channels.trials import verdicts
from paring.graph.inputs import Inputs
from paring.graph.weights import TABLES
from paring.layers.adoption import make_compressible
from paring.layers.macs import layer_macs
from paring.layers.masks import keep_zeros
from paring.layers.recipe import note_fallback, note_skipped, recipe_of
from paring.layers.selection import matching, nothing_to_do
from paring.methods.channels.allocation import Counts, Left, allocate
from paring.methods.channels.scores import CLASSIFICATION_LOSS, SCORES, Loss, taylor_scores, weight_scores
from paring.system.progress import Progress, counted

LayerSide = tuple[str, str]
"""A layer's name, and "in" for its inputs or "out" for its outputs."""


@dataclass
class RankedGroups:
    """Ranks the channels of each group that can be cut, and works out what a cut would cost and save."""

    model: nn.Module
    example: Inputs
    score: str = "l1"
    round_to: int = 8  # widths stay multiples of this
    max_ratio: float = 0.9  # the largest share of its channels that a group may lose
    exclude: Collection[str] = ()
    batches: Sequence[Any] = ()
    """The labelled data on which the Taylor score takes its `loss`."""
    loss: Loss = CLASSIFICATION_LOSS
    inputs: Sequence[Inputs] = ()
    """The data for the score `obs` (Optimal Brain Surgeon), which allows for refitting the layers that read a group."""
    progress: Progress | None = None
    method: str = "prune"
    """The section of the config that notes and messages name: "shrink" or "prune"."""

    def __post_init__(self) -> None:
        require_choice("score", self.score, SCORES)
        if self.score == "taylor" and not self.batches:
            raise ParingError("the Taylor score needs batches of labelled data")
        if self.score == "obs" and not self.inputs:
            raise ParingError("score='obs' needs batches of the model's inputs, as refit_on or inputs")
        if self.round_to < 1:
            raise ParingError(f"round_to={self.round_to} must be at least 1")
        self.layers = make_compressible(self.model, self.example)
        self.groups = self._cuttable_groups()
        self.macs, self.total_macs = layer_macs(self.model, self.example)
        # `layer_macs` has no count for an attention module. Each gets an entry, so that its sides are listed below.
        self.macs |= {name: 0 for name, layer in self.layers.items() if isinstance(layer, nn.MultiheadAttention)}
        self.sizes = {name: layer.raw_weight.numel() for name, layer in self.layers.items()}
        self.order = self._rank()
        # For each group, entry k is the total damage of removing k channels from each of its parts.
        self._damage = {root: [0.0, *order.costs.cumsum(0).tolist()] for root, order in self.order.items()}
        # A group's `members` are the modules that share its channels. For each member that is a layer's input or
        # output, this has (the group's root, the `LayerSide`, the channels that it loses for each one that the group
        # loses). `member.channels` lists the member's own channels for each of the group's, and is padded with -1.
        self._sides = [
            (group.root, (member.name, member.side), int((member.channels >= 0).sum()) / group.width)
            for group in self.groups
            for member in group.members
            if member.name in self.macs and member.side in ("in", "out")
        ]
        # The number of channels on each of those sides. `width_of` gives None for a module that it cannot edit.
        self._widths = {
            (name, side): width_of(self.model.get_submodule(name), side) or 1 for _, (name, side), _ in self._sides
        }

    def _cuttable_groups(self) -> list[ChannelGroup]:
        """Return the groups whose channels can be removed. The layers of the others are noted as skipped."""
        model = self.model
        keep_zeros(model)  # weights that came pruned get masks here, which are marked "inherited"
        masks = recipe_of(model).get("masks", {})
        if any(entry["pattern"] and not entry.get("inherited") for entry in masks.values()):
            raise ParingError("remove channels before adding masks with a pattern, whose groups a cut would break up")
        excluded = matching(model, self.exclude, f"{self.method}.exclude")

        def skip(names: Iterable[str], reason: str) -> None:
            for name in names:
                note_skipped(model, name, self.method, "excluded" if name in excluded else reason)

        all_groups = channel_groups(model, self.example)
        # Of the layers whose weight a parent module reads directly, these have a mask.
        masked = {name for name in exposed_linear_layers(model) if self.layers[name].live_mask is not None}
        candidates = []
        for group in all_groups:
            if excluded_producers := excluded.intersection(group.producers):
                skip(group.producers, f"its channels are tied to {min(excluded_producers)}, which is excluded")
            elif any(member.name in masked for member in group.members):
                skip(group.producers, "its parent reads a weight that is masked already")
            elif reason := group.obstacle or group.mixed:  # either one says why no channel can be removed
                skip(group.producers, reason)
            elif group.run < 2 or group.root not in self.layers:  # each part must keep at least one channel
                skip(group.producers, "it has no channel to spare")
            else:
                candidates.append(group)
        # Try each cut on a copy with random weights, in which no wrong cut can go unnoticed.
        trial_results = verdicts(scrambled(model), candidates, self.example)
        groups = []
        for group, safe in zip(counted(candidates, "Trying cuts", self.progress), trial_results, strict=True):
            if safe:
                groups.append(group)
            else:
                skip(group.producers, "a trial cut changed what the other channels compute, or did not run")
        in_some_group = {name for group in all_groups for name in group.producers}
        # Note the layers that produce no group at all. Embeddings (`TABLES`) and output projections get no such note.
        for name, layer in self.layers.items():
            if name in in_some_group or isinstance(layer, TABLES) or name.endswith("out_proj"):
                continue
            is_plain = width_of(layer, "out") is not None and not layer.exposed  # "exposed": others read its weight
            skip([name], FIXED_WIDTH if is_plain else "its weight is recurrent, computed, or read by its parent")
        if not groups:
            raise nothing_to_do(model, self.method)
        return groups

    def _rank(self) -> dict[str, Order]:
        """Return the order in which each group's channels are removed, with the score that is lost at each step."""
        model = self.model
        if self.score == "taylor":
            batches = counted(self.batches, "Scoring channels", self.progress)
            scores = taylor_scores(model, self.groups, batches, self.loss)
        else:
            scores = {group.root: weight_scores(model, group, self.score) for group in self.groups}
        orders = {}
        for group in self.groups:
            # Each part is sorted by itself. One step removes the lowest channel of every part, and costs their sum.
            ranked = scores[group.root].cpu().reshape(group.parts, -1).sort(stable=True)
            orders[group.root] = Order(ranked.indices, ranked.values.sum(0).double())
        if self.score == "obs":  # the orders above are then by L1, and stay only where OBS gives none
            obs_orders = order_by_damage(model, self.groups, self.inputs, self.progress)
            for root in orders.keys() - obs_orders.keys():
                note_fallback(model, root, "scored by L1: no layer that reads its channels can be refitted")
            orders |= obs_orders
        return orders

    def choices(self, most_widths: float = math.inf) -> dict[str, list[int]]:
        """Return the numbers of channels that each group may lose, rising from 0.

        Each leaves a width that is a multiple of `round_to`. The step between a group's widths is doubled until there
        are no more than `most_widths` of them.
        """
        choices = {}
        for group in self.groups:
            # One channel of the group may stand for a bundle of a layer's channels, such as a whole attention head.
            bundle = min(member.channels.shape[1] for member in (*group.readers.values(), *group.producers.values()))
            # The step is the fewest channels of the group that make a multiple of `round_to` in the layers, and that
            # divide evenly among the parts.
            step = math.lcm(self.round_to // math.gcd(self.round_to, bundle), group.parts)
            while group.width > most_widths * step:
                step *= 2
            counts = range(group.width - step, 0, -step)  # these leave widths of step, 2 * step, and so on
            choices[group.root] = [0, *sorted(count for count in counts if count <= self.max_ratio * group.width)]
        return choices

    def rounded(self, ratios: Ratios) -> Counts:
        """Return the allowed count nearest to each group's ratio."""
        choices = self.choices()
        counts = {}
        for group in self.groups:
            wanted = ratios[group.root] * group.width
            counts[group.root] = min(choices[group.root], key=lambda count: abs(count - wanted))
        return counts

    def channels_gone(self, counts: Counts) -> Counter[LayerSide]:
        """Return how many channels each side of each layer loses."""
        gone: Counter[LayerSide] = Counter()
        for root, layer_side, per_group_channel in self._sides:
            gone[layer_side] += round(counts[root] * per_group_channel)
        return gone

    def other_macs_gone(self, counts: Counts) -> float:
        """Return the MACs that the cut saves in matrix products that belong to no layer, such as an attention's."""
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
        """Return the share of the layers' weights that remains."""
        return 1 - self._saved(self.sizes, counts) / sum(self.sizes.values())

    def damage(self, root: str, count: int) -> float:
        """Return the score that is lost if `count` of the group's channels are removed."""
        parts = len(self.order[root].channels)  # `channels` has a row for each part
        return self._damage[root][count // parts]

    def by_score(self, left: Left, target: float) -> Counts | None:
        """Cut wherever the least score is lost for what is saved, until `left` is at most `target`."""
        return allocate(self.choices(), self.damage, left, target, thorough=self.score == "obs")

    def uniformly(self, left: Left, target: float) -> Counts | None:
        """Cut the same share of each group: the smallest share with which `left` is at most `target`."""
        plans = (self.rounded(dict.fromkeys(self.order, percent / 100)) for percent in range(101))
        return next((counts for counts in plans if left(counts) <= target), None)

    def cuts(self, counts: Counts) -> PlainCuts:
        """Return the channels to remove from each module, which are the lowest-ranked ones of each group."""
        removed = {}
        for group in self.groups:
            # `places` is [parts, channels that each part loses], counted from the start of each part.
            places = self.order[group.root].channels[:, : counts[group.root] // group.parts]
            removed[group.root] = group.channels_at(places)
        return cuts_for(self.groups, removed)
