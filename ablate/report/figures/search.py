"""A search's figures besides the front: factor importance, parallel coordinates and progress."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ablate.analysis.importance import MATTERS, Importance
from ablate.analysis.metrics import Metric
from ablate.analysis.results import Result
from ablate.formatting import MISSING, duration, percent, quantity, setting, short_names
from ablate.report.figures import style

BAND_COLOURS = ["#bddf26", "#31b57b", "#26828e", "#3c4f8a", "#440154"]  # Viridis, from the worst scores to the best
MOST_TICKS = 12
UNSET_HEIGHT = -0.1  # on a parallel axis, for a trial that the factor does not apply to


def importance_figure(importances: list[Importance]) -> style.Figure | None:
    if not (tested := [item for item in importances if not math.isnan(item.share)]):
        return None
    names = short_names([item.factor for item in importances])
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [item.share for item in tested],
        "y": [style.plain(names[item.factor]) + " " for item in tested],
        "marker": {"color": [style.BLUE if item.verdict == MATTERS else "#b8c0c8" for item in tested]},
        "text": [item.verdict for item in tested],
        "textposition": "outside",
        "cliponaxis": False,
        "hovertemplate": "%{x:.0%}<extra></extra>",
    }
    return style.figure(
        [bars],
        32 * len(tested) + 100,
        xaxis={"title": {"text": "Share of the remaining variation"}, "tickformat": ".0%", "range": [0, 1.15]},
        yaxis={"autorange": "reversed", "type": "category"},
    )


def _scale(values: list[Any], text: Callable[[Any], str]) -> tuple[list[float], dict[float, str]]:
    """The heights of values on a parallel axis, from 0 to 1, and its labels by height."""
    numeric = all(isinstance(value, int | float | None) for value in values)
    levels = sorted(set(values) - {None}, key=None if numeric else setting)
    if numeric and len(levels) > MOST_TICKS // 2:
        logarithmic = levels[0] > 0 and levels[-1] / levels[0] > 8 and text is not percent
        spread = np.log(levels) if logarithmic else np.array(levels, float)
        heights = dict(zip(levels, ((spread - spread[0]) / (spread[-1] - spread[0])).tolist(), strict=True))
        ticks = (np.geomspace if logarithmic else np.linspace)(levels[0], levels[-1], 4).tolist()
        labels = {index / 3: text(float(f"{tick:.3g}")) for index, tick in enumerate(ticks)}
    else:
        heights = {level: index / (len(levels) - 1) if levels[1:] else 0.5 for index, level in enumerate(levels)}
        labels = {heights[level]: text(level) for level in levels[:: math.ceil(len(levels) / MOST_TICKS)]}
    labels |= {UNSET_HEIGHT: MISSING} if None in values else {}
    return [round(heights.get(value, UNSET_HEIGHT), 3) for value in values], labels


def parallel_figure(models: list[Result], metric: Metric) -> style.Figure | None:
    """Drawn with plain lines: Plotly's own parallel coordinates need WebGL, and download as a bitmap."""
    models = sorted((model for model in models if model.status == "complete"), key=lambda model: model.score)
    if len(models) < 2:
        return None
    factors = {name: [m.factors[key] for m in models] for key, name in short_names(list(models[0].factors)).items()}
    axes = [(name, *_scale(values, setting)) for name, values in factors.items() if len(set(values)) > 1]
    axes.append(("FLOPs", *_scale([model.record.flops for model in models], quantity)))
    axes.append((metric.noun, *_scale([model.score for model in models], percent)))
    bands = np.array_split(np.arange(len(models)), min(len(BAND_COLOURS), len(models)))
    colours = BAND_COLOURS[-len(bands) :]
    traces = [
        {
            "name": f"{percent(models[band[0]].score)} to {percent(models[band[-1]].score)}",
            "legendgroup": colour,  # by which a band stays hidden while its name changes
            "x": [*range(len(axes)), None] * len(band),
            "y": [y for index in band for y in (*(heights[index] for _, heights, _ in axes), None)],
            "mode": "lines",
            "line": {"color": colour, "width": max(0.3, min(1.6, 12 / math.sqrt(len(models))))},
            "opacity": 0.75,
            "hoverinfo": "skip",
        }
        for band, colour in zip(bands, colours, strict=True)
    ]
    lowest = min(min(heights) for _, heights, _ in axes)
    common = {"showarrow": False, "bgcolor": "rgba(255,255,255,0.85)", "font": {"size": 11}}
    return style.figure(
        traces,
        420,
        annotations=[
            {"x": position, "y": height, "text": style.plain(label)} | common
            for position, (*_, labels) in enumerate(axes)
            for height, label in labels.items()
        ],
        xaxis={"tickvals": list(range(len(axes))), "ticktext": [style.plain(name) for name, *_ in axes]}
        | {"gridcolor": style.GREY, "showline": False, "range": [-0.5, len(axes) - 0.5], "fixedrange": True},
        yaxis={"visible": False, "range": [lowest - 0.06, 1.06], "fixedrange": True},
    )


def progress_figure(steps: list[tuple[float, float, int]], total_seconds: float) -> style.Figure | None:
    if len(steps) < 2:
        return None
    unit, seconds = ("hours", 3600) if total_seconds > 6000 else ("minutes", 60)
    line = {
        "x": [spent / seconds for spent, *_ in steps] + [total_seconds / seconds],
        "y": [share for _, share, _ in steps] + [1],
        "mode": "lines+markers",
        "line": {"shape": "hv"},
        "marker": {"size": [7] * len(steps) + [0]},
        "hovertext": [f"Trial {trial} joined the front after {duration(spent)}" for spent, _, trial in steps] + ["Now"],
        "hoverinfo": "text",
    }
    return style.figure(
        [line],
        300,
        xaxis={"title": {"text": f"Training time of all trials, in {unit}"}, "rangemode": "tozero"},
        yaxis={"title": {"text": "Share of today's hypervolume"}, "tickformat": ".0%"},
    )
