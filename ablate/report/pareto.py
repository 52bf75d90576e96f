"""Score against cost: one run's models with their front, or the fronts of several runs."""

import math
from collections.abc import Iterable
from itertools import cycle
from typing import Any

import plotly.graph_objects as go

from ablate.analysis.confirmation import confirmations
from ablate.analysis.costs import FLOPS, Cost, costs
from ablate.analysis.formatting import counted, percent, quantity, setting, short_names, with_interval
from ablate.analysis.front import Priced, front_by
from ablate.analysis.looks import rules_of
from ablate.analysis.metrics import Metric, guessing_score, metric_of
from ablate.analysis.results import Result, results_of
from ablate.errors import InputError
from ablate.registry import KINDS
from ablate.report import style
from ablate.store.folder import Snapshot

NEAR_GUESSING = 0.1  # from further above it, the line of guessing would only squash the points
CROWDED = 300  # models, above which those off the front are drawn small


def _hover(model: Result, cost: Cost, metric: Metric) -> str:
    record, names = model.record, short_names(list(model.factors))
    return style.plain(
        model.name + ("" if model.status == "complete" else f" ({model.status})"),
        f"{metric.title} {with_interval(model.score, *model.interval)}",
        f"{quantity(record.flops)} FLOPs, {quantity(record.params)} parameters",
        *([f"Latency {cost.text(cost.of(record))}"] if cost.is_latency else []),
        *(f"{names[key]}: {setting(value)}" for key, value in model.factors.items()),
    )


def _points(priced: Priced, cost: Cost, metric: Metric) -> dict[str, Any]:
    return {
        "x": [price for price, _ in priced],
        "y": [model.score for _, model in priced],
        "hovertext": [_hover(model, cost, metric) for _, model in priced],
        "hoverinfo": "text",
    }


def _legend_entry(name: str, colour: str, symbol: str) -> dict[str, Any]:
    marker = {"color": colour, "symbol": symbol, "size": 10}
    return {"x": [None], "y": [None], "mode": "markers", "name": style.plain(name), "marker": marker}


def _layout(cost: Cost, metric: Metric, prices: list[float]) -> dict[str, Any]:
    # Arms often have one cost, and the axis would then zoom in on rounding errors.
    span = {"include": [min(prices) / 1.1, max(prices) * 1.1]} if prices else {}
    ticks = {"tickformat": "~r" if cost.is_latency else "~s", "nticks": 6, "autorangeoptions": span}
    return {"xaxis": {"type": "log", "title": {"text": cost.title}, **ticks}, "yaxis": style.score_axis(metric)}


def _confirmed(snapshot: Snapshot, priced: Priced) -> list[dict[str, Any]]:
    fresh, alpha = confirmations(snapshot), rules_of(snapshot.manifest).alpha
    shown = [(price, m, found.validation) for price, m in priced if (found := fresh.get(m.record.key))]
    if not (shown := [(price, model, sample) for price, model, sample in shown if sample.n]):
        return []
    means = [sample.mean for *_, sample in shown]
    trace = {
        "name": "mean on fresh seeds",
        "x": [price for price, *_ in shown],
        "y": means,
        "customdata": [model.id for _, model, _ in shown],
        "error_y": style.error_bars(means, [sample.interval(alpha) for *_, sample in shown], style.GREY),
        "mode": "markers",
        "marker": {"symbol": "line-ew-open", "size": 14, "color": style.INK, "line": {"width": 2}},
        "hovertext": [
            style.plain(f"{m.name} on {counted(s.n, 'fresh seed')}", with_interval(s.mean, *s.interval(alpha)))
            for _, m, s in shown
        ],
        "hoverinfo": "text",
    }
    return [trace]


def _built_in(traits: Iterable[str]) -> list[tuple[str, str]]:
    return [
        (kind, name) for kind in sorted(set(traits) & KINDS.keys()) for name, e in KINDS[kind].items() if e.built_in
    ]


