"""Recommending one recipe from a search or from a set of comparable runs. The words for it are in `templates`.

A recipe is a choice of methods and their settings. Its "drop" is the points of score that it loses against the dense
model, and the "tolerance" is the largest drop that the user accepts. The "goal" is what to minimise within it:
"latency" or "size". A sweep is a set of runs that the user has listed, and a search chooses its own, the trials.
"""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path

from paring.migrations import FORMER_DEFAULT_FILE
from paring.records.metrics import Metric, metric_in
from paring.records.searches import Search, best_of, frontier_of, measured, passes
from paring.records.summaries import TIMING_NOISE, Figures, Summary, shipped_bytes, speeds_in
from paring.reports.curves import Point, aggregate, means_of
from paring.reports.labels import job_title, ratio_in_words, speed_in_words
from paring.reports.results import Row, Run
from paring.reports.templating import paragraphs

MAY_BE_LEARNED = (
    "The validation samples came out of the training data. If the dense model was trained on them, their drops do not "
    "tell what new samples lose; give the data a val split that it has not seen, beside its test split."
)
_TEST_FIGURES = ("drop", "drop_low", "drop_high", "bytes", "times_smaller", "speedup_low", "speedup_high")


@dataclass
class Frontier:
    """Holds the recipes that were tried, the one that is recommended, and the words that explain the choice.

    Each of the `points` stands for a recipe. It has a `label`, a `detail` to show on hovering, a `score`, a `drop`,
    and its `latency_ms` and `bytes`. `axis` is the title of the scores' axis, `met` says whether the `chosen` point is
    within the tolerance, and `file` is the file to ship.
    """

    run: Run
    """The search, or the first run of the recommended recipe."""
    title: str
    axis: str
    dense: Figures  # the dense model's score and costs
    points: list[Point]
    limit: float
    """The worst score that the tolerance allows."""
    metric: Metric
    chosen: Point | None = None
    headline: str = "No trial has finished."
    notes: list[str] = field(default_factory=list)
    met: bool = False
    file: Path | None = None

    def recommend(
        self, chosen: Point, file: Path, template: str, *, met: bool, tested: Figures, tolerance: float, **facts: object
    ) -> None:
        """Choose a point, and explain why by filling in the template with the `facts`.

        `met` says whether the point was chosen within the `tolerance`, and `tested` has its figures on the test split.
        If the point's file is not worth shipping, the headline says so, and the file is not named.
        """
        self.chosen = chosen
        is_contradicted = met and tested.get("drop_low", 0) > tolerance  # the test split's whole interval is beyond it
        if not self.run.objections:  # these are the reasons not to ship the run's file
            self.file = file
            self.met = met and not is_contradicted
        facts |= {"tested": tested, "tolerance": tolerance, "is_contradicted": is_contradicted}
        self.headline, *self.notes = paragraphs(template, frontier=self, chosen=chosen, met=met, gains=gains, **facts)

    @property
    def costs(self) -> list[str]:
        """The keys of the costs that were measured."""
        return [cost for cost in ("latency_ms", "bytes") if cost in self.dense]


def gains(figures: Figures) -> str:
    """Say what a file gains over the dense one, such as "2.0x faster and 4.0x smaller"."""
    size = ratio_in_words(figures["times_smaller"], "smaller", "larger")
    return f"{speed_in_words(figures)} and {size}" if "speedup" in figures else size


def _test_figures(summary: Summary, goal: str = "latency") -> Figures:
    """Return a run's gains, and its drop on the test split.

    If the summary has no drop with a paired interval, the interval is computed as if the two accuracies were
    independent, which makes it wider.
    """
    dense, exported = summary["dense"], summary["exported"]
    # If size is the goal, the smallest file counts, which is the packed one if the run has written one.
    size = exported.get("packed_bytes", exported["bytes"]) if goal == "size" else shipped_bytes(summary)
    figures = speeds_in(summary) | {"times_smaller": dense["bytes"] / size, "bytes": size}
    if "drop" in exported or "accuracy" not in exported:
        return figures
    figures["drop"] = drop = 100 * (dense["accuracy"] - exported["accuracy"])  # in percentage points
    if samples := summary.get("test_images"):
        variance = sum(stage["accuracy"] * (1 - stage["accuracy"]) for stage in (dense, exported)) / samples
        margin = 196 * math.sqrt(variance)  # 1.96 standard errors, in points
        figures.update(drop_low=drop - margin, drop_high=drop + margin)
    return figures


