"""Ranking the methods of a sweep at each level of compression, by the paired differences of their scores.

Take a sweep over `prune=magnitude,gradual` and `prune.sparsity=0.5,0.9`. Its axis is the sparsity, its two levels are
0.5 and 0.9, and its two methods are ranked at each. A point is one method at one level. It is a dict that sums up the
runs, its "members", that differ only in their seed.

The test samples are divided into blocks, and a run stores what each block adds to its score. Two methods are compared
on the same seeds and the same blocks, which is what makes their differences paired.
"""

import copy
import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, groupby, product
from operator import itemgetter
from typing import Any

import numpy as np

from paring.records.metrics import Metric
from paring.reports.answers import comparable
from paring.reports.curves import AXES, Point, aggregate, grouped, score_with_spread
from paring.reports.labels import job_title
from paring.reports.results import Row, Rows, Run
from paring.reports.significance import Difference, difference_of

_ALPHA = 0.05  # the significance level for all of a ranking's comparisons together
_EXTREME_SPARSITY = 0.97  # beyond this, the axis is logarithmic
AXIS_TITLES = {"sparsity": "sparsity", "macs": "MACs", "bits": "weight bits", "packed_bytes": "bytes"}
_BySeed = Mapping[object, Any]
"""For each seed, the scores on the blocks of the test samples."""


@dataclass
class Ranking:
    """Holds the methods of a sweep, ranked at each level of compression.

    Each point is one `method` at one `level`, which is written as overrides, such as "prune.sparsity=0.9". It also has
    its `x` on the `axis`, its `rank`, and its `difference` from the best method at that level, with an interval from
    `low` to `high`. `dense` is the dense model's score.
    """

    title: str
    metric: Metric
    axis: str
    dense: float
    points: list[Point]
    headline: str
    notes: list[str]

    @property
    def curves(self) -> dict[str, list[Point]]:
        """Return each method's points along the axis. The method that is best on average comes first."""
        curves = grouped(sorted(self.points, key=itemgetter("x")), itemgetter("method"))
        # The best method has the smallest mean difference from the best one at each level.
        return dict(sorted(curves.items(), key=lambda item: statistics.fmean(abs(p["difference"]) for p in item[1])))

    @property
    def is_extreme(self) -> bool:
        """Tell whether the sparsities are best told apart by the logarithm of what is left."""
        return self.axis == "sparsity" and _EXTREME_SPARSITY < max(point["x"] for point in self.points) < 1

    def positions(self, points: Rows) -> list[float]:
        """Return where a chart puts the points. If the sparsities are extreme, that is at 1 - sparsity, the density."""
        return [1 - point["x"] if self.is_extreme else float(point["x"]) for point in points]

    @property
    def density_ticks(self) -> dict[float, str]:
        """Return the points' densities to two digits, in rising order, each with its sparsity as a label."""
        densities = sorted(float(f"{1 - point['x']:.2g}") for point in self.points)
        return {density: f"{100 - 100 * density:g}%" for density in densities}


def shifted_scores(points: Rows, deviations: int) -> list[float]:
    """Return each point's mean score plus so many standard deviations over its seeds."""
    return [point["score"] + deviations * point["score_std"] for point in points]


def _with_rounds(run: Run) -> list[Run]:
    """Return the run, and a made-up run for each of its earlier rounds of pruning, as if it had stopped there."""
    final: Any = run.summary
    runs = [run]
    for number, earlier_round in enumerate(final.get("rounds", ()), 1):
        summary = copy.deepcopy(final)
        # A round's "level" is the sparsity that it aimed at, and its "sparsity" is the one that it reached.
        summary["config"]["prune"]["sparsity"] = float(f"{earlier_round['level']:.6g}")
        summary["exported"][run.metric.name] = earlier_round["score"]
        summary["compressed"]["sparsity"] = earlier_round["sparsity"]
        # Scale the costs to the share of the steps that had been taken by the end of this round.
        for key in ("steps", "samples_seen", "method_seconds"):
            summary[key] *= earlier_round["steps"] / final["steps"]
        # `blocks` has a list for the final model and then one for each round. The made-up run needs its own list first.
        runs.append(replace(run, name=f"{run.name}, round {number}", summary=summary, blocks=run.blocks[number:]))
    return runs


def _swept_axis(points: Sequence[Point]) -> tuple[str, tuple[str, ...]]:
    """Return the axis that the sweep varies, and the config keys that set it.

    That is the first of `AXES` for which some key takes several values within one curve. A curve is a set of points
    that a chart joins with a line. If the methods all remove channels, their sparsity is shown as MACs. If no key
    is swept, the axis is the sparsity, and no keys are returned.
    """

    def is_swept(key: str) -> bool:
        # If there are more distinct (curve, value) pairs than curves, some curve has several values.
        pairs = {(point["curve"], point["settings"][key]) for point in points if key in point["settings"]}
        return len(pairs) > len({curve for curve, _ in pairs})

    for axis, keys in AXES.items():
        if any(map(is_swept, keys)):
            all_cut_channels = all(point["settings"].get("prune") == "channel" for point in points)
            if axis == "sparsity" and all_cut_channels:
                return "macs", keys
            return axis, keys
    return "sparsity", ()


