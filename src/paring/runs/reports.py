"""The end of a run, a scan or a sweep: terminal, report and W&B."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paring.files import write_json
from paring.runs.folder import RunFolder
from paring.runs.provenance import environment
from paring.runs.records import Record
from paring.runs.terminal import say, show_table
from paring.runs.verdict import show_summary
from paring.summaries import History, Summary
from paring.tracking.curves import aggregate
from paring.tracking.page import write_report
from paring.tracking.results import Run, find_runs, level_label, read_scans
from paring.tracking.wandb_run import Tracker


@contextmanager
def _tracker(settings: Mapping[str, Any], folder: Path, **identity: Any) -> Iterator[Tracker]:
    tracker, status = Tracker(), 1
    try:
        if settings["kind"] == "wandb":
            tracker.start(settings, folder, **identity)
        yield tracker
        status = 0
    finally:
        if line := tracker.finish(status):
            say(line)


@contextmanager
def tracked(record: Record, folder: Path, device: str | None = None) -> Iterator[Tracker]:
    config = {**record.stored()["config"], "environment": environment(record.threads, device)}
    identity = {"run_id": record.run_id, "group": record.group, "job_type": record.command, "config": config}
    with _tracker(record.config["logger"], folder, **identity) as tracker:
        yield tracker


def close_run(folder: RunFolder, summary: Summary, history: History, tracker: Tracker) -> None:
    run = Run(folder.path.name, summary["command"], summary, history, read_scans(folder.path))
    write_json(folder.path / "history.json", history)
    write_report([run], folder.path / "report.html", folder.path / "results.csv")
    files = dict.fromkeys(("model.onnx", summary["file"]["name"], "model.safetensors"))
    tracker.log_run(run, [folder.path / name for name in files])
    write_json(folder.summary, summary)
    show_summary(summary, folder.path)
    say(f"Results: {folder.path}")


def close_scan(folder: RunFolder, tracker: Tracker) -> None:
    (run,) = find_runs([folder.path])
    write_report([run], folder.path / "report.html", folder.path / "results.csv")
    tracker.log_scans(run.scans)
    for table in run.scans:
        levels = [level_label(point) for point in table["whole_model"]]
        ranked = sorted(table["layers"].items(), key=lambda item: -item[1][-1]["divergence"])
        curves = [("whole model", table["whole_model"]), *ranked[:3]]
        show_table([table["kind"], *levels], [(n, *(f"{p['accuracy']:.1%}" for p in curve)) for n, curve in curves])
    first = run.scans[0]
    say(f"Accuracy on {first['samples']} validation images (dense: {first['baseline']:.1%}), worst layers first.")
    say(f"Every layer: {folder.path / 'report.html'}")


def table_beside(page: Path) -> Path:
    return page.with_name("results.csv" if page.name == "report.html" else f"{page.stem}.csv")


def compare(runs: Sequence[Run], page: Path, failures: Mapping[str, str]) -> list[dict[str, Any]]:
    write_report(runs, page, table_beside(page), failures)
    points = aggregate(runs)
    rows = [
        (
            p["recipe"],
            str(p["seeds"]),
            f"{p['sparsity']:.1%}",
            f"{p['accuracy']:.2%}" + (f" ± {100 * p['accuracy_std']:.2f}" if p["seeds"] > 1 else ""),
            f"{p['packed_bytes']:,.0f}",
            f"{p['times_smaller']:.2f}x",
            f"{p['speedup']:.2f}x",
        )
        for p in points
    ]
    if rows:
        show_table(["Recipe", "Seeds", "Sparsity", "Accuracy", "Bytes", "Smaller", "Speed"], rows)
    say(f"Report: {page}")
    return points


def close_sweep(folder: Path, logger: Mapping[str, Any], failures: Mapping[str, str]) -> None:
    """The report of everything in the folder, and a W&B run that holds the curves."""
    points = compare(find_runs([folder]), folder / "report.html", failures)
    settings = {**logger, "name": f"{folder.name} summary"}
    identity = {
        "run_id": None,
        "group": folder.name,
        "job_type": "summary",
        "config": {"failed": list(failures)},
    }
    if points:
        with _tracker(settings, folder, **identity) as tracker:
            tracker.log_sweep(points)
