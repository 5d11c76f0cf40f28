"""Showing the results of a run, a scan, a search or a sweep: on the terminal, in the report and in W&B.

A scan measures how much compression each layer can take. A `Frontier` holds the results among which a file to ship is
chosen, and a `Ranking` compares methods with each other. A sweep is a set of runs that the user has listed, and a
search chooses its own runs, which are its trials. A `Tracker` logs to W&B, or does nothing until it is started.
"""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paring.plugins.registry import target_in
from paring.records.searches import Search, Trial
from paring.records.summaries import History, Summary, shipped_names
from paring.reports.answers import Frontier, frontiers_of, trial_rows
from paring.reports.curves import aggregate, score_with_spread
from paring.reports.page import Report, beside, write_csv
from paring.reports.papers import as_latex, as_markdown, can_draw, drawn
from paring.reports.ranking import Ranking, ranking_rows, ranking_table, rankings_of
from paring.reports.results import Run, find_runs, level_label, read_run, read_scans
from paring.reports.terminal import say, show_table, table_as_text
from paring.reports.verdict import show_summary
from paring.reports.wandb_run import Tracker
from paring.run.storage.folder import TOKENIZER_FILES, WEIGHTS, RunFolder
from paring.run.storage.provenance import environment
from paring.run.storage.records import Record
from paring.system.files import PlainData, write_bytes, write_json, write_text

_SHOWN_LAYERS = 3  # after a scan, the terminal lists so many of the most sensitive layers


@contextmanager
def tracking(record: Record, folder: Path, device: str) -> Iterator[Tracker]:
    """Yield a tracker for the job's W&B run, which does nothing if the config chooses another logger.

    At the end, close the W&B run and say where it is.
    """
    settings = record.config.logger
    tracker = Tracker()
    exit_code = 1  # W&B marks the run as failed, unless the block below ends without an error
    try:
        if settings["kind"] == "wandb":
            tracker.start(
                {**settings, "name": settings["name"] or record.name},
                folder,
                run_id=record.run_id,
                group=record.group,
                job_type=record.command,
                config={**record.stored()["config"], "environment": environment(record.threads, device)},
            )
        yield tracker
        exit_code = 0
    finally:
        if line := tracker.finish(exit_code):
            say(line)


def close_run(folder: RunFolder, summary: Summary, history: History, tracker: Tracker) -> None:
    """Write a run's history and report, log it, and then write the summary, which marks it as finished."""
    run = Run(folder.path.name, summary["command"], folder.path, summary, history, read_scans(folder.path))
    write_json(folder.path / "history.json", history)
    Report([run]).write(folder.path / "report.html")
    # Upload the target's usual file, the one to ship, the weights and any tokenizer.
    files = [folder.path / name for name in (target_in(summary).file_name, *shipped_names(summary["file"]), WEIGHTS)]
    for pattern in (TOKENIZER_FILES, "*.spm", "vocab.json"):  # the last two are SentencePiece's, which Marian uses
        files += folder.path.glob(pattern)
    tracker.log_run(run, [path for path in dict.fromkeys(files) if path.exists()])  # two of the names may be the same
    write_json(folder.summary, summary)
    show_summary(summary, folder.path)
    say(f"Results: {folder.path}")


def close_scan(folder: RunFolder, tracker: Tracker) -> None:
    """Write a scan's report, log it, and show the most sensitive layers for each kind of compression."""
    (run,) = find_runs([folder.path])
    Report([run]).write(folder.path / "report.html")
    tracker.log_scans(run.scans)
    metric = run.metric
    for scan in run.scans:
        # A level is a strength of compression, such as a sparsity. A curve has a point for each level.
        levels = [level_label(point) for point in scan["whole_model"]]
        # Each item is (name, curve), and they are ranked by the divergence at the curve's last level.
        ranked = sorted(scan["layers"].items(), key=lambda item: -item[1][-1]["divergence"])
        curves = [("whole model", scan["whole_model"]), *ranked[:_SHOWN_LAYERS]]
        rows = [(name, *(metric.shown(point[metric.name], digits=1) for point in curve)) for name, curve in curves]
        show_table([scan["kind"], *levels], rows)
    first = run.scans[0]
    dense = metric.shown(first["baseline"], digits=1)
    say(f"{metric.heading} on {first['samples']} validation samples (dense: {dense}), worst layers first.")
    say(f"Every layer: {folder.path / 'report.html'}")