def _assign_positions(points: Sequence[Point]) -> str:
    """Add `method`, `level` and `x` to each point, and return the name of the axis that `x` lies on.

    A point's recipe is its overrides, as in "prune=gradual prune.sparsity=0.9". The level is made of those that set the
    axis. The method is named by the other overrides, without those that all the recipes share.
    """
    axis, level_keys = _swept_axis(points)
    recipes = [point["recipe"].split(" ") for point in points]
    common = set(recipes[0]).intersection(*recipes)
    for point, words in zip(points, recipes, strict=True):
        level = [word for word in words if word.partition("=")[0] in level_keys]
        rest = [word for word in words if word not in level]
        distinctive = [word for word in rest if word not in common] or rest
        # Shorten "prune=asp" to "asp", and "optim.lr=0.1" to "lr=0.1".
        short = (re.sub(r"^(prune|quant|prune\.score)=|^(\w+\.)+(?=\w+=)", "", word) for word in distinctive)
        point["method"] = " ".join(short) or "dense"
        point["level"] = " ".join(level)
        if axis == "bits":
            point["x"] = float(point["settings"].get("quant.weight_bits", 32))  # unquantized weights are float32
        else:
            point["x"] = point[axis]
    return axis


def _by_seed(point: Point) -> _BySeed:
    """Return each seed's score on each block of the test samples. Runs that repeat a seed count as their mean.

    A run's values are shifted so that their mean is its score. A run that has not stored its blocks has only one value.
    """
    scores_by_seed: dict[object, list[Any]] = {}
    for run in point["members"]:
        # The first list in `blocks` is that of the file that was shipped.
        block_scores = np.array(run.blocks[0] if run.blocks and run.blocks[0] else [0.0])
        score = run.summary["exported"][run.metric.name]
        scores_by_seed.setdefault(run.summary.get("seed"), []).append(score + block_scores - block_scores.mean())
    # Broadcasting lets a run with only one value be averaged with runs that have one for each block.
    return {seed: np.mean(np.broadcast_arrays(*repeats), axis=0) for seed, repeats in scores_by_seed.items()}


def _paired(ours: _BySeed, theirs: _BySeed) -> Difference | None:
    """Compare two methods on the seeds that both have. Where a run has not kept its blocks, only the seeds count."""
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    if len({len(scores) for pair in pairs for scores in pair}) > 1:  # the runs differ in their numbers of blocks
        pairs = [(first.mean(keepdims=True), second.mean(keepdims=True)) for first, second in pairs]
    return difference_of(np.array([first - second for first, second in pairs])) if pairs else None


def rank_level(points: list[Point], scores: Sequence[_BySeed], alpha: float) -> None:
    """Add to each point its `rank`, and its `difference` from the best with an interval from `low` to `high`.

    `points` are the methods at one level, with the best first, and `scores` has an entry for each. A new rank begins
    only where every point above is significantly better than every point from there on.

    Each point also gets `more_seeds`: about how many more would separate it from the best. That is 0 if it is separated
    already, and None if there is no such number.
    """
    differences = {
        (better, worse): _paired(scores[worse], scores[better]) for better, worse in combinations(range(len(points)), 2)
    }
    separated = {
        pair for pair, difference in differences.items() if difference is not None and difference.is_real(alpha)
    }
    for place, point in enumerate(points):
        # The product is every pair of a point above this place and a point from this place on. For the best point it is
        # empty, so that point always begins a rank.
        begins_rank = separated.issuperset(product(range(place), range(place, len(points))))
        point["rank"] = place + 1 if begins_rank else points[place - 1]["rank"]
        difference = differences.get((0, place))  # None for the best itself, or if the two cannot be compared
        if difference is None:
            mean = point["score"] - points[0]["score"]
            margin = math.inf if place else 0.0  # the best, at place 0, does not differ from itself
            point["more_seeds"] = None
        else:
            mean = difference.mean
            margin = difference.margin(alpha)
            point["more_seeds"] = 0 if (0, place) in separated else difference.more_seeds(alpha)
        point.update(difference=mean, low=mean - margin, high=mean + margin)


def _advice_on_seeds(rival: Point) -> str:
    """Return a sentence that says whether more seeds would separate `rival` from the best."""
    if rival["seeds"] == 1:
        return "Run several seeds."
    if rival["more_seeds"]:
        return f"About {rival['more_seeds']} more seeds would tell them apart."
    return "Their difference is too small for the test samples to show, even with more seeds."


