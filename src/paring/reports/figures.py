"""The report's charts, as Plotly figures in plain data."""

import html
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from paring.records.metrics import ACCURACY, Metric, metric_in
from paring.records.scans import Table
from paring.reports.curves import pareto_front
from paring.reports.ranking import AXIS_TITLES, Ranking
from paring.reports.results import level_label, wilson_interval

Figure = dict[str, Any]
Rows = Sequence[Mapping[str, Any]]
COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777")
GREY, INK = "#c3c9d1", "#111827"
_PERCENT = {"tickformat": ".1~%"}
_ACCURACY = {"title": {"text": "test accuracy of the file"}, **_PERCENT}
_KINDS = {
    "unstructured": "unstructured pruning",
    "nm": "N:M pruning",
    "filter": "filter pruning",
    "bits": "weight bits",
}


def as_text(name: object) -> str:
    """Plotly reads some HTML in labels, and fills in templates."""
    return html.escape(str(name), quote=False).replace("%{", "%&#123;")


def _short(name: str) -> str:
    return as_text(name if len(name) <= 48 else f"{name[:20]}…{name[-27:]}")


def figure(title: str, data: list[Any], x: dict[str, Any], y: dict[str, Any], height: int = 400, **more: Any) -> Figure:
    axes = {"automargin": True, "gridcolor": "#eceff3", "zeroline": False}
    layout = {
        "height": height,
        "margin": {"t": 16, "r": 16, "b": 48, "l": 56},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "xaxis": {**axes, **x},
        "yaxis": {**axes, **y},
        "hovermode": "closest",
        "hoverlabel": {"namelength": -1},
        **more,
    }
    return {"title": title, "data": data, "layout": layout}


