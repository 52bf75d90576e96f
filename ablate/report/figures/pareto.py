"""Score against cost, drawn with Plotly."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from ablate.formatting import clipped, counted, percent, quantity, setting, short_names, with_interval
from ablate.report.figures import style
from ablate.report.figures.markers import Marker
from ablate.report.figures.scatter import CROWDED, OPEN, PlottedModel, Scatter, pause_of

HEIGHT = 500
PLOTS = {1000: (920, 370), 660: (580, 350), 0: (280, 280)}  # the plot's size in a figure that is at least so wide
FRONT_MARKER = 13
LABEL_FONT, CHARACTER_WIDTH, LINE_HEIGHT = 11, 6.7, 14


def _hover(scatter: Scatter, point: PlottedModel) -> str:
    model, names = point.model, short_names(list(point.model.factors))
    status = f" ({model.status.replace('running', 'unfinished')}{pause_of(model)})" if point.is_hollow else ""
    lines = [
        model.name + status + scatter.of_run(point.run),
        f"{scatter.metric.title} {with_interval(model.score, *model.interval)}",
        f"{quantity(model.record.flops)} FLOPs, {quantity(model.record.params)} parameters",
    ]
    if scatter.cost.is_latency:
        lines.append(f"Latency {scatter.cost.in_words(point.price)}")
    lines += [f"{names[key]}: {setting(value)}" for key, value in model.factors.items() if value is not None]
    return style.plain(*lines)


def _at(points: list[PlottedModel]) -> dict[str, Any]:
    return {"x": [point.price for point in points], "y": [point.model.score for point in points]}


def _models(scatter: Scatter, points: list[PlottedModel]) -> dict[str, Any]:
    """Points that share a run and a colour, and are all on the front or all off it."""
    first, models = points[0], [point.model for point in points]
    small = 5 if len(scatter.points) > CROWDED else 9
    marker = {
        "color": first.marker.colour,
        "symbol": [point.marker.symbol + (OPEN if point.is_hollow else "") for point in points],
        "size": FRONT_MARKER if first.on_front else small,
        "opacity": 1 if first.on_front or first.label else 0.65,
        "line": {"color": style.INK, "width": 1.2 if first.on_front else 0},
    }
    group = style.plain(first.marker.group or "models")
    trace: dict[str, Any] = _at(points) | {"mode": "markers", "marker": marker, "name": group, "legendgroup": group}
    trace |= {"showlegend": False, "hovertext": [_hover(scatter, point) for point in points], "hoverinfo": "text"}
    trace |= {"customdata": [model.id for model in models], "meta": {"run": first.run, "front": first.on_front}}
    if any(point.has_interval for point in points):
        scores, intervals = [model.score for model in models], [model.interval for model in models]
        trace["error_y"] = style.error_bars(scores, intervals, first.marker.colour)
    return trace


def _confirmed(points: list[PlottedModel]) -> list[dict[str, Any]]:
    if not (shown := [(p, p.fresh, p.fresh.interval(p.model.alpha)) for p in points if p.fresh]):
        return []
    means = [sample.mean for _, sample, _ in shown]
    trace = {
        "name": "mean on fresh seeds",
        "x": [point.price for point, *_ in shown],
        "y": means,
        "customdata": [point.model.id for point, *_ in shown],
        "meta": {"run": points[0].run, "front": False},
        "error_y": style.error_bars(means, [interval for *_, interval in shown], style.GREY),
        "mode": "markers",
        "marker": {"symbol": "line-ew-open", "size": 14, "color": style.INK, "line": {"width": 2}},
        "hovertext": [
            style.plain(f"{p.model.name} on {counted(sample.n, 'fresh seed')}", with_interval(sample.mean, *interval))
            for p, sample, interval in shown
        ],
        "hoverinfo": "text",
    }
    return [trace]


def _staircase(scatter: Scatter, colour: str, front: list[PlottedModel]) -> dict[str, Any]:
    line = {"shape": "hv", "color": colour, "width": 1.5}
    group = front[0].run if scatter.is_overlay else front[0].dataset
    one_of_many = {"legendgroup": style.plain(group), "showlegend": False} if group else {}
    return _at(front) | {"name": "front", "mode": "lines", "hoverinfo": "skip", "line": line} | one_of_many


def _legend_entry(name: str, marker: Marker) -> dict[str, Any]:
    drawn = {"color": marker.colour, "symbol": marker.symbol, "size": 10}
    entry = {"x": [None], "y": [None], "mode": "markers", "name": style.plain(name), "marker": drawn}
    return entry | ({"legendgroup": style.plain(marker.group)} if marker.group else {})


def point_labels(scatter: Scatter, plot: tuple[float, float]) -> list[dict[str, Any]]:
    """Annotations that name the points, laid out for a plot of this size in pixels."""
    texts = [style.wrapped(clipped(p.label, 120), int(0.6 * plot[0] / CHARACTER_WIDTH)) for p in scatter.labelled]
    sizes = np.array([(CHARACTER_WIDTH * max(map(len, lines)) + 7, LINE_HEIGHT * len(lines)) for lines in texts])
    places = scatter.place_labels(sizes, plot, FRONT_MARKER / 2) if texts else []
    common = {"font": {"size": LABEL_FONT}, "borderpad": 0, "arrowwidth": 0.6, "standoff": 6}
    return [
        {"text": style.plain(*lines), "x": math.log10(point.price), "y": point.model.score}
        | {"ax": round(place.dx), "ay": round(-place.dy), "arrowhead": 0}
        | {"arrowcolor": style.GREY if place.is_far else "rgba(0,0,0,0)", **common}
        for point, lines, place in zip(scatter.labelled, texts, places, strict=True)
        if place
    ]


def _spanning(low: float, high: float) -> dict[str, Any]:
    """A `range` that moved with new trials would undo the user's zoom."""
    return {"autorangeoptions": {"minallowed": low, "maxallowed": high}}


