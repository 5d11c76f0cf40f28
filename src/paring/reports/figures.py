"""The report's charts, as Plotly figures in plain data. The look that they share is in `templates/page.html`.

A `Ranking` compares the methods of a sweep at several levels of compression. A scan, or `Table`, has the model's score
with one layer at a time compressed. The "dense" model is the one from before compression.
"""

import html
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from paring.records.metrics import Metric, metric_in
from paring.records.scans import Table, axis_of
from paring.records.summaries import STAGES, Summary
from paring.reports.ranking import AXIS_TITLES, Ranking, shifted_scores
from paring.reports.results import Rows, Run, level_label, most_sensitive_first, wilson_interval

Figure = dict[str, Any]
Trace = dict[str, Any]
Axis = dict[str, Any]
BLUE = "#2563eb"
ORANGE = "#ea580c"
RED = "#dc2626"
GREY = "#c3c9d1"
INK = "#111827"
COLOURS = (BLUE, ORANGE, "#16a34a", "#9333ea", RED, "#0891b2", "#a16207", "#db2777")
_PERCENT = {"tickformat": ".4~%"}  # with as many decimals as a tick needs, up to four
_TOP_MARGIN = 16
_CURVES_HEIGHT = 320  # in pixels, without the margins and the legend
_COLOURED_LAYERS = 6  # so many of a scan's most sensitive layers get a colour
_MOST_CLASSES = 12  # the chart of the classes that lost most shows at most so many
SCAN_TITLES = {
    "unstructured": "unstructured pruning",
    "nm": "N:M pruning",
    "filter": "filter pruning",
    "bits": "quantization",
}


def as_text(name: object) -> str:
    """Escape a name for a label, in which Plotly would otherwise interpret some HTML and `%{...}` templates."""
    return html.escape(str(name), quote=False).replace("%{", "%&#123;")


def _shortened_label(name: str) -> str:
    """Escape a name for a label, and leave out its middle if it is longer than 48 characters."""
    return as_text(name if len(name) <= 48 else f"{name[:20]}…{name[-27:]}")


def figure(title: str, data: list[Trace], x: Axis, y: Axis, height: int, **more: Any) -> Figure:
    """Return a chart of the traces `data` with the axes `x` and `y`. `more` holds further keys of Plotly's layout."""
    return {"title": title, "data": data, "layout": {"height": height, "xaxis": x, "yaxis": y, **more}}


def colour_at(rank: int) -> str:
    """Return a curve's colour, which is grey once the palette has run out."""
    return COLOURS[rank] if rank < len(COLOURS) else GREY


def titled(text: str, **more: Any) -> Axis:
    """Return an axis with this title."""
    return {"title": {"text": text}, **more}


def score_axis(metric: Metric, text: str) -> Axis:
    """Return an axis for the metric's scores with the title `text`, in percent if they are shares."""
    if not metric.higher_is_better:
        text += " (lower is better)"
    axis = titled(as_text(text))
    return axis | _PERCENT if metric.is_share else axis


def _chart_by_name(title: str, trace: Trace, x: Axis, names: Sequence[str]) -> Figure:
    """Chart a trace with a row for each name. Rows are numbered, since Plotly reads a name like `0` as a number."""
    rows = list(range(len(names)))
    y = {
        "tickvals": rows,
        "ticktext": list(map(_shortened_label, names)),
        "range": [len(names) - 0.5, -0.5],  # reversed, so that the first row is on top
        "showgrid": False,
        "tickfont": {"size": 11},
    }
    return figure(title, [trace | {"y": rows}], x, y, height=max(17 * len(names) + 80, 180))  # 17 pixels a row


def column(rows: Rows, key: str) -> list[Any]:
    return [row[key] for row in rows]


def _method_traces(ranking: Ranking, rank: int, legend_entry: str, points: Rows) -> list[Trace]:
    """Return a method's line and, if it has a colour, a band of one standard deviation around it.

    `rank` is the method's place in the ranking, where 0 is the best.
    """
    x = ranking.positions(points)
    colour = colour_at(rank)
    line: Trace = {
        "name": legend_entry,
        "mode": "lines+markers",
        "line": {"color": colour},
        "x": x,
        "y": column(points, "score"),
        "text": [as_text(point["recipe"]) for point in points],
        "legendgroup": rank,
        "showlegend": colour != GREY,
    }
    if len(points) == 1:  # a band around one point would have no width, so the point gets an error bar
        line["error_y"] = {"array": column(points, "score_std"), "thickness": 1}
    if colour == GREY:
        return [line]
    band = {
        "legendgroup": rank,
        "showlegend": False,
        "x": x + x[::-1],  # the outline runs along the lower edge, and back along the upper one
        "y": shifted_scores(points, -1) + shifted_scores(points, 1)[::-1],  # the mean -1 and +1 standard deviation
        "fill": "toself",
        "fillcolor": colour,
        "opacity": 0.15,
        "mode": "none",
        "hoverinfo": "skip",
    }
    return [line, band]


