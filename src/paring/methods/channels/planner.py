"""Removing whole channels, so that the model really gets smaller and faster."""

import heapq
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from paring.analysis.macs import layer_macs
from paring.errors import ParingError, ParingWarning, name_some, require_choice
from paring.graph.calls import call, evaluating
from paring.graph.channels.edits import is_depthwise, remove_channels, width_of
from paring.graph.channels.groups import ChannelGroup, channel_groups, cuts_for, scrambled
from paring.graph.channels.ties import FIXED_WIDTH
from paring.graph.channels.trials import is_exact, verdicts
from paring.graph.inputs import Inputs
from paring.layers.adoption import adopt, uncompiled
from paring.layers.coverage import warn_if_missed
from paring.layers.masks import keep_zeros
from paring.layers.recipe import note_skipped, recipe_of
from paring.layers.selection import matching, nothing_to_do
from paring.methods.channels.scores import SCORES, Loss, classification_loss, taylor_scores, weight_scores
from paring.progress import OccasionalLines, Progress, counted
from paring.solvers.second_order import refit_without_inputs
from paring.sparsity.nm import check_sparsity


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
    for group in found:
        if spared := sorted(excluded.intersection(producers[group.root])):
            reasons[group.root] = f"its channels are tied to {spared[0]}, which is excluded"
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
        if name not in tracked and not isinstance(layer, nn.Embedding) and not name.endswith("out_proj"):
            plain = width_of(layer, "out") is not None and not layer.exposed
            blocked[name] = FIXED_WIDTH if plain else "its weight is recurrent, computed, or read by its parent"
    for name, reason in blocked.items():
        note_skipped(model, name, method, "excluded" if name in excluded else reason)
    groups = [group for group in found if group.root not in reasons]
    if not groups:
        raise nothing_to_do(model, method)
    return groups


def _drop_broken_patterns(model: nn.Module) -> None:
    layers, masks = adopt(model), recipe_of(model).get("masks", {})
    broken = [n for n, e in masks.items() if e["pattern"] and not check_sparsity(layers[n].raw_weight, **e["pattern"])]
    for name in broken:
        masks[name]["pattern"] = None
    if broken:
        message = f"removing channels broke the N:M pattern of {name_some(broken)}; remove channels before pruning"
        warnings.warn(message, ParingWarning, stacklevel=3)


