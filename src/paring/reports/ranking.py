"""What a sweep comes to: a curve for each method, and at each level their ranks by paired differences."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

import numpy as np

from paring.records.metrics import Metric
from paring.reports.answers import comparable
from paring.reports.curves import aggregate
from paring.reports.labels import job_title
from paring.reports.results import Run
from paring.reports.significance import Difference, difference_of

_ALPHA = 0.05
_AXES = {
    "sparsity": ("prune.sparsity", "prune.n", "prune.threshold", "prune.max_drop", "prune.acc_loss_threshold"),
    "macs": ("prune.macs", "shrink.macs", "shrink.sparsity", "shrink.weights", "shrink.latency", "shrink.count",
             "resize.scale"),
    "bits": ("quant.weight_bits",),
    "packed_bytes": ("quant.size_budget",),
}  # fmt: skip
"""What a curve runs along, and the keys that set it."""
AXIS_TITLES = {"sparsity": "sparsity", "macs": "MACs", "bits": "weight bits", "packed_bytes": "bytes"}
Point = dict[str, Any]


@dataclass
class Ranking:
    """A point has its `method`, `level`, `x` and `rank`, and a `difference`, `low` and `high` against the best."""

    title: str
    metric: Metric
    axis: str
    dense: float
    points: list[Point]
    headline: str
    notes: list[str]

    @property
    def curves(self) -> dict[str, list[Point]]:
        """For each method, the best on average first."""
        found: dict[str, list[Point]] = {}
        for point in sorted(self.points, key=lambda point: point["x"]):
            found.setdefault(point["method"], []).append(point)
        return dict(sorted(found.items(), key=lambda item: statistics.fmean(abs(p["difference"]) for p in item[1])))

    @property
    def is_extreme(self) -> bool:
        """Whether the sparsities are best told apart by the logarithm of what is left."""
        return self.axis == "sparsity" and 0.97 < max(point["x"] for point in self.points) < 1


def _with_rounds(run: Run) -> list[Run]:
    """Return the run, and each of its earlier rounds as if that were a run which had stopped there."""
    whole: Any = run.summary
    found = [run]
    for number, point in enumerate(whole.get("rounds", ()), 1):
        share, level = point["steps"] / whole["steps"], float(f"{point['level']:.6g}")
        own = {"config": {**whole["config"], "prune": whole["config"]["prune"] | {"sparsity": level}}}
        own |= {"exported": whole["exported"] | {run.metric.name: point["score"]}}
        own |= {"compressed": whole["compressed"] | {"sparsity": point["sparsity"]}}
        own |= {key: whole[key] * share for key in ("steps", "samples_seen", "method_seconds")}
        found.append(replace(run, name=f"{run.name}, round {number}", summary=whole | own, blocks=run.blocks[number:]))
    return found


def _place(points: Sequence[Point]) -> str:
    """Give each point its method, level and x, and return the axis."""

    def is_swept(key: str) -> bool:
        return len({(p["curve"], p["settings"][key]) for p in points if key in p["settings"]}) > len(
            {p["curve"] for p in points if key in p["settings"]}
        )

    axis = next((axis for axis, keys in _AXES.items() if any(map(is_swept, keys))), None)
    along, words = _AXES.get(axis or "", ()), [point["recipe"].split(" ") for point in points]
    if axis == "sparsity" and all(point["settings"].get("prune") == "channel" for point in points):
        axis = "macs"
    common = set(words[0]).intersection(*words)
    for point, own in zip(points, words, strict=True):
        level = [word for word in own if word.partition("=")[0] in along]
        rest = [word for word in own if word not in level]
        short = [
            re.sub(r"^(prune|quant|prune\.score)=|^(\w+\.)+(?=\w+=)", "", w)
            for w in [w for w in rest if w not in common] or rest
        ]
        point["method"], point["level"] = " ".join(short) or "dense", " ".join(level)
        point["x"] = float(point["settings"]["quant.weight_bits"]) if axis == "bits" and level else None
        point["x"] = point["x"] or (32.0 if axis == "bits" else point[axis or "sparsity"])
    return axis or "sparsity"


def _by_seed(point: Point, runs: Mapping[str, Run]) -> dict[object, Any]:
    """Return each seed's score on each block of the test samples. Repeats of a seed count as their mean."""
    found: dict[object, list[Any]] = {}
    for run in (runs[name] for name in point["names"]):
        summary: Any = run.summary
        shares = np.array(run.blocks[0] if run.blocks and run.blocks[0] else [0.0])
        found.setdefault(summary.get("seed"), []).append(summary["exported"][run.metric.name] + shares - shares.mean())
    return {seed: np.mean(np.broadcast_arrays(*repeats), 0) for seed, repeats in found.items()}


def _paired(ours: Mapping[object, Any], theirs: Mapping[object, Any]) -> Difference | None:
    """On the seeds that both have. Where a run has not kept its blocks, only the seeds count."""
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    if len({len(side) for pair in pairs for side in pair}) > 1:
        pairs = [(a.mean(keepdims=True), b.mean(keepdims=True)) for a, b in pairs]
    return difference_of(np.array([a - b for a, b in pairs])) if pairs else None


