"""`paring report`, which compares finished runs in one HTML page, with CSV tables beside it."""

import math
from collections.abc import Sequence
from pathlib import Path

from paring.errors import ParingError
from paring.reports.page import beside, table_beside
from paring.reports.results import find_runs
from paring.run.shipping.closing import compare
from paring.run.storage.folder import RunFolder


def report_command(folders: Sequence[Path], out: Path | None, goal: str | None, max_drop: float | None) -> None:
    """Write one page, with its tables, that compares the runs under `folders`.

    `out` is the page, or the folder to put it in. With a `goal` ("latency" or "size") or a `max_drop` (the points of
    score that may be lost), the report leads with the run to deploy, and not with the ranking of all runs.
    """
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise ParingError(f"--max-drop {max_drop} must be a number of points, from 0")
    page = (out or Path("report.html")).absolute()
    if page.is_dir() or not page.suffix:
        page /= "report.html"
    other_folders = [folder for folder in folders if folder.resolve() != page.parent.resolve()]
    # The report in a run's folder must not be overwritten by one that covers other folders too.
    if page.name == "report.html" and RunFolder(page.parent).record_file.exists() and other_folders:
        raise ParingError(f"{page} is a run's own report; choose another page with --out")
    if page.suffix.lower() not in (".html", ".htm"):
        raise ParingError(f"--out {page} must be an .html file; the CSV is written beside it")
    runs = find_runs(folders)
    output_names = [page.name, table_beside(page).name]
    if any(run.scans for run in runs):  # some run has measured its layers' sensitivity
        output_names.append(beside(page, "sensitivity.csv").name)
    # Claiming the names raises an error if a file of the user's has one of them.
    RunFolder(page.parent).manifest().claim(output_names, "choose another page with --out")
    # This writes the page and its tables, and prints the outcome. Only a sweep has failed jobs to list.
    compare(runs, page, failures={}, goal=goal, max_drop=max_drop)