def sweep_curves(ranking: Ranking) -> Figure:
    """Chart each method's score against the level of compression.

    Only the best methods get a colour, a band and a legend entry. The others are grey, but have hover text too.
    """
    metric = ranking.metric
    data = []
    legend_height = 90  # in pixels; it grows with each line of text in the legend
    for rank, (name, points) in enumerate(ranking.curves.items()):
        name_lines = textwrap.wrap(name, 72, break_on_hyphens=False)
        data += _method_traces(ranking, rank, "<br>".join(map(as_text, name_lines)), points)
        if rank < len(COLOURS):
            legend_height += 16 * len(name_lines) + 4
    positions = ranking.positions(ranking.points)
    dense = {
        "name": "dense",
        "mode": "lines",
        "x": [min(positions), max(positions)],
        "y": [ranking.dense] * 2,
        "line": {"color": INK, "dash": "dash"},
    }
    x = titled(AXIS_TITLES[ranking.axis])
    if ranking.axis == "sparsity":
        x |= _PERCENT
    if ranking.is_extreme:  # sparsities near 100% are drawn by the share that is left, on a logarithmic axis
        ticks = ranking.density_ticks
        x.update(type="log", autorange="reversed", tickvals=list(ticks), ticktext=list(ticks.values()))
    # The legend starts 56 pixels below the chart. Plotly takes that distance as a share of the chart's height.
    legend = {"traceorder": "reversed", "x": 0, "y": -56 / _CURVES_HEIGHT, "yanchor": "top", "maxheight": legend_height}
    return figure(
        f"{metric.heading} against {AXIS_TITLES[ranking.axis]}: mean and standard deviation over seeds",
        [*reversed(data), dense],  # later traces are drawn on top, so the best method comes last
        x,
        score_axis(metric, f"test {metric.title}"),
        _TOP_MARGIN + _CURVES_HEIGHT + legend_height,
        showlegend=True,
        legend=legend,
        margin={"t": _TOP_MARGIN, "b": legend_height},
    )


def intervals(names: Sequence[str], scores: Sequence[float], run: Run, title_suffix: str = "") -> Figure:
    """Chart named scores of the run's metric. An accuracy gets its Wilson interval on the run's test samples."""
    above, below = [], []
    for score in scores:
        low, high = wilson_interval(score, run.binomial_samples)
        above.append(high - score)
        below.append(score - low)
    trace = {
        "mode": "markers",
        "x": scores,
        "error_x": {"array": above, "arrayminus": below},
        "hoverinfo": "x",
        "marker": {"color": BLUE, "size": 8},
    }
    title = run.metric.heading
    if run.binomial_samples:  # the number of test samples if the score is an accuracy, and else None
        title += " with 95% confidence intervals"
    x = score_axis(run.metric, f"test {run.metric.title}")
    return _chart_by_name(title + title_suffix, trace, x, names)


def _layer_sparsity(layers: Rows) -> Figure:
    """Chart each layer's share of zeros as a bar, which is labelled with the weight's bits too."""
    bar = {
        "type": "bar",
        "orientation": "h",
        "x": column(layers, "sparsity"),
        "text": [f"{row['sparsity']:.1%}, {row['weight_bits']} bits" for row in layers],
        "marker": {"color": BLUE},
    }
    # The axis goes beyond 100%, which leaves room for the bars' labels.
    x = titled("zeros", range=[0, 1.2], tickvals=[0, 0.25, 0.5, 0.75, 1], **_PERCENT)
    return _chart_by_name("Sparsity by layer", bar, x, column(layers, "name"))


def classes_that_lost(summary: Summary) -> list[Figure]:
    """Return a chart of the classes whose score fell most, or no chart if no class's score has changed."""
    changed = [row for row in summary.get("by_class", ()) if row["drop"]]
    if not changed:
        return []
    rows = sorted(changed, key=lambda row: -row["drop"])[:_MOST_CLASSES]
    bar = {
        "type": "bar",
        "orientation": "h",
        "x": column(rows, "drop"),
        "hovertext": [f"{row['dense']:.1%} dense, {row['exported']:.1%} now" for row in rows],
        "marker": {"color": [ORANGE if row["drop"] > 0 else GREY for row in rows]},
    }
    names = [f"{row['name']} ({row['samples']})" for row in rows]
    unit = "IoU" if metric_in(summary).name == "miou" else "accuracy"
    x = titled(f"points of {unit} lost on the test split", zeroline=True)
    return [_chart_by_name("The classes that lost most (with their number of test samples)", bar, x, names)]


def score_charts(run: Run, *, with_classes: bool) -> list[Figure]:
    """Chart a finished run's score at each stage, and the classes that lost most if they are asked for."""
    charts = []
    if run.is_scored and run.binomial_samples:  # without intervals, the chart would only repeat three numbers
        scores = [run.summary[stage][run.metric.name] for stage in STAGES]
        charts.append(intervals(STAGES, scores, run))
    if with_classes:
        charts += classes_that_lost(run.summary)
    return charts


def layer_charts(summary: Summary) -> list[Figure]:
    """Return a chart of the pruned layers' sparsity, unless they all have the same or there are none."""
    pruned = [layer for layer in summary["layers"] if layer["masked"]]
    sparsities = {round(layer["masked"] or 0, 2) for layer in pruned}
    return [_layer_sparsity(pruned)] if len(sparsities) > 1 else []


