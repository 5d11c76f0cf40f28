"""The self-contained HTML report, and the same results as CSV. Its words and its layout are in `templates`."""

import csv
import io
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from paring.reports.answers import Frontier, trial_rows
from paring.reports.curves import result_rows
from paring.reports.figures import sensitivity, summary_charts, sweep_curves, training
from paring.reports.frontiers import frontier_charts
from paring.reports.ranking import Ranking, ranking_table
from paring.reports.results import Rows, Run, scan_rows
from paring.reports.templating import render
from paring.system.files import write_text

_MOST_DETAILED = 12  # a page shows the detailed charts of at most so many runs


def write_csv(path: Path, rows: Rows) -> None:
    """Write the rows, with a column for each key that any of them has."""

    def as_text(value: Any) -> Any:  # the ' keeps a spreadsheet from running a name as a formula
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value

    stream = io.StringIO()
    writer = csv.DictWriter(stream, list({key: None for row in rows for key in row}))
    writer.writeheader()
    writer.writerows({key: as_text(value) for key, value in row.items()} for row in rows)
    write_text(path, stream.getvalue())


def beside(page: Path, name: str) -> Path:
    """Return the path of the file `name` that goes with a report's page.

    Unless the page is `report.html`, the file's name begins with the page's, as in `mine-ranking.csv` for `mine.html`.
    """
    return page.with_name(name if page.name == "report.html" else f"{page.stem}-{name}")


def table_beside(page: Path) -> Path:
    """Return the path of the CSV of runs that goes with a report's page."""
    return page.with_name("results.csv" if page.name == "report.html" else f"{page.stem}.csv")


def _embedded(picture: Path) -> str:
    """Return an address that holds the PNG file itself."""
    return f"data:image/png;base64,{b64encode(picture.read_bytes()).decode()}"


@dataclass
class Report:
    """Holds the runs of one page, with the recommendations (`frontiers`) and rankings that were drawn from them.

    `failures` gives the reason for each job that has failed, by its name.
    """

    runs: Sequence[Run]
    frontiers: Sequence[Frontier] = ()
    rankings: Sequence[Ranking] = ()
    failures: Mapping[str, str] = field(default_factory=dict)
    for_a_goal: bool = False
    """Whether the user has given a goal or a tolerance. If so, the page says what to deploy before it ranks methods."""

    def write(self, page: Path) -> None:
        """Write the page, with Plotly inside it, and beside it the figures of the runs and of the scans as CSV."""
        runs = self.runs
        results = result_rows(runs)
        if results:
            write_csv(table_beside(page), results)
        if scan_points := [{"run": run.name, **row} for run in runs for scan in run.scans for row in scan_rows(scan)]:
            write_csv(beside(page, "sensitivity.csv"), scan_points)

        hidden_columns = []
        if len(runs) == 1:
            hidden_columns.append("command")
        if not any(row["speedup"] for row in results):
            hidden_columns += ["latency_ms", "speedup"]
        metrics = {run.metric for run in runs if run.summary}
        shared_metric = None
        if len(metrics) == 1:
            shared_metric = metrics.pop()
            hidden_columns.append("metric")
        detailed = runs
        if len(runs) > _MOST_DETAILED:  # then only the scans get their own charts
            detailed = [run for run in runs if not run.summary][:_MOST_DETAILED]

        html = render(
            "paring.reports",
            "page.html",
            **vars(self),
            results=results,
            hidden_columns=hidden_columns,
            metric=shared_metric,
            detailed=detailed,
            plotly=get_plotlyjs(),
            embedded=_embedded,
            ranking_table=ranking_table,
            trial_rows=trial_rows,
            frontier_charts=frontier_charts,
            summary_charts=summary_charts,
            sweep_curves=sweep_curves,
            training=training,
            sensitivity=sensitivity,
        )
        write_text(page, html)
