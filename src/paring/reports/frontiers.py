"""The charts that answer the question: score against cost, and the classes that lost most."""

from collections.abc import Mapping
from typing import Any

from paring.records.metrics import metric_in
from paring.records.summaries import Summary
from paring.reports.answers import Frontier
from paring.reports.curves import pareto_front
from paring.reports.figures import COLOURS, GREY, INK, Figure, as_text, figure, height_for, names_axis, score_axis

_NAMED, _CLASSES = 8, 12
_COSTS = {"latency_ms": ("latency", "milliseconds", 1.0), "bytes": ("size", "megabytes on disk", 1e-6)}


def front_of(frontier: Frontier, cost: str) -> list[Mapping[str, Any]]:
    return pareto_front(
        [{**point, "accuracy": frontier.metric.sign * point["score"]} for point in frontier.points], cost
    )


def score_against(frontier: Frontier, cost: str) -> Figure:
    (name, unit, factor), front = _COSTS[cost], front_of(frontier, cost)

    def trace(title: str, points: list[Any], colour: str, size: int, **more: Any) -> dict[str, Any]:
        hover = [
            f"<b>{as_text(p['label'])}</b><br>" + "<br>".join(map(as_text, p["detail"].split()[:24])) for p in points
        ]
        return {
            "name": title,
            "mode": "markers",
            "x": [point[cost] * factor for point in points],
            "y": [point["score"] for point in points],
            "hovertext": hover,
            "hoverinfo": "text+x+y",
            "marker": {"color": colour, "size": size, **more.pop("marker", {})},
            "cliponaxis": False,
            **more,
        }

    dense = {**frontier.dense, "label": "dense", "detail": "the float file that all are measured against"}
    data = [
        trace("tried", frontier.points, GREY, 8),
        trace("front", front, COLOURS[0], 8, mode="lines+markers", line={"color": COLOURS[0], "shape": "hv"}),
        trace("dense", [dense], INK, 11, marker={"symbol": "diamond"}),
    ]
    if (chosen := frontier.chosen) is not None:
        bar = {"array": [chosen["margin"]], "thickness": 1.5, "color": COLOURS[1]}
        data.append(trace("chosen", [chosen], COLOURS[1], 15, marker={"symbol": "star"}, error_y=bar))
    ends = [point[cost] * factor for point in (dense, *frontier.points)]
    dashes = {"color": COLOURS[4], "dash": "dash", "width": 1.5}
    limit = {"x": [min(ends) / 1.15, max(ends) * 1.15], "y": [frontier.limit] * 2, "hoverinfo": "name+y"}
    data.append({"name": "tolerance", "mode": "lines", "line": dashes, **limit})
    named = [p for p in front[:: -(-len(front) // _NAMED) or 1] if chosen is None or p["detail"] != chosen["detail"]]
    labels = [
        {"x": p[cost] * factor, "y": p["score"], "text": as_text(p["label"]), "chosen": p is chosen}
        for p in ([] if chosen is None else [chosen]) + named
    ]
    x: dict[str, Any] = {"title": {"text": unit}, "tickformat": "~g"}
    x |= {"type": "log", "dtick": "D2"} if max(ends) > 4 * min(ends) else {}
    y = score_axis(frontier.metric, frontier.axis)
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    return figure(f"Score against {name}", data, x, y, 420, legend=legend) | {"labels": labels}


def classes_that_lost(summary: Summary | None) -> list[Figure]:
    if summary is None or not summary.get("by_class"):
        return []
    rows = sorted(summary["by_class"], key=lambda row: -row["drop"])[:_CLASSES]
    bar = {
        "type": "bar",
        "orientation": "h",
        "x": [row["drop"] for row in rows],
        "y": list(range(len(rows))),
        "hovertext": [f"{row['dense']:.1%} dense, {row['exported']:.1%} now" for row in rows],
        "hoverinfo": "text",
        "marker": {"color": [COLOURS[1] if row["drop"] > 0 else GREY for row in rows]},
    }
    names = names_axis([f"{row['name']} ({row['samples']})" for row in rows])
    unit = "IoU" if metric_in(summary).name == "miou" else "accuracy"
    x = {"title": {"text": f"points of {unit} lost on the test split"}, "zeroline": True}
    return [figure("The classes that lost most, with their samples", [bar], x, names, height_for(len(rows)))]
