"""Each arm's score against a condition, drawn with Matplotlib at the size that it is printed."""

import math

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from ablate.console import notify
from ablate.formatting import quantity
from ablate.report.figures.paper import LINE, MARKERS, SMALL, TALLEST, add_legend, cost_ticks, legend_handle, wrapped
from ablate.report.figures.scaling import Scaling, ScalingPoint

NARROWEST = 1.4  # inches, of a panel


def _draw_panel(axes: Axes, scaling: Scaling, lines: dict[str, list[ScalingPoint]], width: float) -> None:
    for variant, line in lines.items():
        colour, symbol = scaling.markers[variant].colour, MARKERS[scaling.markers[variant].symbol]
        axes.plot([point.x for point in line], [point.mean for point in line], color=colour, lw=0.9)
        for point in line:
            face = "none" if point.result.sample.diverged else colour
            axes.vlines(point.x, *point.interval, color=colour, lw=0.7)
            axes.plot(point.x, point.mean, marker=symbol, ms=3.2, mec=colour, mfc=face, mew=0.6, zorder=3)
    low, high = scaling.x_range
    if scaling.is_log:
        room = max((high / low) ** 0.08, 1.05)
        low, high = low / room, high * room
        axes.set(xscale="log", xlim=(low, high))
    else:
        axes.set_xlim(min(scaling.ticks) - 0.4, max(scaling.ticks) + 0.4)
    ticks = scaling.ticks or {t: quantity(t, zeros=False) for t in cost_ticks(low, high, max(3, int(1.8 * width)))}
    each = max(width / max(len(ticks), 1), 0.5)
    axes.set_xticks(list(ticks), ["\n".join(wrapped(text, each)) for text in ticks.values()])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda score, _: f"{100 * score:.4g}"))
    axes.grid()


def scaling_figure(scaling: Scaling, width: float, height: float | None) -> Figure:
    """Sizes are in inches. Each panel has a score axis of its own, as scores on different data do not compare."""
    count, fitting = len(scaling.panels), max(1, int(width / NARROWEST))
    columns = min(count, fitting - fitting % scaling.last_levels or fitting)
    rows, inner = math.ceil(count / columns), (width - 0.2) / columns - 0.3
    titles = [[line for part in title.split(", ") for line in wrapped(part, inner)] for title in scaling.panels]
    tall = rows * (min(0.85 * inner, 1.8) + 0.3 + LINE * max(map(len, titles))) + 0.3
    figure = Figure((width, height or tall), dpi=144, layout="constrained")
    FigureCanvasAgg(figure)
    panels = figure.add_subfigure(figure.add_gridspec()[0])  # so that the axis title lies above the legend
    for index, (title, lines) in enumerate(zip(titles, scaling.panels.values(), strict=True), 1):
        axes = panels.add_subplot(rows, columns, index)
        axes.set_title("\n".join(title), size=SMALL, pad=3)
        _draw_panel(axes, scaling, lines, inner)
    panels.supxlabel("\n".join(wrapped(scaling.x_title, width - 0.2)), size=8)
    panels.supylabel(f"{scaling.y_title} (%)", size=8)
    legend = add_legend(figure, [(variant, legend_handle(marker)) for variant, marker in scaling.markers.items()])
    figure.set_figheight(height or tall + legend)
    if figure.get_figheight() > TALLEST:
        notify(f"These panels need {figure.get_figheight():.1f}in of height. With --width page, more fit in a row.")
    return figure