class ChannelPlanner:
    """Ranks each group's channels, and tells what removing some of them saves."""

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
    ) -> None:
        require_choice("score", score, SCORES)
        if score == "taylor" and not batches:
            raise ParingError("the Taylor score needs batches of labelled data")
        if round_to < 1:
            raise ParingError(f"round_to={round_to} must be at least 1")
        self.model, self.example, self.round_to, self.max_ratio = model, example_input, round_to, max_ratio
        self.method, self.progress = group, progress or OccasionalLines()
        self.groups = cuttable_groups(model, example_input, exclude, self.progress, group)
        self.macs, self.total_macs = layer_macs(model, example_input)
        if score == "taylor":
            scores = taylor_scores(model, self.groups, counted(batches, "Scoring channels", self.progress), loss)
        else:
            with torch.no_grad():
                scores = {group.root: weight_scores(model, group, score) for group in self.groups}
        ranked = {g.root: scores[g.root].cpu().reshape(g.parts, -1).sort(stable=True) for g in self.groups}
        self.order = {root: ranking.indices for root, ranking in ranked.items()}
        self.costs = {root: ranking.values.sum(0).double() for root, ranking in ranked.items()}

    def counts(self, group: ChannelGroup) -> list[int]:
        """How many channels may go, in rising order, so that the width left is a multiple of `round_to`."""
        layers = [*group.layers(self.model, "in"), *group.layers(self.model, "out")]
        each = min(member.channels.shape[1] for member in layers)
        step = math.lcm(self.round_to // math.gcd(self.round_to, each), group.parts)
        options = [group.width - left for left in range(step, group.width, step)]
        return [0, *sorted(count for count in options if count <= self.max_ratio * group.width)]

    def rounded(self, ratios: Mapping[str, float]) -> dict[str, int]:
        """The allowed count nearest to each group's ratio."""
        wanted = [(group, ratios.get(group.root, 0) * group.width) for group in self.groups]
        return {g.root: min((abs(count - share), count) for count in self.counts(g))[1] for g, share in wanted}

    def macs_left(self, counts: Mapping[str, int]) -> float:
        """The share of the model's MACs that remains."""
        gone: dict[tuple[str, str], int] = {}
        for group in self.groups:
            for name, side, channels in group.members:
                gone[name, side] = (
                    gone.get((name, side), 0) + counts[group.root] * int((channels >= 0).sum()) // group.width
                )
        saved = sum(group.macs * counts[group.root] / group.width for group in self.groups)
        for name in {name for name, _ in gone} & self.macs.keys():
            module = self.model.get_submodule(name)
            sides = ("out",) if is_depthwise(module) else ("in", "out")
            left = math.prod(1 - gone.get((name, side), 0) / (width_of(module, side) or 1) for side in sides)
            saved += self.macs[name] * (1 - left)
        return 1 - saved / self.total_macs

    def unreachable(self, macs: float) -> ParingError:
        least = self.macs_left({group.root: self.counts(group)[-1] for group in self.groups})
        return ParingError(
            f"{self.method}.macs={macs} is out of reach: safe cuts leave at least {least:.3f} of the MACs with "
            f"round_to={self.round_to} and max_ratio={self.max_ratio}"
        )

    def for_macs(self, macs: float) -> dict[str, int]:
        """Cut, one step at a time, wherever the least score is lost for each MAC saved."""
        counts = {group.root: 0 for group in self.groups}

        def offer(index: int) -> list[tuple[float, int, int]]:
            group = self.groups[index]
            now = counts[group.root]
            for count in (count for count in self.counts(group) if count > now):
                saved = self.macs_left(counts) - self.macs_left({**counts, group.root: count})
                cost = float(self.costs[group.root][now // group.parts : count // group.parts].sum())
                return [(cost / max(saved, 1e-12), index, count)]
            return []

        offers = sorted(entry for index in range(len(self.groups)) for entry in offer(index))
        while self.macs_left(counts) > macs:
            if not offers:
                raise self.unreachable(macs)
            _, index, count = heapq.heappop(offers)
            counts[self.groups[index].root] = count
            for entry in offer(index):
                heapq.heappush(offers, entry)
        return counts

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

    def cut(self, counts: Mapping[str, int], refit_on: Sequence[Inputs] = ()) -> None:
        """Remove each group's lowest-scoring channels, and record them in the recipe.

        With `refit_on`, least squares first moves as much of their work as it can onto the channels that stay.
        """
        removed = {}
        for group in self.groups:
            starts = torch.arange(group.parts)[:, None] * (group.width // group.parts)
            removed[group.root] = (self.order[group.root][:, : counts[group.root] // group.parts] + starts).flatten()
        if not (cuts := cuts_for(self.groups, removed)):
            raise ParingError(f"no channel would be removed; ask for more, or lower round_to={self.round_to}")
        if not is_exact(scrambled(self.model), cuts, self.example):
            raise ParingError("the planned cuts are safe one by one but not together; exclude some of the layers")
        if refit_on:
            gone = {name: sides["in"] for name, sides in cuts.items() if "in" in sides}
            refit_without_inputs(self.model, refit_on, gone, self.progress)
        remove_channels(self.model, cuts)
        recipe_of(self.model).setdefault("channels", []).append(cuts)
        _drop_broken_patterns(self.model)
        with evaluating(self.model):
            call(self.model, self.example)


def prune_channels(
    model: nn.Module,
    example_input: Inputs,
    *,
    macs: float | None = None,
    sparsity: float | None = None,
    refit_on: Sequence[Inputs] = (),
    **options: Any,
) -> None:
    """Remove channels in place, until the share `macs` of the MACs is left, or `sparsity` of each group's.

    `options` are those of `ChannelPlanner`. Make the optimizer afterwards.
    """
    target = sparsity if macs is None else macs
    if (macs is None) == (sparsity is None) or target is None or not 0 < target < 1:
        raise ParingError("give either macs or sparsity, as a share above 0 and below 1")
    planner = ChannelPlanner(uncompiled(model), example_input, **options)
    uniform = dict.fromkeys(planner.order, target)
    counts = planner.rounded(uniform) if macs is None else planner.for_macs(macs)
    planner.warn_if_off_target(counts, macs, sparsity)
    planner.cut(counts, refit_on)
