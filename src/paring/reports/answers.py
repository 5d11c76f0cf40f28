"""Recommending one recipe from a search or from a set of comparable runs, and explaining the choice."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

from paring.migrations import FIRST_FILE
from paring.records.metrics import ACCURACY, Metric, metric_in
from paring.records.searches import Search, Trial, best_of, frontier_of, measured, passes
from paring.records.summaries import NOISE, Figures, Summary, shipped_bytes
from paring.reports.curves import Point, aggregate, means_of
from paring.reports.labels import job_title, ratio_in_words, speed_in_words
from paring.reports.results import Row, Run, speedup_in

MAY_BE_LEARNED = (
    "The validation samples came out of the training data. If the dense model was trained on them, their drops do not "
    "tell what new samples lose; give the data a val split that it has not seen, beside its test split."
)
_TEST_FIGURES = ("drop", "drop_low", "drop_high", "bytes", "times_smaller", "speedup_low", "speedup_high")


@dataclass
class Frontier:
    """Holds the recipes that were tried, the one that is recommended, and the words that explain the choice.

    Each of the `points` stands for a recipe. It has a `label`, a `detail` to show on hovering, a `score`, its
    `latency_ms` and `bytes`, and a `margin`, which is the length of the score's error bar. `axis` is the title of the
    scores' axis, `met` says whether the `chosen` point is within the tolerance, and `file` is the file to ship.
    """

    run: Run
    """The search, or the first run of the recommended recipe."""
    title: str
    axis: str
    dense: Figures
    points: list[Point]
    limit: float
    """The worst score that the tolerance allows."""
    metric: Metric
    chosen: Point | None = None
    headline: str = "No trial has finished."
    notes: list[str] = field(default_factory=list)
    met: bool = False
    file: Path | None = None

    def recommend(self, chosen: Point, headline: str, file: Path, *, met: bool) -> None:
        """Choose a point. If its file is not worth shipping, say so instead of naming the file."""
        self.chosen = chosen
        if self.run.objections:
            self.headline = f"Not worth shipping: {'; '.join(self.run.objections)}. {headline}"
        else:
            self.headline = headline
            self.file = file
            self.met = met

    @property
    def costs(self) -> list[str]:
        return [cost for cost in ("latency_ms", "bytes") if cost in self.dense]


def gains(figures: Figures) -> str:
    """Say what a file gains over the dense one, such as "2.0x faster and 4.0x smaller"."""
    size = ratio_in_words(figures["times_smaller"], "smaller", "larger")
    return f"{speed_in_words(figures)} and {size}" if "speedup" in figures else size


def _as_points(tolerance: float) -> str:
    return "1 point" if tolerance == 1 else f"{tolerance:g} points"


def _loss_in_words(figures: Figures, where: str, metric: Metric) -> str:
    shown = metric.shown_points
    unit = "points" if metric == ACCURACY else f"points of {metric.title}"
    text = f"{shown(figures['drop'])} {unit} lost on {where}"
    if "drop_low" in figures:
        text += f" (95% interval: {shown(figures['drop_low'])} to {shown(figures['drop_high'])})"
    return text


def _resolution_notes(figures: Figures, tolerance: float) -> list[str]:
    """Return a note if the interval of the loss is too wide to judge it by the tolerance."""
    margin = (figures["drop_high"] - figures["drop_low"]) / 2 if "drop_low" in figures else 0.0
    if not margin > tolerance:
        return []
    doubt = f"this loss may be {margin:.2g} more or less."
    if not tolerance:
        return [f"The data cannot show that nothing is lost: {doubt}"]
    return [
        f"The data cannot resolve a tolerance of {_as_points(tolerance)}: {doubt} "
        f"That would take {(margin / max(tolerance, 1e-9)) ** 2:.1f} times as many samples."
    ]


def _test_figures(summary: Summary, goal: str = "latency") -> Figures:
    """Return a run's gains, and its drop on the test split.

    If the summary has no drop with a paired interval, the interval is computed as if the two accuracies were
    independent, which makes it wider.
    """
    dense, exported = summary["dense"], summary["exported"]
    size = exported.get("packed_bytes", exported["bytes"]) if goal == "size" else shipped_bytes(summary)
    figures = {"times_smaller": dense["bytes"] / size, "bytes": size}
    speedup = speedup_in(summary)
    if speedup is not None:
        figures["speedup"] = speedup
    if "drop" in exported or "accuracy" not in exported:
        return exported | figures
    figures["drop"] = drop = 100 * (dense["accuracy"] - exported["accuracy"])
    if count := summary.get("test_images"):
        variance = sum(stage["accuracy"] * (1 - stage["accuracy"]) for stage in (dense, exported)) / count
        margin = 196 * math.sqrt(variance)  # 1.96 standard errors, in points
        figures.update(drop_low=drop - margin, drop_high=drop + margin)
    return figures


def _alternatives(search: Search, folder: Path, best: Trial) -> list[str]:
    """Return a note on each trial other than `best` that some other tolerance would choose, with that tolerance."""
    lines = []
    for trial in frontier_of(search):
        if trial is not best:
            figures = trial["validation"]
            path = folder / "trials" / f"{trial['number']:03}" / trial["file"]
            lines.append(
                f"Also on the frontier: {trial['label']}, {gains(figures)}, counts as "
                f"{metric_in(search).shown_points(figures['judged_drop'])} points: {path}"
            )
    if lines:
        lines.append(
            "To test one of those, repeat the search in its folder with a search.max_drop just above that figure."
        )
    return lines


def _search_notes(search: Search, folder: Path, best: Trial, tested: Figures) -> list[str]:
    """Say how the best trial was chosen, what else there is, and what casts doubt on the choice.

    `tested` holds the best trial's figures on the test split, and may be empty.
    """
    metric = metric_in(search)
    tolerance = search["max_drop"]
    figures = best["validation"]
    notes = [
        f"Chosen among {len(measured(search))} finished trials, for {search['goal']} within {_as_points(tolerance)}, "
        f"on {search['dense']['samples']:,.0f} validation samples. There it has "
        f"{_loss_in_words(figures, 'them', metric)}, which counts as "
        f"{metric.shown_points(figures['judged_drop'])} once the luck of choosing is allowed for.",
        *_resolution_notes(figures, tolerance),
        *_alternatives(search, folder, best),
        *(f"Warning: {text}" for text in best.get("warnings", [])),
    ]
    if search.get("val_may_be_learned"):
        notes.append(MAY_BE_LEARNED)
    if tested.get("drop", 0) > tolerance:
        if "drop_low" not in tested:
            how_far = "on too few samples to tell how surely"
        elif tested["drop_low"] > tolerance:
            how_far = "even at the near end of its interval"
        else:
            how_far = "by less than its noise"
        notes.append(f"On the test split the loss is above the tolerance, {how_far}.")
    if search["status"] != "finished":
        notes.append("The search has not run to its end.")
    if search["test_scorings"] > 1:
        notes.append(f"The search went on after it had ended, so {search['test_scorings']} winners have been tested.")
    return notes


def _search_frontier(run: Run, search: Search) -> Frontier:
    """Recommend a search's best trial. Once that has been scored on the test split, `run.summary` is its summary."""
    metric = metric_in(search)
    points = {
        trial["number"]: {
            "label": trial["label"],
            "detail": f"trial {trial['number']}: {' '.join(trial['overrides'])}",
            "margin": (trial["validation"]["drop_high"] - trial["validation"]["drop"]) / metric.points,
            **trial["validation"],
        }
        for trial in measured(search)
    }
    frontier = Frontier(
        run=run,
        title=job_title(search["record"]["config"]),
        axis=f"validation {metric.title}",
        dense=search["dense"],
        points=list(points.values()),
        limit=metric.worse_by(search["dense"]["score"], search["max_drop"]),
        metric=metric,
    )
    best = best_of(search)
    if best is None:
        return frontier
    met = passes(search, best)
    tested = _test_figures(run.summary) if run.summary else {}
    if "drop" in tested:
        loss = _loss_in_words(tested, "the test split", metric)
    else:
        loss = _loss_in_words(best["validation"], "validation", metric)
    lead = "" if met else f"Nothing met the tolerance of {_as_points(search['max_drop'])}. The nearest is "
    headline = f"{lead}{best['label']}: {gains(tested or best['validation'])}, for {loss}."
    frontier.recommend(points[best["number"]], headline, run.folder / best["file"], met=met)
    # The loss on the test split needs a note only where the headline says that the tolerance is met.
    frontier.notes = _search_notes(search, run.folder.parent, best, tested if frontier.met else {})
    return frontier


