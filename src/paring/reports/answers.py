"""What a search or a set of comparable runs comes to: its points, its dense model, and the recipe to take."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paring.migrations import FIRST_FILE
from paring.records.metrics import ACCURACY, Metric, metric_in
from paring.records.searches import Search, Trial, best_of, frontier_of, measured, passes
from paring.records.summaries import NOISE, Summary, is_faster, shipped_bytes
from paring.reports.curves import aggregate
from paring.reports.labels import job_title
from paring.reports.results import Run, speedup_in

MAY_BE_LEARNED = (
    "The validation samples came out of the training data. If the dense model was trained on them, their drops do not "
    "tell what new samples lose; give the data a val split that it has not seen, beside its test split."
)


@dataclass
class Frontier:
    """A point has a `label`, a `detail`, a `score`, its `latency_ms` and `bytes`, and its score's `margin`."""

    title: str
    axis: str
    dense: dict[str, float]
    points: list[dict[str, Any]]
    limit: float
    """The worst score that the tolerance allows."""
    metric: Metric = ACCURACY
    chosen: dict[str, Any] | None = None
    headline: str = ""
    notes: list[str] = field(default_factory=list)
    met: bool = True
    file: str | None = None
    winner: Summary | None = None

    @property
    def costs(self) -> list[str]:
        return [cost for cost in ("latency_ms", "bytes") if cost in self.dense]


def gains(figures: Mapping[str, float]) -> str:
    def times(ratio: float, better: str, worse: str) -> str:
        return f"{ratio:.1f}x {better}" if round(ratio, 1) >= 1 else f"{1 / ratio:.1f}x {worse}"

    size = times(figures["times_smaller"], "smaller", "larger")
    if "speedup" not in figures:
        return size
    return f"{'no faster' if is_faster(figures) is None else times(figures['speedup'], 'faster', 'slower')} and {size}"


def _points(tolerance: float) -> str:
    return f"{tolerance:g} point{'s' * (tolerance != 1)}"


def _loss(figures: Mapping[str, float], where: str, metric: Metric) -> str:
    shown = {key: metric.shown_points(value) for key, value in figures.items() if key.startswith("drop")}
    interval = f" (95% interval: {shown['drop_low']} to {shown['drop_high']})" if "drop_low" in shown else ""
    return f"{shown['drop']} points {f'of {metric.title} ' * (metric != ACCURACY)}lost on {where}{interval}"


def _unresolved(figures: Mapping[str, float], tolerance: float) -> list[str]:
    margin = (figures["drop_high"] - figures["drop_low"]) / 2 if "drop_low" in figures else 0.0
    return [
        f"The data cannot resolve a tolerance of {_points(tolerance)}: this loss may be {margin:.2g} more or less. "
        f"That would take {(margin / max(tolerance, 1e-9)) ** 2:.1f} times as many samples."
        if tolerance
        else f"The data cannot show that nothing is lost: this loss may be {margin:.2g} more or less."
    ] * (margin > tolerance)


def _tested(summary: Summary, goal: str = "latency") -> dict[str, float]:
    """Where a summary has no paired interval, the two scores count as unrelated, which makes it wider."""
    dense, exported = summary["dense"], summary["exported"]
    size = exported.get("packed_bytes", exported["bytes"]) if goal == "size" else shipped_bytes(summary)
    figures = {"times_smaller": dense["bytes"] / size, "bytes": size}
    if (speedup := speedup_in(summary)) is not None:
        figures["speedup"] = speedup
    if "drop" in exported or "accuracy" not in exported:
        return exported | figures
    figures["drop"] = drop = 100 * (dense["accuracy"] - exported["accuracy"])
    if count := summary.get("test_images"):
        margin = 196 * math.sqrt(sum(s["accuracy"] * (1 - s["accuracy"]) for s in (dense, exported)) / count)
        figures |= {"drop_low": drop - margin, "drop_high": drop + margin}
    return figures


def _object(found: Frontier, objections: Sequence[str]) -> None:
    if objections:
        found.headline = f"Not worth shipping: {'; '.join(objections)}. {found.headline}"
        found.met, found.file = False, None


