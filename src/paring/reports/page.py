"""The self-contained HTML report, and the same results as CSV."""

import csv
import io
import json
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from html import escape
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from paring.records.summaries import STAGES, Summary
from paring.reports import figures
from paring.reports.answers import Frontier, frontiers_of, trial_rows
from paring.reports.curves import result_rows
from paring.reports.frontiers import classes_that_lost, score_against
from paring.reports.ranking import Ranking, ranking_table
from paring.reports.results import Run, scan_rows
from paring.system.files import write_text

_PERCENT = "{:.2%}".format
_WHOLE = "{:,.0f}".format
Columns = Mapping[str, tuple[str, Callable[[Any], str]]]
"""For each key of a row, its column's heading, and the function that formats a number in it."""
_RUN_COLUMNS: Columns = {
    "run": ("Run", str),
    "metric": ("Metric", str),
    "score": ("Score", "{:.4g}".format),
    "dense_score": ("Dense", "{:.4g}".format),
    "agreement": ("Agreement", _PERCENT),
    "dense_agreement": ("Same as dense", _PERCENT),
    "divergence": ("Divergence", "{:.4f}".format),
    "sparsity": ("Sparsity", _PERCENT),
    "macs": ("MACs", _WHOLE),
    "bytes": ("Bytes", _WHOLE),
    "packed_bytes": ("Packed", _WHOLE),
    "times_smaller": ("Smaller", "{:.2f}".format),
    "latency_ms": ("Latency, ms", "{:.3f}".format),
    "speedup": ("Speed-up", "{:.2f}".format),
    "command": ("Command", str),
}
_TRIAL_COLUMNS: Columns = {
    "number": ("Trial", str),
    "label": ("Recipe", str),
    "verdict": ("Verdict", str),
    "speedup": ("Speed-up", "{:.2f}".format),
    "times_smaller": ("Smaller", "{:.1f}".format),
    "drop": ("Points lost", "{:.3g}".format),
    "interval": ("95% interval", str),
    "judged_drop": ("Counts as", "{:.3g}".format),
    "divergence": ("Divergence", "{:.4f}".format),
    "steps": ("Steps", _WHOLE),
    "seconds": ("Seconds", _WHOLE),
    "command": ("Command", str),
}
_MOST_DETAILED = 12  # runs whose own charts are on a page of several
_MOST_INTERVALS = 25  # recipes in the chart of scores