def comparable(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the scored runs by their model, data and target. A search is in no group.

    Two runs with the same seed but different dense scores had different baselines, so they go into different groups.
    """
    groups: dict[tuple[str, int], list[Run]] = {}
    dense_scores: dict[tuple[str, object], list[float]] = {}
    for run in runs:
        summary, config = run.summary, run.config
        if run.search or not run.is_scored:
            continue
        setting = [
            job_title(config),
            config.get("model"),
            summary["dense"]["macs"],
            config.get("target", "cpu"),
            [config.get("export", {}).get(key, 1) for key in ("latency_batch", "latency_threads")],
            summary.get("identity", {}).get("data"),
            summary.get("test_images"),
            run.metric.name,
        ]
        key = json.dumps(setting, sort_keys=True)
        scores_of_seed = dense_scores.setdefault((key, summary.get("seed", run.name)), [])
        score = summary["dense"][run.metric.name]
        if score not in scores_of_seed:
            scores_of_seed.append(score)
        # Each seed's first baseline goes into group 0 of this setting, its second into group 1, and so on.
        groups.setdefault((key, scores_of_seed.index(score)), []).append(run)
    return list(groups.values())


def _choose(points: Sequence[Point], goal: str) -> Point:
    """Return the point with the fewest bytes. If the goal is latency, it must be about as fast as the fastest."""
    if goal != "size":
        fastest = max(point["speedup"] for point in points)
        points = [point for point in points if point["speedup"] * NOISE >= fastest]
    return min(points, key=itemgetter("bytes"))


def _sweep_points(runs: Sequence[Run], dense: Figures, goal: str, validated: bool) -> list[Point]:
    """Return a point for each recipe among the runs, with its figures on the test split and the drop it is `judged` by.

    That drop is the one on the validation split if all runs are `validated`, and else the one on the test split.
    A machine's speed drifts between runs, so a latency is given as the `dense` one divided by the recipe's speed-up.
    """
    metric = runs[0].metric
    points = aggregate(runs)
    for point in points:
        summaries = [run.summary for run in runs if run.name in point["names"]]
        point |= means_of([_test_figures(summary, goal) for summary in summaries], _TEST_FIGURES)
        if validated:
            scores = [summary["validation"] for summary in summaries]
            point["judged"] = statistics.fmean(metric.lost(score["dense"], score["exported"]) for score in scores)
        else:
            point["judged"] = point["drop"]
        if "latency_ms" in dense:
            point["latency_ms"] = dense["latency_ms"] / point["speedup"]
        point["detail"] = point["recipe"]
        point["margin"] = (point.get("drop_high", point["drop"]) - point["drop"]) / metric.points
    return points


def _sweep_frontier(runs: Sequence[Run], goal: str, tolerance: float | None) -> Frontier:
    """Recommend one recipe among comparable runs: the best for the `goal` within the `tolerance`, or the nearest."""
    metric = runs[0].metric
    baselines = [run.summary["dense"] for run in runs]
    dense = means_of(baselines, ("latency_ms", "bytes"))
    dense["score"] = statistics.fmean(baseline[metric.name] for baseline in baselines)
    if "latency_ms" not in dense:
        goal = "size"
    if tolerance is None:
        tolerance = metric.usual_tolerance(dense["score"])
    validated = all(run.summary.get("validation") for run in runs)

    points = _sweep_points(runs, dense, goal, validated)

    passing = [point for point in points if point["judged"] <= tolerance + 1e-9]
    best = _choose(passing, goal) if passing else min(points, key=itemgetter("judged"))
    winner = next(run for run in runs if run.name in best["names"])
    file: Mapping[str, Any] = winner.summary.get("file", {"name": FIRST_FILE})
    file_name = file.get("smallest", file["name"]) if goal == "size" else file["name"]
    lead = "" if passing else f"Nothing is within {_as_points(tolerance)}. The nearest is "
    where = "validation" if validated else "the test split, for want of validation scores, which flatters it"
    frontier = Frontier(
        run=winner,
        title=job_title(winner.config),
        axis=f"test {metric.title}",
        dense=dense,
        points=points,
        limit=metric.worse_by(dense["score"], tolerance),
        metric=metric,
        notes=[
            f"Chosen among {len(points)} recipes, for {goal} within {_as_points(tolerance)}, on {where}.",
            *_resolution_notes(best, tolerance),
        ],
    )
    headline = f"{lead}{best['label']}: {gains(best)}, for {_loss_in_words(best, 'the test split', metric)}."
    frontier.recommend(best, headline, winner.folder / file_name, met=bool(passing))
    return frontier


def frontiers_of(runs: Sequence[Run], goal: str, tolerance: float | None) -> list[Frontier]:
    """Return a frontier for each search, and one for each set of comparable runs."""
    searches = [_search_frontier(run, run.search) for run in runs if run.search]
    return searches + [_sweep_frontier(group, goal, tolerance) for group in comparable(runs)]


def trial_rows(search: Search) -> list[Row]:
    """Return a row for each trial, with its validation figures and a `verdict` in words."""
    shown = metric_in(search).shown_points
    rows = []
    for trial in search["trials"]:
        row: Row = {**trial, "verdict": f"{trial['status']}: {trial.get('reason', 'not to its end')}"}
        if trial["status"] == "finished":
            row |= trial["validation"]
            row["verdict"] = "within" if passes(search, trial) else "outside"
            if trial["number"] == search.get("best"):
                row["verdict"] += ", chosen"
            row["interval"] = f"{shown(row['drop_low'])} to {shown(row['drop_high'])}"
        rows.append(row)
    return rows