def _search_frontier(run: Run, search: Search) -> Frontier:
    """Recommend a search's best trial. Once that has been scored on the test split, `run.summary` is its summary."""
    metric = metric_in(search)
    points = {
        trial["number"]: {
            **trial,
            "detail": f"trial {trial['number']}: {' '.join(trial['overrides'])}",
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
    # These are the files that some other tolerance would choose. `run.folder` is `best/`, which lies beside `trials/`.
    alternatives = {
        run.folder.with_name("trials") / f"{trial['number']:03}" / trial["file"]: trial
        for trial in frontier_of(search)
        if trial is not best
    }
    frontier.recommend(
        points[best["number"]],
        run.folder / best["file"],
        "search_answer.txt.jinja",
        met=passes(search, best),
        tolerance=search["max_drop"],
        search=search,
        tested=_test_figures(run.summary) if run.summary else {},
        alternatives=alternatives,
        may_be_learned=MAY_BE_LEARNED,
    )
    return frontier


def comparable(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the scored runs by their model, data and target. A search is in no group.

    Two runs with the same seed but different dense scores had different baselines, so they go into different groups.
    """
    groups: dict[tuple[str, int], list[Run]] = {}  # by the setting and the number of the baseline
    dense_scores: dict[tuple[str, object], list[float]] = {}  # the distinct ones, by the setting and the seed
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
        baseline_number = scores_of_seed.index(score)
        groups.setdefault((key, baseline_number), []).append(run)
    return list(groups.values())


def _choose(points: Sequence[Point], goal: str) -> Point:
    """Return the point with the fewest bytes. If the goal is latency, it must be about as fast as the fastest."""
    if goal != "size":
        fastest = max(point["speedup"] for point in points)
        # Times that differ by less than the factor `TIMING_NOISE` cannot be told apart.
        points = [point for point in points if point["speedup"] * TIMING_NOISE >= fastest]
    return min(points, key=itemgetter("bytes"))


def _sweep_points(runs: Sequence[Run], dense: Figures, goal: str, validated: bool) -> list[Point]:
    """Return a point for each recipe, with the mean test figures of its `members`, the runs that differ only in seed.

    A point's key `judged` holds the drop that is compared with the tolerance. It is the drop on the validation split if
    `validated` says that all runs have one, and else the drop on the test split.

    A machine's speed drifts between runs, so a latency is given as the `dense` one divided by the recipe's speed-up.
    """
    metric = runs[0].metric
    points = aggregate(runs)
    for point in points:
        summaries = [run.summary for run in point["members"]]
        point |= means_of([_test_figures(summary, goal) for summary in summaries], _TEST_FIGURES)
        if validated:
            scores = [summary["validation"] for summary in summaries]
            point["judged"] = statistics.fmean(metric.lost(score["dense"], score["exported"]) for score in scores)
        else:
            point["judged"] = point["drop"]
        if "latency_ms" in dense:
            point["latency_ms"] = dense["latency_ms"] / point["speedup"]
        point["detail"] = point["recipe"]
    return points


def _sweep_frontier(runs: Sequence[Run], goal: str, tolerance: float | None) -> Frontier:
    """Recommend the best recipe for the `goal` within the `tolerance`, or else the one with the smallest drop."""
    metric = runs[0].metric
    baselines = [run.summary["dense"] for run in runs]
    dense = means_of(baselines, ("latency_ms", "bytes"))
    dense["score"] = statistics.fmean(baseline[metric.name] for baseline in baselines)
    if "latency_ms" not in dense:  # the runs were not timed
        goal = "size"
    if tolerance is None:
        tolerance = metric.usual_tolerance(dense["score"])
    validated = all(run.summary.get("validation") for run in runs)

    points = _sweep_points(runs, dense, goal, validated)

    passing = [point for point in points if point["judged"] <= tolerance + 1e-9]  # with room for rounding errors
    best = _choose(passing, goal) if passing else min(points, key=itemgetter("judged"))
    winner = best["members"][0]
    file = winner.summary.get("file", {"name": FORMER_DEFAULT_FILE})  # an earlier release's summary names no file
    file_name = file.get("smallest", file["name"]) if goal == "size" else file["name"]
    frontier = Frontier(
        run=winner,
        title=job_title(winner.config),
        axis=f"test {metric.title}",
        dense=dense,
        points=points,
        limit=metric.worse_by(dense["score"], tolerance),
        metric=metric,
    )
    frontier.recommend(
        best,
        winner.folder / file_name,
        "sweep_answer.txt.jinja",
        met=bool(passing),
        tested=best,
        tolerance=tolerance,
        goal=goal,
        validated=validated,
    )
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