def _show_trials(search: Search, frontier: Frontier) -> None:
    """Print a row for each trial of a search."""
    formats: dict[str, Any] = {
        "speedup": "{:.2f}x".format,
        "times_smaller": "{:.1f}x".format,
        "drop": frontier.metric.shown_points,
        "judged_drop": frontier.metric.shown_points,  # the drop corrected for luck, which must be within the tolerance
    }
    rows = []
    for trial in trial_rows(search):
        figures = (shown(trial[key]) if key in trial else "" for key, shown in formats.items())
        # A verdict may go on after a colon, and the table leaves that part out.
        rows.append((f"{trial['number']}: {trial['label']}", *figures, trial["verdict"].partition(":")[0]))
    show_table([f"Trials of {frontier.title}", "Speed", "Smaller", "Points lost", "Counts as", "Verdict"], rows)


def _show_points(frontier: Frontier) -> None:
    """Print a row for the baseline, and one for each recipe of a sweep."""
    metric = frontier.metric
    dense = frontier.dense
    is_timed = "latency_ms" in frontier.costs
    headings = [frontier.title, "Seeds", metric.heading, "Bytes", "Smaller"]
    baseline = ["(baseline)", "", metric.shown(dense["score"]), f"{dense['bytes']:,.0f}", ""]
    if is_timed:
        headings += ["Latency (ms)", "Speed"]
        baseline += [f"{dense['latency_ms']:.3f}", ""]
    rows = [baseline]
    for point in frontier.points:
        score = score_with_spread(point, metric)
        row = [point["label"], str(point["seeds"]), score, f"{point['bytes']:,.0f}", f"{point['times_smaller']:.2f}x"]
        if is_timed:
            row += [f"{point['latency_ms']:.3f}", f"{point['speedup']:.2f}x"]
        rows.append(row)
    show_table(headings, rows)


def _show_frontier(frontier: Frontier) -> None:
    """Print the table of a search or of a sweep, and what to ship."""
    if frontier.run.search:
        _show_trials(frontier.run.search, frontier)
    else:
        _show_points(frontier)
    for line in (frontier.headline, *frontier.notes):
        say(line)
    if frontier.file:
        say(f"Ship {frontier.file}")
        if bundle := frontier.run.summary.get("file", {}).get("bundle"):
            say(f"To hand it over, send {frontier.run.folder / bundle}, which also holds a README and predict.py.")


def _write_rankings(rankings: Sequence[Ranking], page: Path) -> None:
    """Write the rankings beside `page` as CSV, LaTeX and Markdown, with their curves if those can be drawn."""
    table = beside(page, "ranking.csv")
    latex = beside(page, "ranking.tex")
    markdown = beside(page, "ranking.md")
    # This maps each picture's path to its format. It is empty if matplotlib is not installed.
    pictures = {beside(page, f"curves.{kind}"): kind for kind in ("pdf", "svg") if can_draw()}
    names = [path.name for path in (latex, markdown, *pictures)]
    RunFolder(page.parent).manifest().claim([table.name, *names])  # refuses to overwrite a file of the user's
    write_csv(table, ranking_rows(rankings))
    write_text(latex, as_latex(rankings))
    write_text(markdown, as_markdown(rankings))
    for path, kind in pictures.items():
        write_bytes(path, drawn(rankings, kind))
    hint = "" if pictures else "; the paper extra adds the curves as PDF and SVG"
    say(f"For a paper: {', '.join(names)}, beside the report{hint}")


