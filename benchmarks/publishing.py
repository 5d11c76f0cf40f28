"""Putting a benchmark's table into the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def show(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    print(table := "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines))
    return table


def publish(name: str, headings: Sequence[str], rows: Iterable[Sequence[object]], page: Path | None) -> None:
    """Print the table. Where the `page` has `<!-- name -->` and `<!-- end -->`, also put it between them."""
    table = show(headings, rows)
    if page is not None:
        place = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
        page.write_text(re.sub(place, lambda m: m[1] + table + m[2], page.read_text()))
