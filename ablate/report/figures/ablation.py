"""An ablation's figures: forest plots of its arms and effects, and each gap against training length."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate, cycle
from typing import Any

from ablate.analysis.arms import ArmResult, reference_words
from ablate.analysis.effects import Effect
from ablate.analysis.metrics import Metric, metric_of
from ablate.analysis.references import varied_factors
from ablate.analysis.stats.advice import advice_text
from ablate.analysis.stats.intervals import COST_ONLY, Comparison
from ablate.analysis.stats.looks import rules_of
from ablate.analysis.stats.verdicts import trouble
from ablate.formatting import setting, short_names, signed
from ablate.report.figures import style
from ablate.store.records import Arm, Manifest
from ablate.study.train import LENGTH

VERDICT_COLOURS = dict.fromkeys(("better", "positive"), style.BLUE)
VERDICT_COLOURS |= dict.fromkeys(("worse", "negative"), style.VERMILION)
VERDICT_COLOURS |= dict.fromkeys(("equivalent", "negligible"), style.GREEN)
LINE_HEIGHT, ROW_GAP = 16, 26  # in pixels


@dataclass(frozen=True)
class ForestRow:
    name: str
    comparison: Comparison
    trouble: str = ""  # what became of the seeds that are not complete
    seeds: tuple[tuple[int, float], ...] = ()  # each seed, and its gap to the reference's mean

    @property
    def colour(self) -> str:
        return VERDICT_COLOURS.get(self.comparison.verdict, style.INK)


def verdict_text(comparison: Comparison) -> str:
    return ": ".join(filter(None, [comparison.verdict, advice_text(comparison)]))


def _in_points(comparison: Comparison) -> tuple[float, float]:
    return 100 * comparison.low, 100 * comparison.high


def _band_and_zero(axis: str, margin: float) -> list[dict[str, Any]]:
    other = "y" if axis == "x" else "x"
    across = {f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1, "layer": "below"}
    band = {"type": "rect", f"{axis}0": -100 * margin, f"{axis}1": 100 * margin, "fillcolor": style.BAND}
    zero = {"type": "line", f"{axis}0": 0, f"{axis}1": 0, "line": {"color": style.GREY, "width": 1}}
    return [band | across | {"line": {"width": 0}}, zero | across]


def _diamond(row: ForestRow, position: int) -> dict[str, Any]:
    gap = 100 * row.comparison.difference
    return {
        "name": style.plain(row.name),
        "x": [gap],
        "y": [position],
        "error_x": style.error_bars([gap], [_in_points(row.comparison)], row.colour),
        "mode": "markers",
        "marker": {"color": row.colour, "size": 11, "symbol": "diamond"},
        "hovertext": style.plain(row.name, row.comparison.gap_text),
        "hoverinfo": "text",
    }


def _label_lines(row: ForestRow) -> list[str]:
    words = ", ".join(filter(None, [verdict_text(row.comparison), row.trouble]))
    if row.comparison.verdict == COST_ONLY:
        words += ": the same function as another arm"
    names = [f"<b>{style.plain(line)}</b>" for line in style.wrapped(row.name)]
    return names + list(map(style.plain, style.wrapped(words)))


def _forest(rows: list[ForestRow], margin: float, title: str) -> style.Figure:
    # Labels sit above their rows, not beside them, so that long names leave a phone room for the plot.
    texts = list(map(_label_lines, rows))
    places = list(accumulate(ROW_GAP + LINE_HEIGHT * len(lines) for lines in texts))  # in pixels from the top
    seeds = [(place, seed, gap) for place, row in zip(places, rows, strict=True) for seed, gap in row.seeds]
    traces: list[dict[str, Any]] = [
        {
            "name": "seeds",
            "x": [100 * gap for *_, gap in seeds],
            "y": [place for place, *_ in seeds],
            "mode": "markers",
            "marker": {"color": style.GREY, "size": 7, "symbol": "circle-open"},
            "hovertext": [f"seed {seed}: {signed(gap)}" for _, seed, gap in seeds],
            "hoverinfo": "text",
        }
    ]
    labels = []
    for row, place, lines in zip(rows, places, texts, strict=True):
        labels.append({"text": "<br>".join(lines), "y": place - 6, "yanchor": "bottom", "x": 0, "xref": "paper"})
        if not math.isnan(row.comparison.difference):
            traces.append(_diamond(row, place))
    common = {"showarrow": False, "xanchor": "left", "align": "left", "font": {"size": 12}}
    return style.figure(
        traces,
        places[-1] + 110,
        showlegend=False,
        annotations=[label | common for label in labels],
        shapes=_band_and_zero("x", margin),
        xaxis={"title": {"text": style.plain(*style.wrapped(title))}, "showgrid": False},
        yaxis={"range": [places[-1] + 18, 10], "fixedrange": True, "showticklabels": False, "showline": False}
        | {"tickvals": places},
    )


def forest_rows(manifest: Manifest, results: list[ArmResult]) -> list[ForestRow]:
    means = {result.arm.name: result.sample.mean for result in results}
    rows = []
    for result in results:
        comparison = result.comparison
        centre = means[result.reference.name] if result.reference and comparison.verdict != COST_ONLY else math.nan
        complete = [record for record in result.trials if record.status == "complete"]
        scores = {r.seed: r.test_scores if result.split == "test" else r.scores for r in complete}
        seeds = tuple((seed, found.get(manifest.metric, math.nan) - centre) for seed, found in scores.items())
        rows.append(ForestRow(result.arm.name, comparison, trouble(result.sample), () if math.isnan(centre) else seeds))
    return rows


def pooled_rows(results: list[ArmResult]) -> list[ForestRow]:
    """Each named arm's mean over all conditions."""
    means = {result.arm.variant: result.summary.mean for result in results if result.arm.variant and result.summary}
    return [ForestRow(variant, mean) for variant, mean in means.items()]


