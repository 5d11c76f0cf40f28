"""`paring report`."""

import math
from collections.abc import Sequence
from pathlib import Path

from paring.errors import ParingError
from paring.reports.page import scan_table_beside
from paring.reports.results import find_runs
from paring.run.shipping.closing import compare, table_beside
from paring.run.storage.folder import RunFolder


def report_command(
    folders: Sequence[Path], page: Path | None, goal: str | None = None, max_drop: float | None = None
) -> None:
    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise ParingError(f"--max-drop {max_drop} must be a number of points, from 0")
    page = (page or Path("report.html")).absolute()
    page = page / "report.html" if page.is_dir() or not page.suffix else page
    others = [folder for folder in folders if folder.resolve() != page.parent.resolve()]
    if page.name == "report.html" and RunFolder(page.parent).record_file.exists() and others:
        raise ParingError(f"{page} is a run's own report; choose another page with --out")
    if page.suffix.lower() not in (".html", ".htm"):
        raise ParingError(f"--out {page} must be an .html file; the CSV is written beside it")
    runs, table = find_runs(folders), table_beside(page)
    scans = [scan_table_beside(table)] * any(run.scans for run in runs)
    RunFolder(page.parent).manifest().claim(
        (path.name for path in (page, table, *scans)), "choose another page with --out"
    )
    compare(runs, page, {}, goal, max_drop)
