"""What the user sees while a command runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from paring.errors import name_some
from paring.runs.redaction import redact_text
from paring.summaries import STAGES, Summary

_OUT, _ERR = Console(highlight=False), Console(stderr=True, highlight=False)


def say(message: str) -> None:
    _OUT.print(Text(message), soft_wrap=True)


def warn(message: str) -> None:
    _ERR.print(Text.assemble(("Warning: ", "bold yellow"), redact_text(message)), soft_wrap=True)


def fail(message: str) -> None:
    _ERR.print(Text.assemble(("Error: ", "bold red"), redact_text(message)), soft_wrap=True)


class Bars:
    """Call it with (label, done, total). On a terminal it draws a bar; in a log, a line for each quarter."""

    def __init__(self, *, enabled: bool = True) -> None:
        self.enabled, self.label, self.quarter = enabled, "", 0
        self.display: Progress | None = None

    def __call__(self, label: str, done: int, total: int) -> None:
        if not self.enabled:
            return
        if label != self.label:
            self.close()
            self.label, self.quarter = label, 0
        if not _OUT.is_terminal:
            if 4 * done // total > self.quarter:
                self.quarter = 4 * done // total
                say(f"{label}: {done}/{total}")
            return
        if self.display is None:
            columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
            self.display = Progress(*columns, TimeRemainingColumn(), console=_OUT, transient=True, refresh_per_second=4)
            self.task = self.display.add_task(label)
            self.display.start()
        self.display.update(self.task, completed=done, total=total)
        if done >= total:
            self.close()

    def close(self) -> None:
        if self.display is not None:
            self.display.stop()
            self.display = None


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    _OUT.print(table)


def show_plan(plan: Mapping[str, Any]) -> None:
    shown = "{}" if plan["unit"] == "weight bits" else "{:.1%}"
    show_table(["Plan", plan["unit"]], [(name, shown.format(value)) for name, value in plan["layers"].items()])
    if plan["unit"] == "weight bits":
        say(f"{plan['overall']:.2f} bits for each weight on average.")
    if "accuracy" in plan:
        say(
            f"{plan['overall']:.1%} sparse overall. On the validation sample, before any recovery: "
            f"{plan['baseline']:.2%} -> {plan['accuracy']:.2%}"
        )


def show_summary(summary: Summary) -> None:
    stages = [summary[stage] for stage in STAGES]
    formats = {
        "Test accuracy": ("accuracy", "{:.2%}"),
        "Agreement with PyTorch": ("agreement", "{:.2%}"),
        "Sparsity": ("sparsity", "{:.1%}"),
        "MACs": ("macs", "{:,}"),
        "File bytes": ("bytes", "{:,}"),
        "Zipped bytes": ("zipped_bytes", "{:,}"),
        "Latency (ms)": ("latency_ms", "{:.3f}"),
    }
    rows = [
        (label, *(form.format(stage[key]) if key in stage else "" for stage in stages))
        for label, (key, form) in formats.items()
    ]
    show_table(["", "Dense", "Compressed", "Exported"], rows)
    dense, _, exported = stages
    ratio = dense["bytes"] / exported["bytes"]
    size = f"{ratio:.2f} times smaller" if ratio >= 1 else f"{1 / ratio:.2f} times larger"
    say(
        f"model.onnx is {size} than the dense export and runs at "
        f"{dense['latency_ms'] / exported['latency_ms']:.2f} times its speed here. ONNX Runtime runs "
        f"{exported['integer_layers']} layers on integers and {exported['float_layers']} on floats."
    )
    coverage = summary["coverage"]
    say(
        f"Of the model's {coverage['weights']:,} weights, {coverage['pruned']:.1%} are in pruned layers, "
        f"{coverage['quantized']:.1%} are quantized and {coverage['zeros']:.1%} are zero."
    )
    by_reason: dict[tuple[str, str], list[str]] = {}
    for entry in (*summary["skipped"], *summary["remarks"]):
        label = f"Skipped ({entry['method']})" if entry in summary["skipped"] else "Note on"
        by_reason.setdefault((label, entry["reason"]), []).append(entry["name"])
    for (label, reason), names in by_reason.items():
        say(f"{label} {name_some(names, 4)}: {reason}")