def _verdict(levels: Mapping[str, list[Point]]) -> tuple[str, list[str]]:
    """Return a headline that names the best methods, and a note for each level at which none is clearly the best."""
    contests = {level: points for level, points in levels.items() if len(points) > 1}
    if not contests:
        return "", []
    winners, notes = [], []
    for level, (best, *others) in contests.items():
        rivals = [other for other in others if other["more_seeds"] != 0]  # those not separated from the best
        if rivals:
            where = f"At {level}, " if level else ""
            advice = _advice_on_seeds(rivals[0])
            notes.append(f"{where}{best['method']} and {rivals[0]['method']} are not separated. {advice}")
        else:
            winners.append(best["method"])
    if len(contests) == 1:
        headline = f"{winners[0]} is the best." if winners else "No method is clearly the best."
        return headline, notes
    wins = " and ".join(f"{method} is the best at {count}" for method, count in Counter(winners).most_common())
    return f"Of {len(contests)} levels, {wins or 'no method is clearly the best at any'}.", notes


def _ranking(runs: Sequence[Run]) -> Ranking:
    """Rank comparable runs at each level, with Bonferroni's correction over all comparisons."""
    points = aggregate([result for run in runs for result in _with_rounds(run)])
    metric = runs[0].metric
    axis = _assign_positions(points)
    levels = grouped(sorted(points, key=itemgetter("x")), itemgetter("level"))
    comparisons = sum(math.comb(len(contenders), 2) for contenders in levels.values())
    ranked = []
    for contenders in levels.values():
        contenders.sort(key=lambda point: -metric.sign * point["score"])  # the best first
        rank_level(contenders, list(map(_by_seed, contenders)), _ALPHA / max(comparisons, 1))
        ranked += contenders
    headline, notes = _verdict(levels)
    if comparisons:
        have_several_seeds = all(point["seeds"] > 1 for point in points)
        over = "seeds and test samples" if have_several_seeds else "test samples alone, where there is one seed"
        intervals = (
            f"intervals hold for all {comparisons} comparisons at once"
            if comparisons > 1
            else "interval is in brackets"
        )
        if have_several_seeds:
            notes.append("A score is the mean over the seeds, and ± is their standard deviation.")
        notes.append(f"Differences are paired, over {over}. The 95% {intervals}.")
    dense = statistics.fmean(point["dense_score"] for point in points)
    return Ranking(job_title(runs[0].config), metric, axis, dense, ranked, headline, notes)


def rankings_of(runs: Sequence[Run]) -> list[Ranking]:
    """Return a ranking for each set of comparable runs that has several results."""
    return [ranking for ranking in map(_ranking, comparable(runs)) if len(ranking.points) > 1]


def ranking_rows(rankings: Sequence[Ranking]) -> list[Row]:
    """Return the rows of `ranking.csv`. A difference is a score minus the best one, in the score's own unit."""
    keys = ("recipe", "rank", "score", "difference", "low", "high", "method", "level", "seeds", "more_seeds",
            "score_std", "dense_score", "sparsity", "steps", "samples_seen", "method_seconds")  # fmt: skip
    return [
        {key: point.get(key) for key in keys} | {"job": ranking.title}
        for ranking in rankings
        for point in ranking.points
    ]


def ranking_table(ranking: Ranking) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the cells that the terminal, the page and a paper show."""
    metric = ranking.metric

    def in_points(value: float) -> str:  # these are points of the score, such as percentage points
        return metric.shown_points(metric.points * value, sign="+")

    rows = []
    for level, points in groupby(ranking.points, itemgetter("level")):
        for place, point in enumerate(points):
            score = score_with_spread(point, metric)
            level_cell = difference_cell = ""
            if place == 0:
                # Only the first row of a level shows it, and only by its values: "prune.sparsity=0.9" becomes "0.9".
                level_cell = " ".join(word.rpartition("=")[2] for word in level.split())
            else:
                difference_cell = in_points(point["difference"])
                if math.isfinite(point["low"]):
                    difference_cell += f" [{in_points(point['low'])}, {in_points(point['high'])}]"
            costs = (
                f"{point[key]:,.0f}" if key in point else "" for key in ("steps", "samples_seen", "method_seconds")
            )
            rows.append([level_cell, point["method"], str(point["rank"]), score, difference_cell, *costs])
    rows.append(["", "dense", "", metric.shown(ranking.dense), "", "", "", ""])
    headings = ["Method", "Rank", metric.heading, "Against the best", "Steps", "Samples", "Seconds"]
    # The heading of the levels' column is the last part of their keys: "prune.sparsity=0.9" gives "sparsity".
    level_keys = {
        word.partition("=")[0].rpartition(".")[2] for point in ranking.points for word in point["level"].split()
    }
    if level_keys:
        return [", ".join(sorted(level_keys)), *headings], rows
    return headings, [row[1:] for row in rows]  # no level was swept, so its column is left out
