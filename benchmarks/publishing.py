"""Putting a benchmark's table into the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def publish(name: str, headings: Sequence[str], rows: Iterable[Sequence[object]], page: Path | None) -> None:
    """Print the table. With a `page`, also put it between that page's `<!-- name -->` and `<!-- end -->`."""
    lines = [headings, ["---"] * len(headings), *rows]
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    print(table)
    if page is not None:
        text, count = re.subn(
            rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", lambda m: m[1] + table + m[2], page.read_text()
        )
        if count != 1:
            raise SystemExit(f"{page} has no place marked <!-- {name} -->")
        page.write_text(text)
