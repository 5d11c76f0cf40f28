"""The end of a run, a scan or a sweep: terminal, report and W&B."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paring.plugins.registry import target_in
from paring.records.searches import Trial
from paring.records.summaries import History, Summary
from paring.reports.answers import Frontier, comparable, frontiers_of, search_frontier, sweep_frontier, trial_rows
from paring.reports.curves import aggregate
from paring.reports.page import write_csv, write_report
from paring.reports.papers import as_latex, as_markdown, can_draw, drawn
from paring.reports.ranking import Ranking, ranking_rows, ranking_table, rankings_of
from paring.reports.results import Run, find_runs, level_label, read_run, read_scans
from paring.reports.terminal import say, show_table, table_as_text
from paring.reports.verdict import show_summary
from paring.reports.wandb_run import Tracker
from paring.run.storage.folder import TOKENIZER_FILES, RunFolder
from paring.run.storage.provenance import environment
from paring.run.storage.records import Record
from paring.system.files import write_bytes, write_json, write_text


@contextmanager
def tracked(record: Record, folder: Path, device: str | None = None) -> Iterator[Tracker]:
    tracker, status, settings = Tracker(), 1, record.config.logger
    try:
        if settings["kind"] == "wandb":
            config = {**record.stored()["config"], "environment": environment(record.threads, device)}
            identity = {"run_id": record.run_id, "group": record.group, "job_type": record.command}
            named = {**settings, "name": settings["name"] or record.name}
            tracker.start(named, folder, config=config, **identity)  # type: ignore[arg-type]
        yield tracker
        status = 0
    finally:
        if line := tracker.finish(status):
            say(line)


def close_run(folder: RunFolder, summary: Summary, history: History, tracker: Tracker) -> None:
    run = Run(folder.path.name, summary["command"], summary, history, read_scans(folder.path), folder.path)
    write_json(folder.path / "history.json", history)
    write_report([run], folder.path / "report.html", folder.path / "results.csv")
    files = dict.fromkeys((target_in(summary).file_name, summary["file"]["name"], "model.safetensors"))
    files |= dict.fromkeys(path.name for path in folder.path.glob(TOKENIZER_FILES))
    tracker.log_run(run, [folder.path / name for name in files if (folder.path / name).exists()])
    write_json(folder.summary, summary)
    show_summary(summary, folder.path)
    say(f"Results: {folder.path}")


def close_scan(folder: RunFolder, tracker: Tracker) -> None:
    (run,) = find_runs([folder.path])
    write_report([run], folder.path / "report.html", folder.path / "results.csv")
    tracker.log_scans(run.scans)
    metric = run.metric
    for table in run.scans:
        levels = [level_label(point) for point in table["whole_model"]]
        ranked = sorted(table["layers"].items(), key=lambda item: -item[1][-1]["divergence"])
        curves = [("whole model", table["whole_model"]), *ranked[:3]]
        rows = [(name, *(metric.shown(point[metric.name], 1) for point in curve)) for name, curve in curves]
        show_table([table["kind"], *levels], rows)
    first = run.scans[0]
    dense = metric.shown(first["baseline"], 1)
    say(f"{metric.heading} on {first['samples']} validation samples (dense: {dense}), worst layers first.")
    say(f"Every layer: {folder.path / 'report.html'}")


def table_beside(page: Path) -> Path:
    return page.with_name("results.csv" if page.name == "report.html" else f"{page.stem}.csv")


def _show(members: Sequence[Run], frontier: Frontier) -> None:
    metric = frontier.metric
    if (search := members[0].search) is not None:
        forms: dict[str, Any] = {"speedup": "{:.2f}x".format, "times_smaller": "{:.1f}x".format}
        forms |= dict.fromkeys(("drop", "judged_drop"), metric.shown_points)
        rows = [
            (
                f"{row['number']}: {row['label']}",
                *(form(row[key]) if key in row else "" for key, form in forms.items()),
                row["verdict"].partition(":")[0],
            )
            for row in trial_rows(search)
        ]
        show_table([f"Trials of {frontier.title}", "Speed", "Smaller", "Points lost", "Counts as", "Verdict"], rows)
    else:
        timed = "latency_ms" in frontier.costs
        rows = [
            (
                p["label"],
                str(p["seeds"]),
                metric.shown(p["score"])
                + f" ± {metric.shown_points(metric.points * p['score_std'])}" * (p["seeds"] > 1),
                f"{p['bytes']:,.0f}",
                f"{p['times_smaller']:.2f}x",
                *((f"{p['latency_ms']:.3f}", f"{p['speedup']:.2f}x") if timed else ()),
            )
            for p in frontier.points
        ]
        dense = frontier.dense
        first = (
            "(baseline)",
            "",
            metric.shown(dense["score"]),
            f"{dense['bytes']:,.0f}",
            "",
            *((f"{dense['latency_ms']:.3f}", "") if timed else ()),
        )
        show_table(
            [frontier.title, "Seeds", metric.heading, "Bytes", "Smaller", *["Latency (ms)", "Speed"] * timed],
            [first, *rows],
        )
    for line in (frontier.headline, *frontier.notes, *([f"Ship {frontier.file}"] if frontier.file else [])):
        say(line)


def _write_rankings(rankings: Sequence[Ranking], page: Path) -> None:
    stem = "" if page.name == "report.html" else f"{page.stem}-"
    texts = {f"{stem}ranking.tex": as_latex(rankings), f"{stem}ranking.md": as_markdown(rankings)}
    pictures = {f"{stem}curves.{kind}": kind for kind in ("pdf", "svg") if can_draw()}
    RunFolder(page.parent).manifest().claim(
        [f"{stem}ranking.csv", *texts, *pictures], "move it, or choose another folder"
    )
    write_csv(page.with_name(f"{stem}ranking.csv"), ranking_rows(rankings))
    for name, text in texts.items():
        write_text(page.with_name(name), text)
    for name, kind in pictures.items():
        write_bytes(page.with_name(name), drawn(rankings, kind))
    figures = "" if pictures else "; the paper extra adds the curves as PDF and SVG"
    say(f"For a paper: {', '.join([*texts, *pictures])}, beside the report{figures}")


def compare(
    runs: Sequence[Run], page: Path, failures: Mapping[str, str], goal: str | None = None, max_drop: float | None = None
) -> list[Ranking]:
    """Write the page and the tables. The terminal shows what to deploy if a goal is given, and else the ranking."""
    rankings, aim = rankings_of(runs), goal or "latency"
    write_report(runs, page, table_beside(page), failures, goal, max_drop, rankings)
    sections = frontiers_of(runs, aim, max_drop) or [(g, sweep_frontier(g, aim, max_drop)) for g in comparable(runs)]
    for_a_goal, ranked = (
        goal is not None or max_drop is not None,
        {n for r in rankings for p in r.points for n in p["names"]},
    )
    for members, frontier in sections:
        if for_a_goal or members[0].name not in ranked:
            _show(members, frontier)
    for ranking in () if for_a_goal else rankings:
        say(ranking.title)
        say(table_as_text(*ranking_table(ranking)))
        say("\n".join(filter(None, [ranking.headline, *ranking.notes])))
    if rankings:
        _write_rankings(rankings, page)
    say(f"Report: {page}")
    return rankings


def log_trial(record: Record, search: Path, trial: Trial, history: History) -> None:
    """One W&B run, in the search's group."""
    settings, tracker = {**record.config.logger, "name": f"{trial['number']}: {trial['label']}"}, Tracker()
    if settings["kind"] == "wandb":
        config = {**record.stored()["config"], "trial": {key: trial.get(key) for key in ("number", "origin", "reason")}}
        tracker.start(settings, search, run_id=None, group=search.name, job_type="trial", config=config)
        for row in (*history, {f"validation/{key}": value for key, value in trial.get("validation", {}).items()}):
            tracker.log_step(row)
        tracker.finish(int(trial["status"] == "failed"))


