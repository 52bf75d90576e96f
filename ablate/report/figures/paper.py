"""Figures for a paper, drawn with Matplotlib at the size that they are printed."""

import io
import math
import re
import string
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from ablate.analysis.arms import ArmResult, arm_results, results_on_test
from ablate.analysis.conditions import Namer
from ablate.analysis.metrics import metric_of
from ablate.analysis.stats.looks import rules_of
from ablate.console import notify
from ablate.errors import InputError
from ablate.formatting import clipped, counted, one_line, percent, quantity
from ablate.report.figures.ablation import ForestRow, forest_rows, forest_title, pooled_rows
from ablate.report.figures.labels import LabelOffset
from ablate.report.figures.markers import Marker
from ablate.report.figures.scatter import CROWDED, OPEN, Scatter
from ablate.report.figures.style import BAND, GREY, GRID, INK, SYMBOLS
from ablate.store.folder import Snapshot
from ablate.store.records import Manifest

SMALL = 7.5  # points; no text is smaller
LINE = 1.25 * SMALL / 72  # of small text, in inches
CHARACTER = 0.58 * SMALL / 72
TALLEST = 8.5  # inches, on a page with a caption
CENTRED: dict[str, Any] = {"size": SMALL, "ha": "center", "va": "center"}
MARKERS = dict(zip(SYMBOLS, "osD^*PvhX", strict=True))
STYLE = {
    **{"font.size": 8, "xtick.labelsize": SMALL, "ytick.labelsize": SMALL, "legend.fontsize": SMALL},
    **{"text.parse_math": False, "pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "ablate"},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.linewidth": 0.6, "axes.axisbelow": True},
    **{"grid.color": GRID, "grid.linewidth": 0.5, "xtick.major.width": 0.6, "ytick.major.width": 0.6},
    **{"legend.frameon": False, "legend.handletextpad": 0.3, "legend.columnspacing": 0.9, "legend.borderpad": 0},
    **{"legend.handlelength": 1.3, "legend.labelspacing": 0.25, "savefig.dpi": 600},
}
UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}  # so that the same run gives the same file


@contextmanager
def paper_style() -> Iterator[None]:
    """Whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        yield
    messages = {str(warning.message) for warning in raised if issubclass(warning.category, UserWarning)}
    if any("missing from font" in message for message in messages):
        notify("The figure's font lacks some characters of a name. An .svg leaves them to its viewer's fonts.")
    if any("collapsed to zero" in message for message in messages):
        notify("The figure is too small for its text; give a larger --width or --height.")


def encoded(figure: Figure, format: str) -> bytes:
    figure.savefig(file := io.BytesIO(), format=format, metadata=UNDATED[format])
    return file.getvalue()


def wrapped(text: str, inches: float) -> list[str]:
    """Lines of about this width. A setting's name has no spaces, so it breaks after its punctuation too."""
    longest, lines = int(inches / CHARACTER), [""]
    for piece in re.findall(rf"[^ =_/]{{1,{longest}}}[ =_/]*|[ =_/]+", clipped(one_line(text), 120)):
        lines[-1:] = [lines[-1] + piece] if len((lines[-1] + piece).strip()) <= longest else [lines[-1], piece]
    return [line.strip() for line in lines if line]


def _canvas(width: float, height: float) -> tuple[Figure, Axes]:
    figure = Figure((width, height), dpi=144, layout="constrained")
    FigureCanvasAgg(figure)
    return figure, figure.add_subplot()


def legend_handle(marker: Marker) -> Line2D:
    face = "none" if marker.symbol.endswith(OPEN) else marker.colour
    return Line2D([], [], ls="", marker=MARKERS[marker.symbol.removesuffix(OPEN)], ms=4, mec=marker.colour, mfc=face)


def add_legend(figure: Figure, entries: list[tuple[str, Line2D]]) -> float:
    """Below the plot, in as many columns as fit. Returns its height in inches."""
    if not entries:
        return 0
    longest = int(figure.get_figwidth() / CHARACTER) - 8
    handles, labels = [handle for _, handle in entries], [clipped(one_line(name), longest) for name, _ in entries]
    for columns in range(len(entries), 0, -1):
        legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns)
        if legend.get_window_extent().width <= 0.98 * figure.bbox.width or columns == 1:
            break
        legend.remove()
    return legend.get_window_extent().height / figure.dpi


def cost_ticks(low: float, high: float, most: int) -> list[float]:
    """Round numbers on a logarithmic axis, which may span less than a decade."""
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 2, 3, 5), (1, 2, 5), (1, 3), (1,)):
        if len(ticks := [s * 10.0**d for d in decades for s in steps if low <= s * 10.0**d <= high]) <= most:
            break
    if len(ticks) < 3 and high / low < 10:
        even = MaxNLocator(most - 1, steps=[1, 2, 5, 10]).tick_values(low, high)
        return [tick for tick in even if low <= tick <= high]
    return ticks[:: math.ceil(len(ticks) / most)]


