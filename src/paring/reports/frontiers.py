"""The charts that answer the question: which recipe scores best for its cost.

A `Frontier` has a point for every recipe that was tried, and one of those is `chosen` as the recommendation. The
"front" is only the points that no other beats.
"""

import math
from typing import Any

from paring.reports.answers import Frontier
from paring.reports.curves import Point
from paring.reports.figures import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    RED,
    Figure,
    Trace,
    as_text,
    classes_that_lost,
    column,
    figure,
    intervals,
    score_axis,
    titled,
)

_MOST_LABELS = 8  # at most so many points of a front get a label, besides the chosen point
_MOST_INTERVALS = 25  # the chart of scores with their intervals shows at most so many recipes
_MOST_HOVER_WORDS = 24
# For each cost: its name, the unit of its axis, and the factor that converts it to that unit.
_COSTS = {"latency_ms": ("latency", "milliseconds", 1.0), "bytes": ("size", "megabytes on disk", 1e-6)}


def front_of(frontier: Frontier, cost: str) -> list[Point]:
    """Return the Pareto front: the points that no other beats in both score and `cost`, from the cheapest up."""
    sign = frontier.metric.sign  # -1 if a lower score is better, and else 1
    front: list[Point] = []
    for point in sorted(frontier.points, key=lambda point: (point[cost], -sign * point["score"])):
        if not front or sign * point["score"] > sign * front[-1]["score"]:
            front.append(point)
    return front


def _hover_text(point: Point) -> str:
    words = point["detail"].split()[:_MOST_HOVER_WORDS]
    return f"<b>{as_text(point['label'])}</b><br>" + "<br>".join(map(as_text, words))


def _score_against(frontier: Frontier, cost: str) -> Figure:
    """Chart each point's score against `cost`, with the front, the dense model, the choice and the tolerance."""
    name, unit, factor = _COSTS[cost]
    front = front_of(frontier, cost)
    chosen = frontier.chosen

    def trace(title: str, points: list[Point], **marker: Any) -> Trace:
        """Return a Plotly trace of the points. `marker` holds Plotly's keys for how they look."""
        return {
            "name": title,
            "mode": "markers",
            "x": [point[cost] * factor for point in points],
            "y": [point["score"] for point in points],
            "hovertext": list(map(_hover_text, points)),
            "hoverinfo": "text+x+y",
            "marker": marker,
            "cliponaxis": False,
        }

    dense = {**frontier.dense, "label": "dense", "detail": "the float file that all are measured against"}
    staircase = {"mode": "lines+markers", "line": {"color": BLUE, "shape": "hv"}}  # horizontal, then vertical
    traces = [
        trace("tried", frontier.points, color=GREY, size=8),
        trace("front", front, color=BLUE, size=8) | staircase,
        trace("dense", [dense], color=INK, size=11, symbol="diamond"),
    ]
    labels = []
    if chosen is not None:
        # The error bar reaches to the upper end of the drop's confidence interval. Drops are in points, such as
        # percentage points, so the division turns them into the score's own unit.
        margin = (chosen.get("drop_high", chosen["drop"]) - chosen["drop"]) / frontier.metric.points
        error_bar = {"error_y": {"array": [margin], "thickness": 1.5, "color": ORANGE}}
        traces.append(trace("chosen", [chosen], color=ORANGE, size=15, symbol="star") | error_bar)
        # Label evenly spaced points of the front, so that there are at most `_MOST_LABELS`.
        labelled = [point for point in front[:: math.ceil(len(front) / _MOST_LABELS)] if point is not chosen]
        labels = [
            {"x": point[cost] * factor, "y": point["score"], "text": as_text(point["label"]), "chosen": point is chosen}
            for point in (chosen, *labelled)
        ]
    costs = [point[cost] * factor for point in (dense, *frontier.points)]
    traces.append(
        {
            "name": "tolerance",
            "mode": "lines",
            "line": {"color": RED, "dash": "dash", "width": 1.5},
            "x": [min(costs) / 1.15, max(costs) * 1.15],  # a little beyond the outermost points
            "y": [frontier.limit] * 2,  # the worst score that the tolerance allows
            "hoverinfo": "name+y",
        }
    )
    x = titled(unit, tickformat="~g")
    if max(costs) > 4 * min(costs):
        x.update(type="log", dtick="D2")  # ticks at 1, 2 and 5 times each power of ten
    y = score_axis(frontier.metric, frontier.axis)
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    # "labels" is no key of Plotly's. The page's own script places them beside their points.
    return figure(f"Score against {name}", traces, x, y, height=420, legend=legend) | {"labels": labels}


def frontier_charts(frontier: Frontier) -> list[list[Figure]]:
    """Return two rows of charts.

    The first row has the score against each cost. The second has the classes in which the winner lost most and, for a
    sweep, the scores of the best recipes.
    """
    run = frontier.run
    details = classes_that_lost(run.summary)  # a list of one chart, or of none
    if not run.search:
        best = sorted(frontier.points, key=lambda point: -frontier.metric.sign * point["score"])[:_MOST_INTERVALS]
        suffix = f": the best {len(best)}" if len(frontier.points) > len(best) else ""
        details.append(intervals(column(best, "label"), column(best, "score"), run, suffix))
    return [[_score_against(frontier, cost) for cost in frontier.costs], details]