def _other_points(search: Search, folder: Path, best: Trial) -> list[str]:
    """Name each other file that no trial beats in both cost and drop, with the tolerance that would choose it."""
    lines, metric = [], metric_in(search)
    for trial in (trial for trial in frontier_of(search) if trial is not best):
        figures, path = trial["validation"], folder / "trials" / f"{trial['number']:03}" / trial["file"]
        lines.append(
            f"Also on the frontier: {trial['label']}, {gains(figures)}, counts as "
            f"{metric.shown_points(figures['judged_drop'])} points: {path}"
        )
    again = "To test one of those, repeat the search in its folder with a search.max_drop just above that figure."
    return [*lines, again] if lines else []


def search_frontier(search: Search, folder: Path, winner: Summary | None) -> Frontier:
    metric, dense, tolerance = metric_in(search), search["dense"], search["max_drop"]
    points = {
        trial["number"]: {
            "label": trial["label"],
            "detail": f"trial {trial['number']}: {' '.join(trial['overrides'])}",
            "margin": (trial["validation"]["drop_high"] - trial["validation"]["drop"]) / metric.points,
            **trial["validation"],
        }
        for trial in measured(search)
    }
    title, axis = job_title(search["record"]["config"]), f"validation {metric.title}"
    limit = metric.worse_by(dense["score"], tolerance)
    found = Frontier(title, axis, dense, list(points.values()), limit, metric, winner=winner)
    if (best := best_of(search)) is None:
        found.headline, found.met = "No trial has finished.", False
        return found
    figures, tested = best["validation"], None if winner is None else _tested(winner)
    found.chosen, found.met, found.file = (
        points[best["number"]],
        passes(search, best),
        str(folder / "best" / best["file"]),
    )
    lead = "" if found.met else f"Nothing met the tolerance of {_points(tolerance)}. The nearest is "
    loss = _loss(*((tested, "the test split") if tested and "drop" in tested else (figures, "validation")), metric)
    found.headline = f"{lead}{best['label']}: {gains(tested or figures)}, for {loss}."
    found.notes.append(
        f"Chosen among {len(points)} finished trials, for {search['goal']} within {_points(tolerance)}, on "
        f"{dense['samples']:,.0f} validation samples. There it has {_loss(figures, 'them', metric)}, which counts as "
        f"{metric.shown_points(figures['judged_drop'])} once the luck of choosing is allowed for."
    )
    found.notes += _unresolved(figures, tolerance) + _other_points(search, folder, best)
    found.notes += [f"Warning: {text}" for text in best.get("warnings", [])]
    _object(found, (winner or {}).get("objections", []))
    if search.get("val_may_be_learned"):
        found.notes.append(MAY_BE_LEARNED)
    if tested and tested.get("drop", 0) > tolerance and found.met:
        sure = "even at the near end of its interval" if tested["drop_low"] > tolerance else "by less than its noise"
        found.notes.append(f"On the test split the loss is above the tolerance, {sure}.")
    if search["status"] != "finished":
        found.notes.append("The search has not run to its end.")
    if search["test_scorings"] > 1:
        found.notes.append(
            f"The search went on after it had ended, so {search['test_scorings']} winners have been tested."
        )
    return found