def _draw_points(axes: Axes, scatter: Scatter) -> None:
    small = 1.8 if len(scatter.points) > CROWDED else 3.5
    for point in scatter.points:
        colour, model, is_plain = point.marker.colour, point.model, not (point.on_front or point.label)
        if point.has_interval:
            axes.vlines(point.price, *model.interval, color=colour, lw=0.7, zorder=2)
        if point.fresh:
            axes.vlines(point.price, *point.fresh.interval(model.alpha), color=GREY, lw=0.7, zorder=2)
            axes.plot(point.price, point.fresh.mean, marker="_", ms=6, color=INK, zorder=2)
        axes.plot(
            *point.xy,
            marker=MARKERS[point.marker.symbol],
            ms=small if is_plain else 4.5,
            alpha=0.6 if is_plain else 1,
            mfc="none" if point.is_hollow else colour,
            mec=INK if point.on_front else colour,
            mew=0.6 if point.on_front or point.is_hollow else 0,
            zorder=4 if point.on_front else 3,
        )


def _draw_labels(figure: Figure, axes: Axes, scatter: Scatter) -> list[LabelOffset | None]:
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # labels are placed for this layout, so it must not move
    in_points = 72 / figure.dpi
    plot = axes.bbox.width * in_points, axes.bbox.height * in_points
    texts = [clipped(one_line(point.label), int(0.7 * plot[0] / 72 / CHARACTER)) for point in scatter.labelled]
    probes = [axes.text(0, 0, text, size=SMALL, transform=axes.transAxes) for text in texts]
    sizes = np.array([(probe.get_window_extent().width * in_points + 2, 1.15 * SMALL) for probe in probes])
    for probe in probes:
        probe.remove()
    places = scatter.place_labels(sizes, plot, 2.8)
    line = {"arrowstyle": "-", "lw": 0.4, "color": GREY, "shrinkA": 0, "shrinkB": 2.5}
    common: dict[str, Any] = CENTRED | {"bbox": {"pad": 0.5, "fc": "none", "ec": "none"}}
    for point, text, place in zip(scatter.labelled, texts, places, strict=True):
        if place:
            arrow = line if place.is_far else None
            axes.annotate(text, point.xy, (place.dx, place.dy), textcoords="offset points", arrowprops=arrow, **common)
    return places


def _with_key(scatter: Scatter) -> Scatter | None:
    """With a letter in place of each arm's name, the cheapest first, and the names in the legend."""
    named = sorted((p for p in scatter.points if p.label == p.model.name), key=lambda point: point.xy)
    if not 0 < len(named) <= len(string.ascii_uppercase):
        return None
    letters = {(p.run, p.model.id): letter for p, letter in zip(named, string.ascii_uppercase, strict=False)}
    points = [replace(p, label=letters.get((p.run, p.model.id), p.label)) for p in scatter.points]
    key = [(f"{letters[p.run, p.model.id]}: {p.label}", p.marker) for p in named]
    return replace(scatter, points=points, legend=key + scatter.legend)


def front_figure(scatter: Scatter, width: float, height: float | None) -> Figure:
    """Sizes are in inches."""
    if not scatter.points:
        raise InputError("there is nothing to draw: no model has a score and this cost")
    figure, places = _front(scatter, width, height)
    if not all(place and not place.is_by_another for place in places) and (keyed := _with_key(scatter)):
        figure, places = _front(keyed, width, height)
    if left_out := places.count(None):
        notify(f"{counted(left_out, 'point')} had no room for a label; try --width page, or a larger --height.")
    return figure


def _front(scatter: Scatter, width: float, height: float | None) -> tuple[Figure, list[LabelOffset | None]]:
    figure, axes = _canvas(width, height or min(2.5, 0.8 * width) + 0.1 * max(width - 3, 0))
    for colour, front in scatter.fronts:
        axes.step([p.price for p in front], [p.model.score for p in front], where="post", color=colour, lw=0.8)
    _draw_points(axes, scatter)
    entries = [(name, legend_handle(marker)) for name, marker in scatter.legend]
    if len(scatter.fronts) == 1 and not scatter.is_overlay and sum(point.on_front for point in scatter.points) > 1:
        entries.append(("front", Line2D([], [], color=INK, lw=0.8)))
    if any(point.fresh for point in scatter.points):
        entries.append(("mean on fresh seeds", Line2D([], [], ls="", marker="_", ms=6, color=INK)))
    if scatter.guess is not None:
        entries.append((f"guessing, {percent(scatter.guess)}", axes.axhline(scatter.guess, color=GREY, lw=0.7, ls=":")))
    (x_limits, y_limits), cost, noun = scatter.limits.T, scatter.cost, scatter.metric.noun
    axes.set(xscale="log", xlim=10**x_limits, ylim=y_limits, ylabel=f"Validation {noun} (%)")
    axes.set_xlabel("\n".join(wrapped(cost.title, width - 0.7)))
    ticks = cost_ticks(10 ** x_limits[0], 10 ** x_limits[1], most=int(1.8 * width))
    axes.set_xticks(ticks, [f"{tick:.3g}" if cost.is_latency else quantity(tick, zeros=False) for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda score, _: f"{100 * score:.4g}"))
    axes.grid()
    legend = add_legend(figure, entries)
    figure.set_figheight(height or figure.get_figheight() + legend)
    return figure, _draw_labels(figure, axes, scatter)