def _titled(text: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": text}, **more}


def score_axis(metric: Metric, text: str) -> dict[str, Any]:
    return _titled(
        as_text(text + ("" if metric.higher_is_better else " (lower is better)")), **_PERCENT if metric.is_share else {}
    )


def names_axis(names: Sequence[str]) -> dict[str, Any]:
    """Every name on a row of its own. Rows are numbered, since Plotly would read a name like `0` as a number."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": [_short(name) for name in names]}
    return {**ticks, "range": [len(names) - 0.5, -0.5], "showgrid": False, "tickfont": {"size": 11}}


def height_for(rows: int) -> int:
    return max(17 * rows + 80, 180)


def _column(rows: Rows, key: str) -> list[Any]:
    return [row[key] for row in rows]


def sweep_curves(ranking: Ranking) -> Figure:
    """With many methods, the best get colours, bands and a legend entry; all have hover text."""
    metric, place, data = ranking.metric, (lambda x: 1 - x) if ranking.is_extreme else float, list[Any]()
    lines = {name: textwrap.wrap(name, 72, break_on_hyphens=False) for name in ranking.curves}
    for rank, (name, points) in enumerate(ranking.curves.items()):
        x, colour = [place(point["x"]) for point in points], COLOURS[rank] if rank < len(COLOURS) else GREY
        shared = {"legendgroup": rank, "showlegend": rank < len(COLOURS)}
        line = {"name": "<br>".join(map(as_text, lines[name])), "mode": "lines+markers", "line": {"color": colour}}
        line |= {"x": x, "y": _column(points, "score"), "text": [as_text(point["recipe"]) for point in points]}
        if len(points) == 1:
            line["error_y"] = {"array": _column(points, "score_std"), "thickness": 1}
        low, high = ([point["score"] + sign * point["score_std"] for point in points] for sign in (-1, 1))
        band = {"x": x + x[::-1], "y": low + high[::-1], "fill": "toself", "fillcolor": colour, "opacity": 0.15}
        band |= {"mode": "none", "hoverinfo": "skip", "showlegend": False}
        data += [line | shared, *[shared | band] * (rank < len(COLOURS))]
    ends = [end(place(point["x"]) for point in ranking.points) for end in (min, max)]
    dense = {
        "name": "dense",
        "mode": "lines",
        "x": ends,
        "y": [ranking.dense] * 2,
        "line": {"color": INK, "dash": "dash"},
    }
    x_axis = _titled(AXIS_TITLES[ranking.axis], **_PERCENT if ranking.axis == "sparsity" else {})
    if ranking.is_extreme:
        ticks = sorted({float(f"{1 - point['x']:.2g}") for point in ranking.points})
        labels = [f"{100 - 100 * left:g}%" for left in ticks]
        x_axis |= {"type": "log", "autorange": "reversed", "tickvals": ticks, "ticktext": labels}
    title = f"{metric.heading} against {AXIS_TITLES[ranking.axis]}: mean and standard deviation over seeds"
    below = 90 + sum(16 * len(own) + 4 for own in list(lines.values())[: len(COLOURS)])
    legend = {"traceorder": "reversed", "x": 0, "y": -56 / 320, "yanchor": "top", "maxheight": below}
    layout = {"showlegend": True, "legend": legend, "margin": {"t": 16, "r": 16, "b": below, "l": 56}}
    y_axis = score_axis(metric, f"test {metric.title}")
    return figure(title, [*data[::-1], dense], x_axis, y_axis, 16 + 320 + below, **layout)


def pareto(rows: Rows, cost: str, label: str) -> Figure:
    def trace(chosen: Rows, **style: Any) -> dict[str, Any]:
        names = [as_text(name) for name in _column(chosen, "run")]
        return {"x": _column(chosen, cost), "y": _column(chosen, "accuracy"), "text": names, **style}

    data = [
        trace(rows, name="runs", mode="markers", marker={"color": GREY, "size": 7}),
        trace(
            pareto_front(rows, cost),
            name="front",
            mode="lines+markers",
            line={"color": COLOURS[0], "shape": "hv"},
        ),
    ]
    return figure(f"Pareto front: accuracy against {label}", data, _titled(label), _ACCURACY, showlegend=False)


def intervals(named: Sequence[tuple[str, float, int | None]], title: str, metric: Metric = ACCURACY) -> Figure:
    bounds = [wilson_interval(accuracy, count) for _, accuracy, count in named]
    accuracies = [accuracy for _, accuracy, _ in named]
    errors = {
        "array": [high - accuracy for accuracy, (_, high) in zip(accuracies, bounds, strict=True)],
        "arrayminus": [accuracy - low for accuracy, (low, _) in zip(accuracies, bounds, strict=True)],
    }
    trace = {
        "mode": "markers",
        "x": accuracies,
        "y": list(range(len(named))),
        "error_x": errors,
        "hoverinfo": "x",
    }
    data = [{**trace, "marker": {"color": COLOURS[0], "size": 8}}]
    x = score_axis(metric, f"test {metric.title}")
    return figure(title, data, x, names_axis([name for name, _, _ in named]), height_for(len(named)))


def layer_sparsity(layers: Rows) -> Figure:
    bar = {
        "type": "bar",
        "orientation": "h",
        "x": _column(layers, "sparsity"),
        "y": list(range(len(layers))),
        "text": [f"{row['sparsity']:.1%}, {row['weight_bits']} bits" for row in layers],
        "textposition": "outside",
        "cliponaxis": False,
        "hoverinfo": "text",
        "marker": {"color": COLOURS[0]},
    }
    x = _titled("zeros", range=[0, 1.2], tickvals=[0, 0.25, 0.5, 0.75, 1], **_PERCENT)
    return figure("Sparsity by layer", [bar], x, names_axis(_column(layers, "name")), height_for(len(layers)))


def training(history: Rows, metric: Metric = ACCURACY) -> list[Figure]:
    def lines(*keys: str) -> list[dict[str, Any]]:
        series = {key: [row for row in history if key in row] for key in keys}
        return [
            {"name": key, "x": _column(rows, "step"), "y": _column(rows, key), "line": {"color": colour}}
            for (key, rows), colour in zip(series.items(), COLOURS, strict=False)
        ]

    step, legend = _titled("optimizer step"), {"legend": {"orientation": "h", "y": 1.12}}
    return [
        figure("Loss", lines("train/loss", "val/loss"), step, {}, 320, **legend),
        figure(
            metric.heading + " and sparsity" * metric.is_share,
            lines(f"train/{metric.name}", f"val/{metric.name}", *["train/sparsity"] * metric.is_share),
            step,
            _PERCENT if metric.is_share else {},
            320,
            **legend,
        ),
    ]


def sensitivity(table: Table) -> list[Figure]:
    """Curves with the most sensitive layers in colour, and a heat map of every layer."""
    kind, layers, metric = table.get("kind", "unstructured"), table["layers"], metric_in(table)
    axis, what = ("bits" if kind == "bits" else "sparsity"), _KINDS.get(kind, "pruning")
    worst = sorted(layers, key=lambda name: metric.sign * sum(_column(layers[name], metric.name)))[:6]

    def curve(name: str, points: Rows, colour: str, **line: Any) -> dict[str, Any]:
        style = {
            "mode": "lines" if colour == GREY and len(points) > 1 else "lines+markers",
            "line": {"color": colour, **line},
        }
        shown = {"name": _short(name), "showlegend": colour != GREY}
        return {"x": _column(points, axis), "y": _column(points, metric.name), **shown, **style}

    data = [curve(name, points, GREY, width=1) for name, points in layers.items() if name not in worst]
    data += [curve(name, layers[name], colour) for name, colour in zip(worst, COLOURS, strict=False)]
    if "whole_model" in table:
        data.append(curve("whole model", table["whole_model"], INK, dash="dash"))
    labels = {point[axis]: level_label(point) for points in layers.values() for point in points}
    levels = sorted(labels, reverse=kind == "bits")
    ticks = [labels[level] for level in levels]
    x = _titled(axis, **({"autorange": "reversed"} if kind == "bits" else _PERCENT))
    if kind == "nm":
        x.update(tickvals=levels, ticktext=ticks)
    y = score_axis(metric, f"{metric.title} on {table.get('samples', '?')} validation samples")
    dense = {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": table["baseline"],
        "y1": table["baseline"],
    }
    curves = figure(f"Sensitivity to {what}", data, x, y, 440, shapes=[{**dense, "line": {"width": 1, "dash": "dot"}}])

    lost = [{p[axis]: metric.lost(table["baseline"], p[metric.name]) for p in points} for points in layers.values()]
    drops = [[row.get(level) for level in levels] for row in lost]
    unit = 1.0 if metric.is_share else abs(metric.points * table["baseline"]) / 100 or 1.0  # of the colours
    heat = {
        "type": "heatmap",
        "z": [[None if drop is None else math.log1p(max(drop / unit, 0)) for drop in row] for row in drops],
        "text": [
            ["" if drop is None else f"{drop:.1f}" if metric.is_share else f"{drop:.2g}" for drop in row]
            for row in drops
        ],
        "texttemplate": "%{text}",
        "textfont": {"size": 10},
        "hoverinfo": "text",
        "colorscale": [[0, "#f8fafc"], [0.4, "#fdba74"], [1, "#991b1b"]],
        "zmin": 0,
        "zmax": math.log1p(80),
        "showscale": False,
    }
    across = _titled(axis, tickvals=list(range(len(levels))), ticktext=ticks, showgrid=False, side="top")
    return [
        curves,
        figure(
            f"Points of {metric.title} lost to {what}",
            [heat],
            across,
            names_axis(list(layers)),
            height_for(len(layers)),
        ),
    ]