def comparable(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs of one model, on the same data and target. With the same seed they must have the same dense score too."""
    groups: dict[tuple[str, int], list[Run]] = {}
    scores: dict[tuple[str, object], list[float]] = {}
    for run in (run for run in runs if run.is_scored):
        assert run.summary is not None
        config: Mapping[str, Any] = run.summary.get("config", {})
        data = run.summary.get("identity", {}).get("data")
        timing = [config.get("export", {}).get(key, 1) for key in ("latency_batch", "latency_threads")]
        parts = [job_title(config), config.get("model"), run.summary["dense"]["macs"], config.get("target", "cpu")]
        key = json.dumps([*parts, timing, data, run.summary.get("test_images"), run.metric.name], sort_keys=True)
        seen = scores.setdefault((key, run.summary.get("seed", run.name)), [])
        if (score := run.summary["dense"][run.metric.name]) not in seen:
            seen.append(score)
        groups.setdefault((key, seen.index(score)), []).append(run)
    return list(groups.values())


def sweep_frontier(runs: Sequence[Run], goal: str, tolerance: float | None) -> Frontier:
    """`runs` are comparable. Times are speed-ups over one dense time, since a machine's speed drifts between runs."""
    summaries = {run.name: run.summary for run in runs if run.summary is not None}
    metric = runs[0].metric
    keys = {"score": metric.name, "latency_ms": "latency_ms", "bytes": "bytes"}
    if not (timed := all("latency_ms" in summary["dense"] for summary in summaries.values())):
        goal, _ = "size", keys.pop("latency_ms")
    dense = {name: statistics.fmean(s["dense"][key] for s in summaries.values()) for name, key in keys.items()}
    tolerance = metric.usual_tolerance(dense["score"]) if tolerance is None else tolerance
    validated = all(summary.get("validation") for summary in summaries.values())
    points: list[dict[str, Any]] = []
    for point in aggregate(runs):
        tested = [_tested(summaries[name], goal) for name in point["names"]]
        means = {
            key: statistics.fmean(t[key] for t in tested)
            for key in ("drop", "drop_low", "drop_high", "bytes", "times_smaller", "speedup_low", "speedup_high")
            if all(key in t for t in tested)
        }
        seen = [summaries[name].get("validation", {}) for name in point["names"]]
        judged = statistics.fmean(metric.lost(s["dense"], s["exported"]) for s in seen) if validated else means["drop"]
        figures = {"judged": judged} | ({"latency_ms": dense["latency_ms"] / point["speedup"]} if timed else {})
        margin = (means.get("drop_high", means["drop"]) - means["drop"]) / metric.points
        points.append(point | means | figures | {"detail": point["recipe"], "margin": margin})
    first = next(iter(summaries.values()))
    title, limit = job_title(first.get("config", {})), metric.worse_by(dense["score"], tolerance)
    found = Frontier(title, f"test {metric.title}", dense, points, limit, metric)
    passing = [point for point in points if point["judged"] <= tolerance + 1e-9]
    fastest = max((point["speedup"] for point in passing if timed), default=0.0)
    near = [point for point in passing if goal == "size" or point["speedup"] * NOISE >= fastest]
    best = min(near, key=lambda p: p["bytes"]) if passing else min(points, key=lambda p: p["judged"])
    lead = "" if passing else f"Nothing is within {_points(tolerance)}. The nearest is "
    found.chosen, found.met, found.winner = best, bool(passing), summaries[best["names"][0]]
    found.headline = f"{lead}{best['label']}: {gains(best)}, for {_loss(best, 'the test split', metric)}."
    where = "validation" if validated else "the test split, for want of validation scores, which flatters it"
    found.notes.append(f"Chosen among {len(points)} recipes, for {goal} within {_points(tolerance)}, on {where}.")
    found.notes += _unresolved(best, tolerance)
    folder = next(run.folder for run in runs if run.name == best["names"][0])
    file: Mapping[str, Any] = found.winner.get("file", {"name": FIRST_FILE})
    found.file = str(
        (folder or Path(best["names"][0])) / (file.get("smallest", file["name"]) if goal == "size" else file["name"])
    )
    _object(found, found.winner.get("objections", []))
    return found


def frontiers_of(runs: Sequence[Run], goal: str, tolerance: float | None) -> list[tuple[list[Run], Frontier]]:
    """One for each search, and one for each set of comparable runs where there are several runs."""
    found = [
        ([run], search_frontier(run.search, run.folder.parent, run.summary))
        for run in runs
        if run.search is not None and run.folder is not None
    ]
    groups = comparable([run for run in runs if run.search is None])
    several = len(found) + sum(map(len, groups)) > 1
    return found + [(group, sweep_frontier(group, goal, tolerance)) for group in groups if several]


def trial_rows(search: Search) -> list[dict[str, Any]]:
    rows = []
    for trial in search["trials"]:
        row: dict[str, Any] = {**trial, "verdict": f"{trial['status']}: {trial.get('reason', 'not to its end')}"}
        if trial["status"] == "finished":
            figures, verdict = trial["validation"], "within" if passes(search, trial) else "outside"
            row |= figures | {"verdict": verdict + ", chosen" * (trial["number"] == search.get("best"))}
            row["interval"] = " to ".join(
                metric_in(search).shown_points(figures[f"drop_{end}"]) for end in ("low", "high")
            )
        rows.append(row)
    return rows