def _draw_row(axes: Axes, row: ForestRow, y: float) -> None:
    comparison, colour = row.comparison, row.colour
    axes.plot([100 * gap for _, gap in row.seeds], [y] * len(row.seeds), "o", ms=2.6, mfc="none", mec=GREY, mew=0.5)
    axes.hlines(y, 100 * comparison.low, 100 * comparison.high, color=colour, lw=1.1, zorder=3)
    axes.plot(100 * comparison.difference, y, "D", ms=3.8, color=colour, mew=0, zorder=4)


def _row_groups(run: str, manifest: Manifest, results: list[ArmResult]) -> dict[str, list[ForestRow]]:
    """By heading. Each condition has a group, as it has a baseline of its own, and their means have the last."""
    namer, groups = Namer(manifest), defaultdict(list)
    for row, result in zip(forest_rows(manifest, results), results, strict=True):
        if result.split == "val" or result.sample.total:  # or else it was not confirmed, or has no test split
            heading = ", ".join(filter(None, [run, namer.condition(result.arm)]))
            groups[heading].append(replace(row, name=namer.variant(result.arm)))
    if pooled := pooled_rows(results):
        groups[", ".join(filter(None, [run, "all conditions"]))] = pooled
    return groups


def results_to_draw(run: str, snapshot: Snapshot, split: str) -> list[ArmResult]:
    if split == "test":
        results = results_on_test(snapshot)
        if not any(r.comparison.verdict != "baseline" and not math.isnan(r.comparison.difference) for r in results):
            raise InputError(
                f"{run} has no comparison on the test split. It needs data with a test split, "
                "and `ablate confirm` for an arm and the one that it is compared with."
            )
        return results
    results = arm_results(snapshot)
    if not any(result.sample.n for result in results):
        raise InputError(f"there is nothing to draw: {run} has no complete trial")
    return results


def forest_figure(runs: Mapping[str, Snapshot], width: float, height: float | None, split: str = "val") -> Figure:
    """Each ablation's arms against its own reference, with the verdicts of its table and none of its advice."""
    results = {run: results_to_draw(run, snapshot, split) for run, snapshot in runs.items()}
    metric, *others = {metric_of(snapshot.manifest) for snapshot in runs.values()}
    if others:
        raise InputError("these runs have different metrics, so they cannot share an axis")
    figure, axes = _canvas(width, 1)
    gap = 0.5 if sum(map(len, results.values())) <= 24 else 0.1
    names, verdicts, places, y = [], [], [], 0.0  # y is in lines of text, from the top
    groups = [
        (heading, rows, 100 * rules_of(snapshot.manifest).margin)
        for run, snapshot in runs.items()
        for heading, rows in _row_groups(run if len(runs) > 1 else "", snapshot.manifest, results[run]).items()
    ]
    for heading, rows, margin in groups:
        if heading:
            text = clipped(one_line(heading), int(0.8 * width / CHARACTER))
            axes.text(
                0.5, y + 0.8, text, transform=axes.get_yaxis_transform(), weight="bold", in_layout=False, **CENTRED
            )
            y += 1.5
        top = y
        for row in rows:
            name = wrapped(row.name, 0.38 * width)
            verdict = [row.comparison.verdict, *wrapped(row.trouble, 0.24 * width)]
            lines = max(len(name), len(verdict)) + gap
            names.append("\n".join(name))
            verdicts.append("\n".join(verdict))
            places.append(y + lines / 2)
            _draw_row(axes, row, places[-1])
            y += lines
        axes.fill_betweenx([top, y], -margin, margin, color=BAND, lw=0, zorder=0)
        axes.vlines(0, top, y, color=GREY, lw=0.6, zorder=1)
    axes.set_ylim(y, 0)
    beside = axes.secondary_yaxis("right")
    for side, texts in ((axes, names), (beside, verdicts)):
        side.set_yticks(places, texts)
        side.tick_params(axis="y", length=0)
        side.spines[["left", "right"]].set_visible(False)
    axes.grid(axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(max(3, int(1.2 * width)), steps=[1, 2, 5, 10]))
    title = wrapped(forest_title(metric, *results.values()), width)
    figure.supxlabel("\n".join(title), size=8)
    figure.set_figheight(height or (y + len(title) - 1) * LINE + 0.5)
    if not y * LINE * 0.8 + 0.5 <= figure.get_figheight() <= TALLEST:
        notify(f"These rows need about {y * LINE + 0.5:.1f}in of height. With --width page, fewer names wrap.")
    return figure
