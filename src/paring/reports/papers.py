"""A ranking in the forms that go into a paper: LaTeX, Markdown, PDF and SVG."""

import importlib.util
import io
import re
from collections.abc import Sequence

from paring.reports.figures import COLOURS, GREY
from paring.reports.ranking import AXIS_TITLES, Ranking, ranking_table

_LATEX = {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "±": r"$\pm$", "<": "$<$", ">": "$>$", "|": "$|$"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"} | {"[": "{[}", "\n": " "}


def as_latex(rankings: Sequence[Ranking]) -> str:
    """Return a `tabular` for each ranking, which needs the booktabs package."""
    lines = []
    for headings, rows in map(ranking_table, rankings):
        head, *body = (
            " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in (headings, *rows)
        )
        columns = "l" * (len(headings) - 6) + "r" * 6
        lines += [
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            head,
            r"\midrule",
            *body,
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    return "\n".join(lines)


def as_markdown(rankings: Sequence[Ranking]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_<>|\[\]&])", r"\\\1", text).replace("\n", " ")

    lines = []
    for ranking in rankings:
        headings, rows = ranking_table(ranking)
        lines += [f"| {' | '.join(map(plain, row))} |" for row in (headings, ["---"] * len(headings), *rows)]
        lines += ["", plain(" ".join([f"{ranking.title}.", ranking.headline, *ranking.notes])), ""]
    return "\n".join(lines)


def can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def drawn(rankings: Sequence[Ranking], kind: str) -> bytes:
    """Return the curves as a `pdf` or `svg` file, with a band of one standard deviation over the seeds."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "pdf.fonttype": 42, "svg.fonttype": "none", "font.size": 9}):
        figure = Figure((4.8 * len(rankings), 3.4), layout="constrained")
        for axes, ranking in zip(figure.subplots(1, len(rankings), squeeze=False)[0], rankings, strict=True):
            scale, place = ranking.metric.points, (lambda x: 1 - x) if ranking.is_extreme else float
            lines = [axes.axhline(scale * ranking.dense, color="black", linestyle="--", linewidth=0.8)]
            for colour, points in zip([*COLOURS, *[GREY] * len(ranking.points)], ranking.curves.values(), strict=False):
                x = [place(point["x"]) for point in points]
                low, mean, high = ([scale * (p["score"] + n * p["score_std"]) for p in points] for n in (-1, 0, 1))
                lines += axes.plot(x, mean, "o-", color=colour, markersize=3, linewidth=1.2)
                axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
            if ranking.is_extreme:
                axes.set_xscale("log")
                axes.invert_xaxis()
                axes.minorticks_off()
            if ranking.axis == "sparsity":
                ticks = sorted({float(f"{1 - point['x']:.2g}") for point in ranking.points})
                axes.set_xticks([place(1 - left) for left in ticks], [f"{100 - 100 * left:g}%" for left in ticks])
            axes.set(xlabel=AXIS_TITLES[ranking.axis], ylabel=f"test {ranking.metric.title}" + " (%)" * (scale == 100))
            axes.legend(lines[: 1 + len(COLOURS)], ["dense", *ranking.curves][: 1 + len(COLOURS)], frameon=False)
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(stream := io.BytesIO(), format=kind)
    return stream.getvalue()
