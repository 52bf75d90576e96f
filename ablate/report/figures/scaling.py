"""Each arm's score against a condition, with a panel for each setting of the others: what is shown, and with Plotly."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from ablate.analysis.arms import ArmResult
from ablate.analysis.conditions import Namer, level_of, levels, ordered_keys, size_key, variants
from ablate.analysis.costs import Cost
from ablate.analysis.metrics import metric_of
from ablate.analysis.stats.looks import rules_of
from ablate.formatting import quantity, with_interval
from ablate.report.figures import style
from ablate.report.figures.markers import Marker
from ablate.store.records import Manifest
from ablate.study.train import LENGTH

TITLES = {LENGTH: "Epochs of training", "data.fraction": "Share of the training data"}
NUDGE = 0.012  # of the axis, between arms at one level, so that their bars do not hide each other
PANEL_HEIGHT = 270
MOST_COLUMNS = 2  # on the page, which must also fit a phone


@dataclass(frozen=True)
class ScalingPoint:
    x: float
    mean: float
    interval: tuple[float, float]
    result: ArmResult


@dataclass(frozen=True)
class Scaling:
    panels: dict[str, dict[str, list[ScalingPoint]]]  # by title, then by named arm
    markers: dict[str, Marker]
    x_title: str
    y_title: str
    ticks: dict[float, str]  # empty for a cost, which has round ones
    is_log: bool
    last_levels: int  # of the key that changes from each panel to the next

    @property
    def x_range(self) -> tuple[float, float]:
        places = [point.x for lines in self.panels.values() for line in lines.values() for point in line]
        return min(places), max(places)


def _nudged(places: dict[Any, float], is_log: bool, steps: float) -> dict[Any, float]:
    low, high = min(places.values()), max(places.values())
    if is_log:
        return {level: place * (high / low) ** (NUDGE * steps) for level, place in places.items()}
    return {level: place + (high - low) * NUDGE * steps for level, place in places.items()}


def scaling_of(manifest: Manifest, results: list[ArmResult], cost: Cost) -> Scaling | None:
    """Against the size, as its `cost`, or else the first ordered key, or else the first. None with nothing to show."""
    if not (named := list(variants(manifest))):
        return None
    namer, orders, size = Namer(manifest), ordered_keys(manifest), size_key(manifest)
    key = size or next(iter(orders or namer.keys))
    order, others = orders.get(key) or levels(manifest, key), [other for other in namer.keys if other != key]
    is_log = bool(size) or (key in orders and all(type(level) in (int, float) and level > 0 for level in order))
    places = {level: level if is_log else rank for rank, level in enumerate(order)}
    panels: dict[str, dict[str, list[ScalingPoint]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        arm, sample, variant = result.arm, result.sample, namer.variant(result.arm)
        steps = named.index(variant) - (len(named) - 1) / 2
        x = cost.of(arm) if size else _nudged(places, is_log, steps).get(level_of(arm, key))
        if sample.n and x is not None:
            point = ScalingPoint(x, sample.mean, sample.interval(rules_of(manifest).alpha), result)
            panels[namer.condition(arm, others)][variant].append(point)
    if not panels:
        return None
    split = "Test" if results[0].split == "test" else "Validation"
    return Scaling(
        {title: {v: sorted(line, key=lambda p: p.x) for v, line in lines.items()} for title, lines in panels.items()},
        {v: Marker(colour, symbol) for v, colour, symbol in zip(named, cycle(style.PALETTE), cycle(style.SYMBOLS))},
        cost.title if size else TITLES.get(key, namer.keys[key]),
        f"{split} {metric_of(manifest).noun}",
        {} if size else {place: namer.levels[key][level] for level, place in places.items()},
        is_log,
        len(levels(manifest, others[-1])) if others else 1,
    )


def _hover(point: ScalingPoint) -> str:
    arm, comparison = point.result.arm, point.result.comparison
    gap = [] if comparison.verdict == "baseline" else [f"{comparison.gap_text}, {comparison.verdict}"]
    return style.plain(arm.name, with_interval(point.mean, *point.interval), f"{quantity(arm.flops)} FLOPs", *gap)


def _trace(variant: str, line: list[ScalingPoint], marker: Marker) -> dict[str, Any]:
    means = [point.mean for point in line]
    symbols = [marker.symbol + ("-open" if point.result.sample.diverged else "") for point in line]
    return {
        "name": style.plain(variant),
        "legendgroup": style.plain(variant),
        "x": [point.x for point in line],
        "y": means,
        "error_y": style.error_bars(means, [point.interval for point in line], marker.colour),
        "mode": "lines+markers",
        "marker": {"color": marker.colour, "symbol": symbols, "size": 8},
        "line": {"color": marker.colour, "width": 1.5},
        "hovertext": list(map(_hover, line)),
        "hoverinfo": "text",
    }


def scaling_figure(scaling: Scaling) -> style.Figure:
    """Each panel has a score axis of its own, as scores on different data are not to be compared."""
    count = len(scaling.panels)
    columns = min(count, MOST_COLUMNS)
    rows = math.ceil(count / columns)
    ticks: dict[str, Any] = {"tickformat": "~s", "nticks": 5}
    if scaling.ticks:
        ticks = {"tickvals": list(scaling.ticks), "ticktext": list(map(style.plain, scaling.ticks.values()))}
    traces, titles, axes, in_legend = [], [], {}, set()
    for index, (title, lines) in enumerate(scaling.panels.items()):
        n = str(index + 1) if index else ""
        for variant, line in lines.items():
            place = {"xaxis": f"x{n}", "yaxis": f"y{n}", "showlegend": variant not in in_legend}
            traces.append(_trace(variant, line, scaling.markers[variant]) | place)
            in_legend.add(variant)
        x_title = style.plain(scaling.x_title) if index >= count - columns else ""
        axes[f"xaxis{n}"] = {"type": "log" if scaling.is_log else "linear", "title": {"text": x_title}, **ticks}
        axes[f"yaxis{n}"] = {"title": {"text": "" if index % columns else scaling.y_title}, "tickformat": ".2~%"}
        above = {"xref": f"x{n} domain", "yref": f"y{n} domain", "x": 0.5, "y": 1, "yanchor": "bottom"}
        titles.append({"text": "<b>" + style.plain(*title.split(", ")) + "</b>", "showarrow": False} | above)
    top = 20 * max(title.count(", ") + 1 for title in scaling.panels)
    grid = {"rows": rows, "columns": columns, "pattern": "independent", "ygap": (top + 40) / (PANEL_HEIGHT + top)}
    height = (PANEL_HEIGHT + top) * rows + 90
    return style.figure(traces, height, showlegend=True, grid=grid, annotations=titles, margin={"t": top + 30}, **axes)
