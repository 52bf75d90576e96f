"""What every figure shares: colours, layout, and keeping users' text as text."""

import html
import textwrap
from collections.abc import Iterable
from typing import Any

from ablate.analysis.metrics import Metric
from ablate.formatting import one_line

Figure = dict[str, Any]  # Plotly's `data` and `layout`. Its own classes take seconds to check thousands of points.

# Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
BLUE, VERMILION, GREEN = PALETTE[:3]
INK, GREY, GRID, BAND = "#1f2328", "#6e7781", "#e8ebee", "#eef2f5"
SYMBOLS = ["circle", "square", "diamond", "triangle-up", "star", "cross", "triangle-down", "hexagon", "x"]
PHONE_LINE = 42  # the characters of a label that fit across a phone

# The buttons are listed because Plotly's default ones include an upload to its cloud.
CONFIG: Any = {
    "displaylogo": False,
    "showSendToCloud": False,
    "showTips": False,
    "responsive": True,
    "displayModeBar": True,
    "modeBarButtons": [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
    "toImageButtonOptions": {"format": "svg", "filename": "figure", "width": None, "height": None},
}
AXIS = {"gridcolor": GRID, "linecolor": GREY, "showline": True, "zeroline": False, "automargin": True}
AXIS |= {"title": {"font": {"size": 13}, "standoff": 10}}
TEMPLATE = {
    "layout": {
        "font": {"family": "system-ui, sans-serif", "size": 13, "color": INK},
        "colorway": PALETTE,
        "margin": {"l": 10, "r": 14, "t": 30, "b": 10},
        "xaxis": AXIS,
        "yaxis": AXIS,
        "hovermode": "closest",
        "hoverlabel": {"align": "left", "bgcolor": "white", "font": {"color": INK}},
        "legend": {"orientation": "h", "y": 0, "yref": "container", "yanchor": "bottom", "tracegroupgap": 0},
    }
}


def score_axis(metric: Metric) -> dict[str, Any]:
    return {
        "title": {"text": f"Validation {metric.noun}"},
        "tickformat": ".2~%",
        "autorangeoptions": {"clipmin": -0.02, "clipmax": 1.02},  # a lone point would get an axis up to 180%
    }


def plain(*lines: str) -> str:
    """Lines for a Plotly label, which would otherwise read tags as HTML, $...$ as LaTeX and %{...} as a field."""
    text = "<br>".join(html.escape(one_line(line), quote=False) for line in lines)
    return text.replace("$", "&#36;").replace("%{", "&#37;{")


def wrapped(text: str, longest: int = PHONE_LINE) -> list[str]:
    """Plotly cuts a label off where its figure ends. Spaces are kept, so the lines still read as one text."""
    return textwrap.wrap(one_line(text), longest, drop_whitespace=False, break_on_hyphens=False)


def figure(traces: list[dict[str, Any]], height: int, **layout: Any) -> Figure:
    data = [{"type": "scatter"} | trace for trace in traces]
    return {"data": data, "layout": {"template": TEMPLATE, "height": height} | layout}


def error_bars(means: Iterable[float], intervals: Iterable[tuple[float, float]], colour: str) -> dict[str, Any]:
    arms = [(mean - low, high - mean) for mean, (low, high) in zip(means, intervals, strict=True)]
    lengths = {"arrayminus": [below for below, _ in arms], "array": [above for _, above in arms]}
    return {"type": "data", "symmetric": False, **lengths, "color": colour, "thickness": 1.5, "width": 4}
