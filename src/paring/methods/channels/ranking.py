"""The groups that can be cut, the order in which their channels go, and what a cut saves."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paring.calibration.channel_damage import order_by_damage
from paring.errors import ParingError, require_choice
from paring.graph.channels.edits import width_of
from paring.graph.channels.groups import ChannelGroup, channel_groups, cuts_for, scrambled
from paring.graph.channels.read_weights import read_layers
from paring.graph.channels.ties import FIXED_WIDTH
from paring.graph.channels.trials import verdicts
from paring.graph.inputs import Inputs
from paring.graph.weights import TABLES
from paring.layers.adoption import adopt
from paring.layers.macs import layer_macs
from paring.layers.masks import keep_zeros
from paring.layers.recipe import note_fallback, note_skipped, recipe_of
from paring.layers.selection import matching, nothing_to_do
from paring.methods.channels.allocation import Counts, Left, allocate
from paring.methods.channels.scores import SCORES, Loss, classification_loss, taylor_scores, weight_scores
from paring.system.progress import OccasionalLines, Progress, counted


def cuttable_groups(
    model: nn.Module,
    example: Inputs,
    exclude: Collection[str] = (),
    progress: Progress | None = None,
    method: str = "prune",
) -> list[ChannelGroup]:
    """The groups whose channels can be removed. The others are noted as skipped."""
    layers = adopt(model, example)
    keep_zeros(model)
    if any(entry["pattern"] and not entry.get("inherited") for entry in recipe_of(model).get("masks", {}).values()):
        raise ParingError("remove channels before adding masks with a pattern, whose groups a cut would break up")
    excluded, found, reasons = matching(model, exclude, f"{method}.exclude"), channel_groups(model, example), {}
    producers = {group.root: [member.name for member in group.layers(model, "out")] for group in found}
    hidden = {name for name in read_layers(model) if layers[name].live_mask is not None}
    for group in found:
        if spared := sorted(excluded.intersection(producers[group.root])):
            reasons[group.root] = f"its channels are tied to {spared[0]}, which is excluded"
        elif hidden.intersection(member.name for member in group.members):
            reasons[group.root] = "its parent reads a weight that is masked already"
        elif reason := group.obstacle or group.mixed:
            reasons[group.root] = reason
        elif group.width < 2 * group.parts or group.root not in layers:
            reasons[group.root] = "it has no channel to spare"
    hopeful = [group for group in found if group.root not in reasons]
    tried = verdicts(scrambled(model), hopeful, example)
    for group, safe in zip(counted(hopeful, "Trying cuts", progress), tried, strict=True):
        if not safe:
            reasons[group.root] = "a trial cut changed what the other channels compute, or did not run"
    blocked = {name: reason for root, reason in reasons.items() for name in producers[root]}
    tracked = {name for names in producers.values() for name in names}
    for name, layer in layers.items():
        if name not in tracked and not isinstance(layer, TABLES) and not name.endswith("out_proj"):
            plain = width_of(layer, "out") is not None and not layer.exposed
            blocked[name] = FIXED_WIDTH if plain else "its weight is recurrent, computed, or read by its parent"
    for name, reason in blocked.items():
        note_skipped(model, name, method, "excluded" if name in excluded else reason)
    groups = [group for group in found if group.root not in reasons]
    if not groups:
        raise nothing_to_do(model, method)
    return groups


class RankedGroups:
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
        loss: Loss = classification_loss,
        progress: Progress | None = None,
        group: str = "prune",
        inputs: Sequence[Inputs] = (),
    ) -> None:
        require_choice("score", score, SCORES)
        if score == "taylor" and not batches:
            raise ParingError("the Taylor score needs batches of labelled data")
        if score == "obs" and not (inputs := inputs or [b if isinstance(b, Tensor) else b[0] for b in batches]):
            raise ParingError("score='obs' needs batches of the model's inputs, as refit_on or inputs")
        if round_to < 1:
            raise ParingError(f"round_to={round_to} must be at least 1")
        self.model, self.example, self.round_to, self.max_ratio = model, example_input, round_to, max_ratio
        self.method, self.score, self.progress = group, score, progress or OccasionalLines()
        self.groups = cuttable_groups(model, example_input, exclude, self.progress, group)
        self.macs, self.total_macs = layer_macs(model, example_input)
        self.sizes = {name: layer.raw_weight.numel() for name, layer in adopt(model).items()}
        self.macs |= {n: 0 for n in self.sizes if isinstance(model.get_submodule(n), nn.MultiheadAttention)}
        if score == "taylor":
            scores = taylor_scores(model, self.groups, counted(batches, "Scoring channels", self.progress), loss)
        else:
            with torch.no_grad():
                scores = {group.root: weight_scores(model, group, score) for group in self.groups}
        ranked = {g.root: scores[g.root].cpu().reshape(g.parts, -1).sort(stable=True) for g in self.groups}
        self.order = {root: ranking.indices for root, ranking in ranked.items()}
        self.costs = {root: ranking.values.sum(0).double() for root, ranking in ranked.items()}
        if score == "obs":
            orders = order_by_damage(model, self.groups, inputs, self.progress)
            for root in self.order.keys() - orders.keys():
                note_fallback(model, root, "scored by L1: no layer that reads its channels can be refitted")
            for root, order in orders.items():
                self.order[root], self.costs[root] = order
        self._shares = [
            (g.root, (m.name, m.side), int((m.channels >= 0).sum()) / g.width) for g in self.groups for m in g.members
        ]
        """How many channels of each layer's side go with one of a group's."""
        self._shares = [entry for entry in self._shares if entry[1][0] in self.macs and entry[1][1] in ("in", "out")]
        self._widths = {side: width_of(model.get_submodule(side[0]), side[1]) or 1 for _, side, _ in self._shares}
        self._damage = {g.root: (g.parts, [0.0, *self.costs[g.root].cumsum(0).tolist()]) for g in self.groups}

    def counts(self, group: ChannelGroup, most: int | None = None) -> list[int]:
        """How many channels may go, in rising order, so that the width left is a multiple of `round_to`.

        With `most`, the step is doubled until there are no more widths than that.
        """
        layers = [*group.layers(self.model, "in"), *group.layers(self.model, "out")]
        each = min(member.channels.shape[1] for member in layers)
        step = math.lcm(self.round_to // math.gcd(self.round_to, each), group.parts)
        while most is not None and group.width > most * step:
            step *= 2
        options = [group.width - left for left in range(step, group.width, step)]
        return [0, *sorted(count for count in options if count <= self.max_ratio * group.width)]

    def rounded(self, ratios: Mapping[str, float]) -> dict[str, int]:
        """The allowed count nearest to each group's ratio."""
        wanted = [(group, ratios.get(group.root, 0) * group.width) for group in self.groups]
        return {g.root: min((abs(count - share), count) for count in self.counts(g))[1] for g, share in wanted}

    def channels_gone(self, counts: Counts) -> dict[tuple[str, str], int]:
        """From each side of each layer."""
        gone = dict.fromkeys(self._widths, 0)
        for root, side, share in self._shares:
            gone[side] += round(counts[root] * share)
        return gone

    def other_macs_gone(self, counts: Counts) -> float:
        return sum(group.macs * counts[group.root] / group.width for group in self.groups)

    def _saved(self, costs: Mapping[str, int], counts: Counts) -> float:
        left = dict.fromkeys(self.macs, 1.0)
        for side, gone in self.channels_gone(counts).items():
            left[side[0]] *= 1 - gone / self._widths[side]
        return sum(costs[name] * (1 - share) for name, share in left.items())

    def macs_left(self, counts: Counts) -> float:
        """The share of the model's MACs that remains."""
        return 1 - (self._saved(self.macs, counts) + self.other_macs_gone(counts)) / self.total_macs

    def weights_left(self, counts: Counts) -> float:
        return 1 - self._saved(self.sizes, counts) / sum(self.sizes.values())

    def damage(self, root: str, count: int) -> float:
        """The score that is lost with so many of a group's channels."""
        parts, totals = self._damage[root]
        return totals[count // parts]

    def by_score(self, left: Left, target: float, most: int | None = None) -> dict[str, int] | None:
        """Cut wherever the least score is lost for what is saved, until `left` is at most `target`."""
        options = {group.root: self.counts(group, most) for group in self.groups}
        return allocate(options, self.damage, left, target, most or 1, thorough=self.score == "obs" or most is not None)

    def uniformly(self, left: Left, target: float) -> dict[str, int] | None:
        plans = (self.rounded(dict.fromkeys(self.order, percent / 100)) for percent in range(101))
        return next((counts for counts in plans if left(counts) <= target), None)

    def cuts(self, counts: Counts) -> dict[str, dict[str, list[int]]]:
        """Each group's first channels, in every module that has them."""
        removed = {}
        for group in self.groups:
            starts = torch.arange(group.parts)[:, None] * (group.width // group.parts)
            removed[group.root] = (self.order[group.root][:, : counts[group.root] // group.parts] + starts).flatten()
        return cuts_for(self.groups, removed)