def pareto_figure(scatter: Scatter, labelled: bool = True) -> style.Figure:
    """The page adds the labels itself, for its width."""
    if not scatter.points:
        words = {"text": "No model has a result to show.", "showarrow": False, "xref": "paper", "yref": "paper"}
        return style.figure([], 120, annotations=[words], xaxis={"visible": False}, yaxis={"visible": False})
    groups = defaultdict(list)
    for point in sorted(scatter.points, key=lambda point: point.on_front):  # so that the front is drawn on top
        groups[point.on_front, point.marker.group].append(point)
    traces = [_staircase(scatter, colour, front) for colour, front in scatter.fronts] + _confirmed(scatter.points)
    traces += [_models(scatter, points) for points in groups.values()]
    traces += [_legend_entry(name, marker) for name, marker in scatter.legend]
    (x_range, y_range), cost = scatter.limits.T.tolist(), scatter.cost
    ticks = {"tickformat": "~r" if cost.is_latency else "~s", "nticks": 6}
    shapes = []
    if scatter.guess is not None:
        label = {"text": f"guessing, {percent(scatter.guess)}", "textposition": "start", "font": {"size": 11}}
        across = {"xref": "paper", "x0": 0, "x1": 1, "y0": scatter.guess, "y1": scatter.guess}
        shapes = [{"type": "line", "line": {"color": style.GREY, "width": 1, "dash": "dot"}, "label": label} | across]
    return style.figure(
        traces,
        HEIGHT,
        showlegend=True,
        xaxis={"type": "log", "title": {"text": cost.title}, **_spanning(*x_range), **ticks},
        yaxis=style.score_axis(scatter.metric) | _spanning(*y_range),
        shapes=shapes,
        annotations=point_labels(scatter, PLOTS[660]) if labelled else [],
    )