def compare(
    runs: Sequence[Run], page: Path, failures: Mapping[str, str], goal: str | None = None, max_drop: float | None = None
) -> Report:
    """Write the report of these runs to `page`, with its tables beside it, and print the outcome.

    If a `goal` or a `max_drop` is given, the terminal shows what to deploy. Otherwise it shows the rankings, and what
    to deploy only for runs that are in no ranking. `failures` gives the reason for each job that has failed.

    The `goal` is "latency" or "size", and `max_drop` is how many points of its score a model may lose.
    """
    rankings = rankings_of(runs)
    frontiers = frontiers_of(runs, goal or "latency", max_drop)
    has_a_choice = any(run.search for run in runs) or sum(run.is_scored for run in runs) > 1
    for_a_goal = goal is not None or max_drop is not None
    report = Report(runs, frontiers if has_a_choice else [], rankings, failures, for_a_goal)
    report.write(page)
    shown_rankings = [] if for_a_goal else rankings
    # A ranking's point is one recipe, and its "members" are that recipe's runs.
    ranked_runs = {run.name for ranking in shown_rankings for point in ranking.points for run in point["members"]}
    for frontier in frontiers:
        if frontier.run.name not in ranked_runs:
            _show_frontier(frontier)
    for ranking in shown_rankings:
        say(ranking.title)
        say(table_as_text(*ranking_table(ranking)))
        say("\n".join(line for line in (ranking.headline, *ranking.notes) if line))
    if rankings:
        _write_rankings(rankings, page)
    say(f"Report: {page}")
    return report


def _start_in_group(logger: PlainData, folder: Path, name: str, job_type: str, config: PlainData) -> Tracker:
    """Start a W&B run in the group of the search or the sweep in `folder`. With another logger, start nothing."""
    tracker = Tracker()
    if logger["kind"] == "wandb":
        tracker.start(
            {**logger, "name": name}, folder, run_id=None, group=folder.name, job_type=job_type, config=config
        )
    return tracker


def log_trial(record: Record, search_folder: Path, trial: Trial, history: History) -> None:
    """Log a trial as one W&B run, in the search's group."""
    config = {**record.stored()["config"], "trial": {key: trial.get(key) for key in ("number", "origin", "reason")}}
    tracker = _start_in_group(
        record.config.logger, search_folder, f"{trial['number']}: {trial['label']}", "trial", config
    )
    for row in history:
        tracker.log_step(row)
    tracker.log_step({f"validation/{key}": value for key, value in trial.get("validation", {}).items()})
    tracker.finish(exit_code=int(trial["status"] == "failed"))


@contextmanager
def _summary_run(logger: PlainData, folder: Path, config: PlainData, subfolders: str) -> Iterator[Tracker]:
    """Yield a tracker for the W&B run that sums up the search or the sweep in `folder`.

    If W&B is offline, print the command that uploads this run and those in `subfolders`, which is a glob.
    """
    tracker = _start_in_group(logger, folder, f"{folder.name} summary", "summary", config)
    yield tracker
    if line := tracker.finish(exit_code=0):
        root = shlex.quote(str(folder))
        places = f"{root}/wandb/offline-run-* {root}/{subfolders}/wandb/offline-run-*"
        # The tracker's line either gives the run's address, or says "W&B ran offline" and how to upload this one run.
        say(f"W&B ran offline. To upload: wandb sync {places}" if line.startswith("W&B ran offline") else line)


def close_search(record: Record, folder: Path) -> None:
    """Write a search's page, show its answer, and log its frontier to W&B. The winner's run has logged the model."""
    run = read_run(folder, folder.name)
    assert run.search is not None
    report = compare([run], folder / "report.html", failures={})
    say(f"To make it again: {run.command}")
    with _summary_run(record.config.logger, folder, record.stored()["config"], subfolders="best") as tracker:
        tracker.log_search(report.frontiers[0], trial_rows(run.search))


def close_sweep(folder: Path, logger: PlainData, failures: Mapping[str, str]) -> None:
    """Write the report of everything in the folder, and log its curves as a W&B run."""
    runs = find_runs([folder])
    report = compare(runs, folder / "report.html", failures)
    if points := aggregate(runs):
        with _summary_run(logger, folder, {"failed": list(failures)}, subfolders="*") as tracker:
            tracker.log_sweep(points, report.rankings, report.frontiers)