def _say_where(tracker: Tracker, folder: Path, inner: str) -> None:
    """Close the summary's run. Offline, name it with the runs in the folders `inner`, which is a glob."""
    if line := tracker.finish(0):
        places = " ".join(f"{shlex.quote(str(folder))}{part}/wandb/offline-run-*" for part in ("", f"/{inner}"))
        say(f"W&B ran offline. To upload: wandb sync {places}" if "offline" in line else line)


def close_search(record: Record, folder: Path) -> None:
    """The page, the answer, and a W&B run that holds the frontier. The winner's own run has the artifact."""
    (run,) = runs = [read_run(folder, folder.name)]
    assert run.search is not None
    compare(runs, folder / "report.html", {})
    say(f"To make it again: {run.command}")
    settings, config = {**record.config.logger, "name": f"{folder.name} summary"}, record.stored()["config"]
    columns = ("number", "label", "verdict", "score", "drop", "drop_low", "drop_high", "latency_ms", "bytes", "command")
    tracker = Tracker()
    if settings["kind"] == "wandb":
        tracker.start(settings, folder, run_id=None, group=folder.name, job_type="summary", config=config)
        tracker.log_frontier(search_frontier(run.search, folder, run.summary), "search")
        tracker.log_table("search/trials", trial_rows(run.search), columns)
    _say_where(tracker, folder, "best")


def close_sweep(folder: Path, logger: Mapping[str, Any], failures: Mapping[str, str]) -> None:
    """The report of everything in the folder, and a W&B run that holds the curves."""
    rankings = compare(runs := find_runs([folder]), folder / "report.html", failures)
    if (points := aggregate(runs)) and logger["kind"] == "wandb":
        tracker, settings = Tracker(), {**logger, "name": f"{folder.name} summary"}
        tracker.start(
            settings, folder, run_id=None, group=folder.name, job_type="summary", config={"failed": list(failures)}
        )
        for index, ranking in enumerate(rankings):
            tracker.log_ranking(ranking, f"ranking{index or ''}")
        tracker.log_sweep(points)
        for index, (_, frontier) in enumerate(frontiers_of(runs, "latency", None)):
            tracker.log_frontier(frontier, f"sweep{index or ''}")
        _say_where(tracker, folder, "*")