def training(history: Rows, metric: Metric) -> list[Figure]:
    """Chart the loss and the score against the step. If the score is a share, its chart also shows any sparsity."""

    def chart(title: str, y: Axis, *keys: str) -> Figure:
        lines = []
        for key, colour in zip(keys, COLOURS, strict=False):
            rows = [row for row in history if key in row]
            lines.append({"name": key, "x": column(rows, "step"), "y": column(rows, key), "line": {"color": colour}})
        return figure(title, lines, titled("optimizer step"), y, height=320, legend={"orientation": "h", "y": 1.12})

    loss = chart("Loss", {}, "train/loss", "val/loss")
    scores = f"train/{metric.name}", f"val/{metric.name}"
    if metric.is_share and any(row.get("train/sparsity") for row in history):
        return [loss, chart(f"{metric.heading} and sparsity", _PERCENT, *scores, "train/sparsity")]
    return [loss, chart(metric.heading, _PERCENT if metric.is_share else {}, *scores)]


def _sensitivity_curves(scan: Table) -> list[Trace]:
    """Return a trace for each layer, with the most sensitive in colour, and one for the whole model.

    For each layer, the scan has the model's score with that layer alone compressed to each of several levels. A level
    is a sparsity or a number of bits.
    """
    layers = scan["layers"]
    metric = metric_in(scan)
    worst = most_sensitive_first(scan)[:_COLOURED_LAYERS]

    def curve(name: str, points: Rows, colour: str, **line: Any) -> Trace:
        return {
            "x": column(points, axis_of(scan)),
            "y": column(points, metric.name),
            "name": _shortened_label(name),
            "showlegend": colour != GREY,
            "mode": "lines" if colour == GREY and len(points) > 1 else "lines+markers",
            "line": {"color": colour, **line},
        }

    data = [curve(name, points, GREY, width=1) for name, points in layers.items() if name not in worst]
    data += [curve(name, layers[name], COLOURS[rank]) for rank, name in enumerate(worst)]
    if "whole_model" in scan:
        data.append(curve("whole model", scan["whole_model"], INK, dash="dash"))
    return data


def _sensitivity_heat_map(scan: Table, levels: Sequence[float]) -> Trace:
    """Return a heat map of the score that each layer loses at each level, coloured on a logarithmic scale."""
    metric = metric_in(scan)
    if metric.is_share:  # the colours count percentage points
        colour_unit = 1.0
        number_format = ".1f"
    else:  # the colours count percent of the dense score, or plain points if that score is 0
        colour_unit = abs(metric.points * scan["baseline"]) / 100 or 1.0
        number_format = ".2g"
    colours, texts = [], []
    for points in scan["layers"].values():
        lost = {point[axis_of(scan)]: metric.lost(scan["baseline"], point[metric.name]) for point in points}
        colours.append([math.log1p(max(lost[level] / colour_unit, 0)) if level in lost else None for level in levels])
        texts.append([format(lost[level], number_format) if level in lost else "" for level in levels])
    return {
        "type": "heatmap",
        "z": colours,
        "text": texts,
        "zmin": 0,
        "zmax": math.log1p(80),  # a loss of 80 colour units or more gets the strongest colour
    }


def sensitivity(scan: Table) -> list[Figure]:
    """Chart a scan as curves, and as a heat map of every layer."""
    kind = scan.get("kind", "unstructured")
    layers = scan["layers"]
    metric = metric_in(scan)
    axis = axis_of(scan)
    kind_in_words = SCAN_TITLES.get(kind, "pruning")
    # `axis` is the key of a point's level, "sparsity" or "bits". The mildest level comes first, so bits descend.
    labels = {point[axis]: level_label(point) for points in layers.values() for point in points}
    levels = sorted(labels, reverse=kind == "bits")
    ticks = [labels[level] for level in levels]

    x = titled(axis, autorange="reversed") if kind == "bits" else titled(axis, **_PERCENT)
    if kind == "nm":
        x.update(tickvals=levels, ticktext=ticks)
    y = score_axis(metric, f"{metric.title} on {scan.get('samples', '?')} validation samples")
    dense_line = {
        "type": "line",
        "xref": "paper",  # so that x from 0 to 1 spans the whole chart
        "x0": 0,
        "x1": 1,
        "y0": scan["baseline"],
        "y1": scan["baseline"],
        "line": {"width": 1, "dash": "dot"},
    }
    # The legend stands above the curves, so that a narrow chart keeps its width.
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom"}
    title = f"Sensitivity to {kind_in_words}"
    curves = figure(title, _sensitivity_curves(scan), x, y, height=480, shapes=[dense_line], legend=legend)
    heat_map = _chart_by_name(
        f"Points of {metric.title} lost to {kind_in_words}",
        _sensitivity_heat_map(scan, levels),
        titled(axis, tickvals=list(range(len(levels))), ticktext=ticks, showgrid=False, side="top"),
        list(layers),
    )
    return [curves, heat_map]