def forest_title(metric: Metric, *runs: list[ArmResult]) -> str:
    """For the axis that the results of these runs, all on one split, share."""
    references = set(map(reference_words, runs))
    reference = references.pop() if len(references) == 1 else "the reference"
    score = f"Test {metric.noun}" if runs[0][0].split == "test" else metric.title
    return f"{score} difference from {reference}, in points"


def forest_figure(manifest: Manifest, results: list[ArmResult]) -> style.Figure:
    rows = forest_rows(manifest, results)
    if pooled := [replace(row, name=f"{row.name}, over all conditions") for row in pooled_rows(results)]:
        rows = pooled + [row for row in rows if row.comparison.verdict != "baseline"]
    return _forest(rows, rules_of(manifest).margin, forest_title(metric_of(manifest), results))


def effects_figure(manifest: Manifest, effects: list[Effect]) -> style.Figure | None:
    rows = [ForestRow(effect.name, effect.comparison) for effect in effects if effect.comparison.verdict != COST_ONLY]
    title = f"Effect on {metric_of(manifest).noun}, in points"
    return _forest(rows, rules_of(manifest).margin, title) if rows else None


def _name_without_length(manifest: Manifest, arm: Arm) -> str:
    names = short_names([key for key in varied_factors(manifest) if key != LENGTH])
    return arm.variant or ", ".join(f"{name}={setting(arm.factors[key])}" for key, name in names.items())


def length_figure(manifest: Manifest, results: list[ArmResult]) -> style.Figure:
    lines = defaultdict(list)
    for result in sorted(results, key=lambda result: result.arm.factors[LENGTH]):
        if result.comparison.verdict != "baseline" and not math.isnan(result.comparison.difference):
            lines[_name_without_length(manifest, result.arm)].append((result.arm.factors[LENGTH], result.comparison))
    traces = []
    for (label, points), colour, symbol in zip(lines.items(), cycle(style.PALETTE), cycle(style.SYMBOLS)):
        gaps = [100 * comparison.difference for _, comparison in points]
        traces.append(
            {
                "name": style.plain(label),
                "x": [epochs for epochs, _ in points],
                "y": gaps,
                "error_y": style.error_bars(gaps, [_in_points(comparison) for _, comparison in points], colour),
                "mode": "lines+markers",
                "marker": {"color": colour, "symbol": symbol, "size": 9},
                "hovertext": [style.plain(label, f.gap_text, verdict_text(f)) for _, f in points],
                "hoverinfo": "text",
            }
        )
    lengths = sorted({result.arm.factors[LENGTH] for result in results})
    return style.figure(
        traces,
        400,
        showlegend=True,
        shapes=_band_and_zero("y", rules_of(manifest).margin),
        xaxis={"title": {"text": "Epochs of training"}, "type": "log", "tickvals": lengths},
        yaxis={"title": {"text": f"Gap to {reference_words(results)}, in points"}},
    )