def rank_level(points: list[Point], scores: Sequence[Mapping[object, Any]], alpha: float) -> None:
    """`points` are in order, with the best first. A new rank begins only where all above beat all below."""
    pairs = {(a, b): _paired(scores[b], scores[a]) for a, b in combinations(range(len(points)), 2)}
    apart = {pair for pair, found in pairs.items() if found is not None and found.is_real(alpha)}
    for place, point in enumerate(points):
        begins = apart.issuperset(product(range(place), range(place, len(points))))
        point |= {"rank": place + 1 if begins else points[place - 1]["rank"], "more_seeds": None}
        found = pairs.get((0, place))
        mean, margin = (point["score"] - points[0]["score"], math.inf if place else 0.0)
        if found is not None:
            mean, margin = found.mean, found.margin(alpha)
            point["more_seeds"] = 0 if (0, place) in apart else found.more_seeds(alpha)
        point |= {"difference": mean, "low": mean - margin, "high": mean + margin}


def _verdict(levels: Mapping[str, list[Point]]) -> tuple[str, list[str]]:
    contests = {level: own for level, own in levels.items() if len(own) > 1}
    winners: dict[str, int] = {}
    notes = []
    for level, (best, *others) in contests.items():
        if (second := next((other for other in others if other["more_seeds"] != 0), None)) is None:
            winners[best["method"]] = winners.get(best["method"], 0) + 1
            continue
        more, where = second["more_seeds"], f"At {level}, " if level else ""
        advice = f"about {more} more seeds would" if more else "more seeds alone would not"
        advice = "run several seeds" if second["seeds"] == 1 else advice
        notes.append(f"{where}{best['method']} and {second['method']} are not separated; {advice}.")
    if not contests:
        return "", []
    if len(contests) == 1:
        return (f"{next(iter(winners))} is the best." if winners else "No method is clearly the best."), notes
    parts = [f"{method} is the best at {count}" for method, count in sorted(winners.items(), key=lambda w: -w[1])]
    return f"Of {len(contests)} levels, {' and '.join(parts) or 'no method is clearly the best at any'}.", notes


def _ranking(members: Sequence[Run]) -> Ranking:
    runs = {run.name: run for whole in members for run in _with_rounds(whole)}
    points, metric = aggregate(list(runs.values())), members[0].metric
    axis, levels = _place(points), dict[str, list[Point]]()
    for point in sorted(points, key=lambda point: point["x"]):
        levels.setdefault(point["level"], []).append(point)
    count = sum(math.comb(len(own), 2) for own in levels.values())
    for own in levels.values():
        own.sort(key=lambda point: -metric.sign * point["score"])
        rank_level(own, [_by_seed(point, runs) for point in own], _ALPHA / max(count, 1))
    headline, notes = _verdict(levels)
    if count:
        over = (
            "seeds and test samples"
            if all(p["seeds"] > 1 for p in points)
            else "test samples alone, where there is one seed"
        )
        held = f"intervals hold for all {count} comparisons at once" if count > 1 else "interval is in brackets"
        notes.append(f"Differences are paired, over {over}. The 95% {held}.")
    dense = statistics.fmean(point["dense_score"] for point in points)
    title = job_title((members[0].summary or {}).get("config", {}))
    return Ranking(title, metric, axis, dense, [point for own in levels.values() for point in own], headline, notes)


def rankings_of(runs: Sequence[Run]) -> list[Ranking]:
    """Return one for each set of comparable runs that has several results."""
    found = (_ranking(members) for members in comparable([run for run in runs if run.search is None]))
    return [ranking for ranking in found if len(ranking.points) > 1]


def ranking_rows(rankings: Sequence[Ranking]) -> list[Point]:
    """Return the rows of `ranking.csv`. A difference is a score less the best one, in the score's own unit."""
    keys = ("recipe", "rank", "score", "difference", "low", "high", "method", "level", "seeds", "more_seeds",
            "score_std", "dense_score", "sparsity", "steps", "samples_seen", "method_seconds")  # fmt: skip
    return [{key: point.get(key) for key in keys} | {"job": r.title} for r in rankings for point in r.points]


def ranking_table(ranking: Ranking) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the cells that the terminal, the page and a paper show."""
    metric, rows = ranking.metric, []

    def points(value: float) -> str:
        return metric.shown_points(metric.points * value, "+")

    for index, point in enumerate(ranking.points):
        is_best = not index or ranking.points[index - 1]["level"] != point["level"]
        spread = f" ± {metric.shown_points(metric.points * point['score_std'])}" * (point["seeds"] > 1)
        interval = f" [{points(point['low'])}, {points(point['high'])}]" if math.isfinite(point["low"]) else ""
        costs = (f"{point[key]:,.0f}" if key in point else "" for key in ("steps", "samples_seen", "method_seconds"))
        level = " ".join(word.rpartition("=")[2] for word in point["level"].split()) if is_best else ""
        against = "" if is_best else points(point["difference"]) + interval
        rows.append(
            [level, point["method"], str(point["rank"]), metric.shown(point["score"]) + spread, against, *costs]
        )
    level = ", ".join(
        sorted({w.partition("=")[0].rpartition(".")[2] for p in ranking.points for w in p["level"].split()})
    )
    headings = [level, "Method", "Rank", metric.heading, "Against the best", "Steps", "Samples", "Seconds"]
    rows.append(["", "dense", "", metric.shown(ranking.dense), *[""] * 4])
    return (headings, rows) if level else (headings[1:], [row[1:] for row in rows])
