"""A ranking of compression methods, in the forms that go into a paper: LaTeX, Markdown, PDF and SVG."""

import importlib.util
import io
import re
from collections.abc import Sequence
from typing import Any

from paring.reports.figures import COLOURS, colour_at
from paring.reports.ranking import AXIS_TITLES, Ranking, ranking_table, shifted_scores

_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "^": r"\^{}",
        "~": r"\~{}",
        "±": r"$\pm$",
        "<": "$<$",
        ">": "$>$",
        "|": "$|$",
        "[": "{[}",
        "\n": " ",
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    }
)
_NUMERIC_COLUMNS = 6  # a ranking's table ends in so many columns of numbers, which are aligned to the right


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\"


def as_latex(rankings: Sequence[Ranking]) -> str:
    """Return a `tabular` for each ranking, which needs the booktabs package."""
    lines = []
    for headings, rows in map(ranking_table, rankings):
        columns = "l" * (len(headings) - _NUMERIC_COLUMNS) + "r" * _NUMERIC_COLUMNS
        lines += [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            _latex_row(headings),
            r"\midrule",
            *map(_latex_row, rows),
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    return "\n".join(lines)


def as_markdown(rankings: Sequence[Ranking]) -> str:
    """Return a table for each ranking. Below it are the ranking's title, its headline and its notes."""

    def escaped(text: str) -> str:
        """Put a backslash before each character that has a meaning in Markdown, and keep the text on one line."""
        return re.sub(r"([\\`*_<>|\[\]&])", r"\\\1", text).replace("\n", " ")

    lines = []
    for ranking in rankings:
        headings, rows = ranking_table(ranking)
        lines += [f"| {' | '.join(map(escaped, row))} |" for row in (headings, ["---"] * len(headings), *rows)]
        lines += ["", escaped(" ".join([f"{ranking.title}.", ranking.headline, *ranking.notes])), ""]
    return "\n".join(lines)


def can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def _draw_curves(axes: Any, ranking: Ranking) -> None:
    """Draw each method's score against the level of compression on Matplotlib's `axes`, with the dense score dashed."""
    scale = ranking.metric.points  # 100 for a share, so that it is drawn in percent
    lines = [axes.axhline(scale * ranking.dense, color="black", linestyle="--", linewidth=0.8)]
    for rank, points in enumerate(ranking.curves.values()):
        x = ranking.positions(points)
        # The mean over the seeds, and the scores that lie one standard deviation below and above it.
        low, mean, high = ([scale * score for score in shifted_scores(points, deviations)] for deviations in (-1, 0, 1))
        lines += axes.plot(x, mean, "o-", color=colour_at(rank), markersize=3, linewidth=1.2)
        axes.fill_between(x, low, high, color=colour_at(rank), alpha=0.15, linewidth=0)
    if ranking.is_extreme:  # the sparsities are so high that x is the density, 1 - sparsity, on a log scale
        axes.set_xscale("log")
        axes.invert_xaxis()
        axes.minorticks_off()
    if ranking.axis == "sparsity":
        ticks = ranking.density_ticks  # maps each density to its label, which gives the sparsity
        axes.set_xticks([density if ranking.is_extreme else 1 - density for density in ticks], ticks.values())
    unit = " (%)" if ranking.metric.is_share else ""
    axes.set(xlabel=AXIS_TITLES[ranking.axis], ylabel=f"test {ranking.metric.title}{unit}")
    legend_entries = 1 + len(COLOURS)  # the dense line and the coloured curves; later curves are all the same grey
    axes.legend(lines[:legend_entries], ["dense", *ranking.curves][:legend_entries], frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def drawn(rankings: Sequence[Ranking], kind: str) -> bytes:
    """Return the bytes of a chart of the rankings' curves. `kind` is the file format, `pdf` or `svg`.

    Each curve has a band of one standard deviation over the seeds.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    stream = io.BytesIO()
    # With these settings a "$" is plain text, a PDF embeds TrueType fonts (type 42), and an SVG keeps text as text.
    with rc_context({"text.parse_math": False, "pdf.fonttype": 42, "svg.fonttype": "none", "font.size": 9}):
        figure = Figure((4.8 * len(rankings), 3.4), layout="constrained")  # in inches, with the rankings side by side
        for axes, ranking in zip(figure.subplots(1, len(rankings), squeeze=False)[0], rankings, strict=True):
            _draw_curves(axes, ranking)
        figure.savefig(stream, format=kind)
    return stream.getvalue()