def _table(rows: Sequence[Mapping[str, Any]], columns: Columns) -> str:
    def cell(key: str, value: Any) -> str:
        if isinstance(value, int | float):
            return f'<td class="number" data-value="{value}">{columns[key][1](value)}</td>'
        return f'<td class="{escape(key)}">{escape(str(value or ""))}</td>'

    head = "".join(f'<th tabindex="0">{label}</th>' for label, _ in columns.values())
    body = "".join(f"<tr>{''.join(cell(key, row.get(key)) for key in columns)}</tr>" for row in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _run_columns(runs: Sequence[Run]) -> dict[str, Any]:
    """Return the columns that say something of these runs. If they share one metric, it heads the scores."""
    columns = dict(_RUN_COLUMNS)
    if all(run.summary and "latency_ms" not in run.summary["dense"] for run in runs):
        del columns["latency_ms"], columns["speedup"]
    metric = runs[0].metric
    if all(run.metric == metric for run in runs):
        del columns["metric"]
        columns["score"] = escape(metric.heading), metric.shown
        columns["dense_score"] = "Dense", metric.shown
    return columns


def _paragraphs(style: str, *texts: str) -> list[str]:
    return [f'<p class="{style}">{escape(text)}</p>' for text in texts]


class _Page:
    """Collects the page's HTML, and the figures that its script draws. Each method appends to them."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.figures: list[figures.Figure] = []

    def heading(self, text: str) -> None:
        self.parts.append(f"<h2>{escape(text)}</h2>")

    def warnings(self, *texts: str) -> None:
        self.parts += _paragraphs("warning", *texts)

    def command(self, text: str) -> None:
        self.parts.append(f"<pre>{escape(text)}</pre>")

    def text_table(self, rows: Sequence[Mapping[str, Any]], headings: Mapping[str, str]) -> None:
        self.parts.append(_table(rows, {key: (escape(heading), str) for key, heading in headings.items()}))

    def charts(self, *charts: figures.Figure) -> None:
        boxes = ""
        for chart in charts:
            plot = f'<div class="plot" id="plot{len(self.figures)}" style="height:{chart["layout"]["height"]}px"></div>'
            boxes += f"<figure><figcaption>{escape(chart['title'])}</figcaption>{plot}</figure>"
            self.figures.append(chart)
        self.parts.append(f'<div class="charts">{boxes}</div>')

    def recommendation(self, run: Run, frontier: Frontier) -> None:
        """Add the recipe to take, and what it was chosen from. `run` is a search, or one of the comparable runs."""
        parts = _paragraphs("headline", frontier.headline)
        if frontier.file:
            parts.append(f"<p>The file: <code>{escape(frontier.file)}</code></p>")
        parts += _paragraphs("note", *frontier.notes)
        self.parts.append(f'<section class="answer{"" if frontier.met else " missed"}">{"".join(parts)}</section>')
        self.charts(*(score_against(frontier, cost) for cost in frontier.costs))
        classes = classes_that_lost(frontier.winner)
        if run.search is None:
            best = sorted(frontier.points, key=lambda point: -frontier.metric.sign * point["score"])[:_MOST_INTERVALS]
            suffix = f": the best {len(best)}" if len(frontier.points) > len(best) else ""
            self.charts(*classes, figures.intervals([(point["label"], point["score"]) for point in best], run, suffix))
        else:
            self.charts(*classes)
            self.parts.append(_table(trial_rows(run.search), _TRIAL_COLUMNS))
            self.parts.append(f"<p>The search:</p><pre>{escape(run.search['command'])}</pre><p>The winner, again:</p>")
            self.command(run.command)

    def rankings(self, rankings: Sequence[Ranking]) -> None:
        for ranking in rankings:
            self.heading(f"The methods compared: {ranking.title}")
            if ranking.headline:
                headline = escape(ranking.headline)
                self.parts.append(f'<section class="answer"><p class="headline">{headline}</p></section>')
            self.charts(figures.sweep_curves(ranking))
            headings, rows = ranking_table(ranking)
            named_rows = [dict(zip(headings, row, strict=True)) for row in rows]
            self.text_table(named_rows, {heading: heading for heading in headings})
            self.parts += _paragraphs("note", *ranking.notes)

    def details(self, runs: Sequence[Run]) -> None:
        """Add each run's own charts and tables. Of too many runs, only the scans get them."""
        alone = len(runs) == 1
        detailed = runs
        if len(runs) > _MOST_DETAILED:
            detailed = [run for run in runs if run.summary is None][:_MOST_DETAILED]
        for run in detailed:
            if not alone:
                self.heading(run.name)
            if run.command and run.search is None:
                self.command(run.command)
            if run.summary is not None:
                self._summary(run, run.summary, with_classes=alone and run.search is None)
            for scan in run.scans:
                if scan.get("complete") is False:
                    self.warnings("This scan was interrupted, and lacks some layers.")
                self.charts(*figures.sensitivity(scan))
        if len(detailed) < len(runs):
            self.parts.append("<p>Each run's own charts are in the report in its folder.</p>")

    def _summary(self, run: Run, summary: Summary, *, with_classes: bool) -> None:
        self.warnings(*(text for text in summary.get("warnings", []) if text not in summary.get("objections", [])))
        charts = []
        if run.is_scored:
            charts.append(figures.intervals([(stage, summary[stage][run.metric.name]) for stage in STAGES], run))
        charts.append(figures.layer_sparsity(summary["layers"]))
        if with_classes:
            charts += classes_that_lost(summary)
        self.charts(*charts)
        if run.picture is not None:
            path, caption = run.picture
            image = f'<img alt="{caption}" src="data:image/png;base64,{b64encode(path.read_bytes()).decode()}">'
            self.parts.append(f"<figure><figcaption>{caption}</figcaption>{image}</figure>")
        if run.history:
            self.charts(*figures.training(run.history, run.metric))
        if answers := summary.get("answers"):
            self.text_table(answers, {"prompt": "Prompt", "dense": "Dense model", "exported": "Shipped weights"})
        if kernels := summary.get("kernels"):
            rows = [{**row, "ms": ", ".join(f"{name}: {ms:.3f}" for name, ms in row["ms"].items())} for row in kernels]
            self.text_table(rows, {"name": "Layer", "kernel": "Kernel", "ms": "Timed, ms"})
        if skipped := summary.get("skipped"):
            self.text_table(skipped, {"name": "Skipped", "method": "Method", "reason": "Reason"})

    def html(self, title: str) -> str:
        """Return the whole page, with Plotly inside it."""
        template = Template(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
        return template.substitute(
            title=escape(title),
            body="\n".join(self.parts),
            figures=json.dumps(self.figures).replace("<", "\\u003c"),
            plotly=get_plotlyjs(),
        )


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write the rows, with a column for each key that any of them has."""

    def as_text(value: Any) -> Any:  # a spreadsheet would run a name that starts like a formula
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value

    stream = io.StringIO()
    writer = csv.DictWriter(stream, list({key: None for row in rows for key in row}))
    writer.writeheader()
    writer.writerows({key: as_text(value) for key, value in row.items()} for row in rows)
    write_text(path, stream.getvalue())


def scan_table_beside(table: Path) -> Path:
    """Return the path of the scans' CSV that goes with this CSV of runs."""
    return table.with_name("sensitivity.csv" if table.stem == "results" else f"{table.stem}-sensitivity.csv")


def write_report(
    runs: Sequence[Run],
    path: Path,
    table: Path,
    failures: Mapping[str, str] | None = None,
    goal: str | None = None,
    max_drop: float | None = None,
    rankings: Sequence[Ranking] = (),
) -> None:
    """Write the page to `path` and the runs' figures to `table`. Scans go to `sensitivity.csv` beside it.

    Of each set of comparable runs it recommends one, for `goal` and within `max_drop` points. That comes before the
    `rankings` only if one of the two is given.
    """
    page = _Page()
    several = len(runs) > 1
    for_a_goal = goal is not None or max_drop is not None
    for job, reason in (failures or {}).items():
        page.warnings(f"Failed: {job}: {reason}")
    if not for_a_goal:
        page.rankings(rankings)
    for run in runs:
        if run.search is None and run.summary and run.summary.get("objections"):
            subject = f"{run.name} is not" if several else "Not"
            page.warnings(f"{subject} worth shipping: {'; '.join(run.summary['objections'])}.")
    sections = frontiers_of(runs, goal or "latency", max_drop)
    for members, frontier in sections:
        if rankings and not for_a_goal:
            page.heading(f"To deploy: {frontier.title}")
        elif len(sections) > 1:
            page.heading(frontier.title)
        page.recommendation(members[0], frontier)
    if for_a_goal:
        page.rankings(rankings)
    if finished := [run for run in runs if run.summary is not None]:
        if sections:
            page.heading("All runs" if several else "The winner")
        rows = result_rows(finished)
        columns = _run_columns(finished)
        if not several:
            del columns["command"]
        page.parts.append(_table(rows, columns))
        write_csv(table, rows)
    page.details(runs)
    if points := [{"run": run.name, **row} for run in runs for scan in run.scans for row in scan_rows(scan)]:
        write_csv(scan_table_beside(table), points)
    write_text(path, page.html(runs[0].name if len(runs) == 1 else f"{len(runs)} runs"))
