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

from paring.records.searches import Search
from paring.records.summaries import STAGES
from paring.reports import figures
from paring.reports.answers import Frontier, frontiers_of, trial_rows
from paring.reports.curves import result_rows
from paring.reports.frontiers import classes_that_lost, score_against
from paring.reports.ranking import Ranking, ranking_table
from paring.reports.results import Run, scan_rows
from paring.system.files import write_text

_PERCENT, _WHOLE = "{:.2%}".format, "{:,.0f}".format
Columns = Mapping[str, tuple[str, Callable[[Any], str]]]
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
_DETAILED = 12  # runs whose own charts are on a page of several


def _table(rows: Sequence[Mapping[str, Any]], columns: Columns) -> str:
    def cell(key: str, value: Any) -> str:
        if isinstance(value, int | float):
            return f'<td class="number" data-value="{value}">{columns[key][1](value)}</td>'
        return f'<td class="{escape(key)}">{escape(str(value or ""))}</td>'

    head = "".join(f'<th tabindex="0">{label}</th>' for label, _ in columns.values())
    body = "".join(f"<tr>{''.join(cell(key, row.get(key)) for key in columns)}</tr>" for row in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _run_columns(runs: Sequence[Run]) -> dict[str, Any]:
    """One metric names its column itself."""
    columns, (metric, *others) = dict(_RUN_COLUMNS), {run.metric for run in runs}
    if all(run.summary and "latency_ms" not in run.summary["dense"] for run in runs):
        del columns["latency_ms"], columns["speedup"]
    if not others:
        del columns["metric"]
        columns |= {"score": (escape(metric.heading), metric.shown), "dense_score": ("Dense", metric.shown)}
    return columns


def _scores_title(run: Run) -> str:
    return run.metric.heading + " with 95% confidence intervals" * bool(run.trials)


class _Page:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self.figures: list[figures.Figure] = []

    def heading(self, text: str) -> None:
        self.parts.append(f"<h2>{escape(text)}</h2>")

    def charts(self, *charts: figures.Figure) -> None:
        boxes = []
        for chart in charts:
            plot = f'<div class="plot" id="plot{len(self.figures)}" style="height:{chart["layout"]["height"]}px"></div>'
            boxes.append(f"<figure><figcaption>{escape(chart['title'])}</figcaption>{plot}</figure>")
            self.figures.append(chart)
        self.parts.append(f'<div class="charts">{"".join(boxes)}</div>')

    def answer(self, frontier: Frontier) -> None:
        parts = [f'<p class="headline">{escape(frontier.headline)}</p>']
        parts += [f"<p>The file: <code>{escape(frontier.file)}</code></p>"] if frontier.file else []
        parts += [f'<p class="note">{escape(note)}</p>' for note in frontier.notes]
        self.parts.append(f'<section class="answer{"" if frontier.met else " missed"}">{"".join(parts)}</section>')
        self.charts(*(score_against(frontier, cost) for cost in frontier.costs))

    def comparison(self, runs: Sequence[Run], frontier: Frontier) -> None:
        self.answer(frontier)
        metric = frontier.metric
        best = sorted(frontier.points, key=lambda point: -metric.sign * point["score"])[:25]
        title = _scores_title(runs[0]) + f": the best {len(best)}" * (len(frontier.points) > len(best))
        intervals = figures.intervals(
            [(point["label"], point["score"], runs[0].trials) for point in best], title, metric
        )
        self.charts(*classes_that_lost(frontier.winner), intervals)

    def ranking(self, ranking: Ranking) -> None:
        if ranking.headline:
            self.parts.append(f'<section class="answer"><p class="headline">{escape(ranking.headline)}</p></section>')
        self.charts(figures.sweep_curves(ranking))
        headings, rows = ranking_table(ranking)
        self.parts.append(
            _table([dict(zip(headings, row, strict=True)) for row in rows], {h: (escape(h), str) for h in headings})
        )
        self.parts += [f'<p class="note">{escape(note)}</p>' for note in ranking.notes]

    def trials(self, search: Search, frontier: Frontier) -> None:
        self.answer(frontier)
        self.charts(*classes_that_lost(frontier.winner))
        self.parts.append(_table(trial_rows(search), _TRIAL_COLUMNS))
        self.parts.append(f"<p>The search:</p><pre>{escape(search['command'])}</pre><p>The winner, again:</p>")

    def details(self, run: Run, *, alone: bool = False) -> None:
        classes = classes_that_lost(run.summary) if alone and run.search is None else []
        if run.command and run.search is None:
            self.parts.append(f"<pre>{escape(run.command)}</pre>")
        if (summary := run.summary) is not None:
            objections = summary.get("objections", [])
            others = [text for text in summary.get("warnings", []) if text not in objections]
            self.parts += [f'<p class="warning">{escape(t)}</p>' for t in others]
            stages = [(s, summary[s][run.metric.name], run.trials) for s in STAGES if run.is_scored]
            scores = [figures.intervals(stages, _scores_title(run), run.metric)] if stages else []
            self.charts(*scores, figures.layer_sparsity(summary["layers"]), *classes)
            if run.picture is not None:
                source, caption = b64encode(run.picture[0].read_bytes()).decode(), run.picture[1]
                picture = f'<img alt="{caption}" src="data:image/png;base64,{source}">'
                self.parts.append(f"<figure><figcaption>{caption}</figcaption>{picture}</figure>")
            if run.history:
                self.charts(*figures.training(run.history, run.metric))
            if answers := summary.get("answers"):
                titles = {"prompt": "Prompt", "dense": "Dense model", "exported": "Shipped weights"}
                self.parts.append(_table(answers, {key: (title, str) for key, title in titles.items()}))
            if summary.get("kernels"):
                times = [", ".join(f"{k}: {ms:.3f}" for k, ms in row["ms"].items()) for row in summary["kernels"]]
                rows = [{**row, "ms": text} for row, text in zip(summary["kernels"], times, strict=True)]
                self.parts.append(
                    _table(rows, {"name": ("Layer", str), "kernel": ("Kernel", str), "ms": ("Timed, ms", str)})
                )
            if summary.get("skipped"):
                columns: Columns = {
                    "name": ("Skipped", str),
                    "method": ("Method", str),
                    "reason": ("Reason", str),
                }
                self.parts.append(_table(summary["skipped"], columns))
        for scan in run.scans:
            if scan.get("complete") is False:
                self.parts.append('<p class="warning">This scan was interrupted, and lacks some layers.</p>')
            self.charts(*figures.sensitivity(scan))


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    def as_text(value: Any) -> Any:  # a spreadsheet would run a name that starts like a formula
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value

    stream = io.StringIO()
    writer = csv.DictWriter(stream, list({key: None for row in rows for key in row}))
    writer.writeheader()
    writer.writerows({key: as_text(value) for key, value in row.items()} for row in rows)
    write_text(path, stream.getvalue())


def scan_table_beside(table: Path) -> Path:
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
    finished, page = [run for run in runs if run.summary is not None], _Page()
    page.parts += [f'<p class="warning">Failed: {escape(f"{job}: {why}")}</p>' for job, why in (failures or {}).items()]
    sections, for_a_goal = frontiers_of(runs, goal or "latency", max_drop), goal is not None or max_drop is not None

    def show_rankings() -> None:
        for ranking in rankings:
            page.heading(f"The methods compared: {ranking.title}")
            page.ranking(ranking)

    if not for_a_goal:
        show_rankings()
    for run in finished:
        if objections := (run.summary or {}).get("objections"):
            text = f"{run.name + ' is not' if len(runs) > 1 else 'Not'} worth shipping: {'; '.join(objections)}."
            page.parts += [f'<p class="warning">{escape(text)}</p>'] if run.search is None else []
    for members, frontier in sections:
        if rankings and not for_a_goal:
            page.heading(f"To deploy: {frontier.title}")
        elif len(sections) > 1:
            page.heading(frontier.title)
        if (search := members[0].search) is not None:
            page.trials(search, frontier)
            page.parts.append(f"<pre>{escape(members[0].command)}</pre>")
        else:
            page.comparison(members, frontier)
    if for_a_goal:
        show_rankings()
    if sections and finished:
        page.heading("All runs" if len(runs) > 1 else "The winner")
    if finished:
        rows = result_rows(finished)
        page.parts.append(
            _table(rows, {k: c for k, c in _run_columns(finished).items() if len(runs) > 1 or k != "command"})
        )
        write_csv(table, rows)
    detailed = runs if len(runs) <= _DETAILED else [run for run in runs if run.summary is None][:_DETAILED]
    for run in detailed:
        if len(runs) > 1:
            page.heading(run.name)
        page.details(run, alone=len(runs) == 1)
    if len(detailed) < len(runs):
        page.parts.append("<p>Each run's own charts are in the report in its folder.</p>")
    if points := [{"run": run.name, **row} for run in runs for scan in run.scans for row in scan_rows(scan)]:
        write_csv(scan_table_beside(table), points)

    template = Template(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    content = template.substitute(
        title=escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs"),
        body="\n".join(page.parts),
        figures=json.dumps(page.figures).replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
    )
    write_text(path, content)