def pareto_figure(snapshot: Snapshot, cost: Cost = FLOPS) -> go.Figure:
    models, metric = results_of(snapshot), metric_of(snapshot.manifest)
    priced = [(price, m) for m in models if not math.isnan(m.score) and (price := cost.of(m.record)) is not None]
    front = front_by(cost, models)
    on_front, small = {model.id for _, model in front}, 5 if len(priced) > CROWDED else 9
    # A model's first trait is its colour, and its second its symbol.
    kinds = {model.id: [*model.record.traits.items(), ("", "")][:2] for _, model in priced}
    colours, symbols = (
        style.assign((kind[at] for kind in kinds.values()), _built_in(kind[at][0] for kind in kinds.values()), looks)
        for at, looks in enumerate((style.PALETTE, style.SYMBOLS))
    )

    staircase = _points(front, cost, metric) | {"name": "front", "mode": "lines", "hoverinfo": "skip"}
    staircase["line"] = {"shape": "hv", "color": style.INK, "width": 1.5}
    traces = [staircase, *_confirmed(snapshot, priced)]
    for (trait, name), colour in colours.items():
        group = [(price, model) for price, model in priced if kinds[model.id][0] == (trait, name)]
        members = [model for _, model in group]
        marker = {
            "color": colour,
            "symbol": [symbols[kinds[m.id][1]] + ("" if m.status == "complete" else "-open") for m in members],
            "size": [13 if m.id in on_front else small for m in members],
            "opacity": [1 if m.id in on_front or m.status != "complete" else 0.6 for m in members],
            "line": {
                "color": style.INK,
                "width": [1.2 * (m.id in on_front or m.status != "complete") for m in members],
            },
        }
        trace = _points(group, cost, metric) | {
            "mode": "markers",
            "marker": marker,
            "customdata": [m.id for m in members],
        }
        if any(not math.isnan(m.interval[1]) for m in members):
            trace["error_y"] = style.error_bars([m.score for m in members], [m.interval for m in members], colour)
        together = {"legendgroup": style.plain(name)}
        traces.append(trace | together | {"name": style.plain(name), "showlegend": False})
        traces.append(_legend_entry(name, colour, "circle") | together)
    traces += [
        _legend_entry(f"{trait}: {name}", style.GREY, symbol) for (trait, name), symbol in symbols.items() if trait
    ]
    if any(model.status != "complete" for _, model in priced):
        label = "stopped early" if snapshot.manifest.kind == "search" else "not all seeds complete"
        traces.append(_legend_entry(label, style.GREY, "circle-open"))
    figure = style.figure(traces, 480, showlegend=bool(priced), **_layout(cost, metric, [price for price, _ in priced]))
    guess, scores = guessing_score(snapshot.manifest), [model.score for _, model in priced]
    if guess is not None and scores and min(scores) - guess < max(NEAR_GUESSING, max(scores) - min(scores)):
        words = {"text": f"guessing, {percent(guess)}", "textposition": "start", "font": {"size": 11}}
        figure.add_hline(guess, line={"color": style.GREY, "width": 1, "dash": "dot"}, label=words)
    if not priced:
        figure.add_annotation(text="No model has a result to show.", showarrow=False, xref="paper", yref="paper")
        figure.update_xaxes(visible=False).update_yaxes(visible=False).update_layout(height=120)
    return figure


def overlay_figure(runs: dict[str, Snapshot], cost_name: str = FLOPS.name) -> go.Figure:
    """The fronts of runs on the same data, by a cost that all of them have."""
    first = next(iter(runs))
    metric = metric_of(runs[first].manifest)
    traces: list[dict[str, Any]] = []
    for (name, snapshot), colour, symbol in zip(runs.items(), cycle(style.PALETTE), cycle(style.SYMBOLS)):
        if snapshot.manifest.data.fingerprint != runs[first].manifest.data.fingerprint:
            raise InputError(f"{first} and {name} used different data, so their fronts cannot be compared.")
        if snapshot.manifest.metric != metric.name:
            raise InputError(f"{first} and {name} have different metrics, so their fronts cannot be compared.")
        if not (cost := next((cost for cost in costs(snapshot) if cost.name == cost_name), None)):
            raise InputError(f"{name} has no measurement of: {cost_name}.")
        look = {"line": {"shape": "hv", "color": colour}, "marker": {"symbol": symbol, "size": 10}}
        points = _points(front_by(cost, results_of(snapshot)), cost, metric)
        traces.append(points | look | {"name": style.plain(name), "mode": "lines+markers"})
        layout = _layout(cost, metric, [price for trace in traces for price in trace["x"]])
    return style.figure(traces, 480, showlegend=True, **layout)
