"""What the user sees while a command runs."""

import io
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from paring.records.metrics import metric_in
from paring.reports.redaction import redact_text

_OUT = Console(highlight=False, force_jupyter=False)
_ERR = Console(stderr=True, highlight=False, force_jupyter=False)


def say(message: str) -> None:
    _OUT.print(Text(message), soft_wrap=True)


def warn(message: str) -> None:
    _ERR.print(Text.assemble(("Warning: ", "bold yellow"), redact_text(message)), soft_wrap=True)


def fail(message: str) -> None:
    _ERR.print(Text.assemble(("Error: ", "bold red"), redact_text(message)), soft_wrap=True)


def working_on(label: str) -> AbstractContextManager[object]:
    """On a terminal, show the label until the work is done."""
    return _OUT.status(Text(label), refresh_per_second=2) if _OUT.is_terminal else nullcontext()


class Bars:
    """Shows progress when it is called with (label, done, total).

    On a terminal it draws a bar. Elsewhere, as in a log file, it prints a line after each quarter of the work.
    """

    def __init__(self, *, enabled: bool = True) -> None:
        self.enabled = enabled
        self.label = ""
        self.quarter = 0  # how many quarters of the work were done when the last line was printed
        self.display: Progress | None = None

    def __call__(self, label: str, done: int, total: int) -> None:
        if not self.enabled:
            return
        if label != self.label:
            self.close()
            self.label = label
            self.quarter = 0
        if not _OUT.is_terminal:
            quarter = 4 * done // total
            if quarter > self.quarter:
                self.quarter = quarter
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


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str]], console: Console = _OUT) -> None:
    """Print a table. Text is folded to fit, but a number stays on one line."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for index, heading in enumerate(headings):
        cells = [row[index] for row in rows if index < len(row)]
        widest_number = max((len(cell) for cell in cells if re.fullmatch(r"[-+\d.,%x]+", cell)), default=None)
        table.add_column(heading, justify="right" if index else "left", overflow="fold", min_width=widest_number)
    for row in rows:
        table.add_row(*map(Text, row))
    console.print(table, crop=False)


def table_as_text(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    show_table(headings, rows, Console(file=text, width=120, force_jupyter=False))
    return text.getvalue()


def show_plan(plan: Mapping[str, Any]) -> None:
    """Print what a method has planned for each layer, and the totals for the whole model.

    An example of a plan is `{"unit": "weight bits", "layers": {"conv1": 8, "fc": 4}, "overall": 4.5}`.
    """
    template = {"weight bits": "{}", "divergence": "{:.4f}"}.get(plan["unit"], "{:.1%}")  # any other unit is a share
    values = plan.get("formats", plan["layers"])  # a plan may name each layer's number format, besides its bits
    show_table(["Plan", plan["unit"]], [(name, template.format(value)) for name, value in values.items()])
    if plan["unit"] == "weight bits":
        say(f"{plan['overall']:.2f} bits for each weight on average.")
    # A plan that cuts the model to a latency has its time and its MACs as shares of the uncut model's.
    if "latency" in plan:
        say(f"Its file was timed at {plan['latency']:.0%} of the uncut one's, with {plan['macs']:.0%} of the MACs.")
    if "baseline" in plan:  # a plan of sparsities, which has the scores before and after pruning
        metric = metric_in({"metric": plan.get("score")})  # a plan describes its metric under the key "score"
        say(
            f"{plan['overall']:.1%} sparse overall. On the validation sample, before any recovery: "
            f"{metric.shown(plan['baseline'])} -> {metric.shown(plan[metric.name])}"
        )
