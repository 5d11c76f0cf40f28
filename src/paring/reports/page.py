"""The self-contained HTML report, and the same results as CSV. Its words and its layout are in `templates`."""

import csv
import io
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from paring.records.summaries import shipped_names
from paring.reports.answers import Frontier, trial_rows
from paring.reports.curves import result_rows
from paring.reports.figures import SCAN_TITLES, layer_charts, score_charts, sensitivity, sweep_curves, training
from paring.reports.frontiers import frontier_charts
from paring.reports.labels import job_title
from paring.reports.ranking import Ranking, ranking_table
from paring.reports.results import Rows, Run, most_sensitive_first, scan_rows
from paring.reports.templating import render
from paring.reports.verdict import (
    HEADINGS,
    causes_of_change,
    headline_of,
    interval_of_change,
    layer_kinds,
    summary_rows,
)
from paring.system.files import write_text


def write_csv(path: Path, rows: Rows) -> None:
    """Write the rows, with a column for each key that any of them has."""

    def as_text(value: Any) -> Any:
        """Put an apostrophe before a text that a spreadsheet would otherwise run as a formula."""
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value

    stream = io.StringIO()
    # The keys are gathered in a dict, since a set would lose their order.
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
    """Holds the runs of one page, with the conclusions that were drawn from them.

    `frontiers` recommend which model to deploy, and `rankings` compare the methods. `failures` gives the reason for
    each job that has failed, by its name.
    """

    runs: Sequence[Run]
    frontiers: Sequence[Frontier] = ()
    rankings: Sequence[Ranking] = ()
    failures: Mapping[str, str] = field(default_factory=dict)
    for_a_goal: bool = False
    """Whether the user has given a goal or a tolerance. If so, the page says what to deploy before it ranks methods."""

    def _title(self) -> str:
        """Name the model and the data if all the runs share them, and say how many runs there are."""
        jobs = {job_title(run.config) for run in self.runs if "model" in run.config}
        if len(self.runs) == 1:
            return jobs.pop() if jobs else self.runs[0].name
        count = f"{len(self.runs)} runs"
        return f"{jobs.pop()}, {count}" if len(jobs) == 1 else count

    def write(self, page: Path) -> None:
        """Write the page, with Plotly inside it, and beside it CSV files of the runs and sensitivity scans."""
        results = result_rows(self.runs)
        if results:
            write_csv(table_beside(page), results)
        scan_points = [{"run": run.name, **row} for run in self.runs for scan in run.scans for row in scan_rows(scan)]
        if scan_points:
            write_csv(beside(page, "sensitivity.csv"), scan_points)

        html = render(
            "paring.reports",
            "page.html",
            **vars(self),
            title=self._title(),
            results=results,
            headings=HEADINGS,
            plotly=get_plotlyjs(),
            # The rest are functions that the template calls.
            embedded=_embedded,
            ranking_table=ranking_table,
            trial_rows=trial_rows,
            frontier_charts=frontier_charts,
            headline_of=headline_of,
            summary_rows=summary_rows,
            interval_of_change=interval_of_change,
            causes_of_change=causes_of_change,
            shipped_names=shipped_names,
            score_charts=score_charts,
            layer_kinds=layer_kinds,
            layer_charts=layer_charts,
            sweep_curves=sweep_curves,
            training=training,
            sensitivity=sensitivity,
            scan_titles=SCAN_TITLES,
            most_sensitive_first=most_sensitive_first,
        )
        write_text(page, html)
