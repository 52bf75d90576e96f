"""What a plot of score against cost shows, for the page and the paper alike: one run's models, or several fronts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, pairwise

import numpy as np

from ablate.analysis.conditions import Namer, manifests_by_dataset
from ablate.analysis.costs import Cost, cost_named, costs
from ablate.analysis.front import front_by
from ablate.analysis.metrics import Metric, guessing_score, metric_of
from ablate.analysis.results import Result, confirmations, results_of
from ablate.analysis.stats.samples import Sample
from ablate.errors import InputError
from ablate.report.figures.labels import LabelOffset, place_labels
from ablate.report.figures.markers import Marker, markers
from ablate.report.figures.style import GREY, INK, PALETTE, SYMBOLS
from ablate.store.folder import Snapshot

NEAR_GUESSING = 0.1  # from further above it, the line of guessing would only squash the points
CROWDED = 300  # models, above which those off the front are drawn small
OPEN = "-open"


@dataclass(frozen=True)
class PlottedModel:
    run: str
    model: Result
    price: float
    on_front: bool
    marker: Marker
    label: str  # beside it; most have none
    fresh: Sample | None = None  # its scores in `ablate confirm`
    dataset: str = ""  # its name, in a run of several

    @property
    def xy(self) -> tuple[float, float]:
        return self.price, self.model.score

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.model.interval[0])

    @property
    def is_hollow(self) -> bool:
        return self.model.status != "complete"


@dataclass(frozen=True)
class Scatter:
    cost: Cost
    metric: Metric
    points: list[PlottedModel]
    legend: list[tuple[str, Marker]]
    line_colours: dict[str, str]  # of each run's front
    guess: float | None = None  # the score of guessing, where it is near enough to show

    @property
    def is_overlay(self) -> bool:
        return len(self.line_colours) > 1

    def of_run(self, run: str) -> str:
        """To follow a name, where there are several runs to tell apart."""
        return f" of {run}" if self.is_overlay else ""

    def front(self, run: str) -> list[PlottedModel]:
        return sorted((p for p in self.points if p.on_front and p.run == run), key=lambda point: point.price)

    @property
    def fronts(self) -> list[tuple[str, list[PlottedModel]]]:
        """Each with the colour of its line. Every data set has a front of its own."""
        found = []
        for run, colour in self.line_colours.items():
            front = self.front(run)
            for dataset in dict.fromkeys(point.dataset for point in front):
                own = [point for point in front if point.dataset == dataset]
                found.append((own[0].marker.colour if dataset else colour, own))
        return found

    @property
    def labelled(self) -> list[PlottedModel]:
        """Those on a front first, as the last may find no room."""
        return sorted((p for p in self.points if p.label), key=lambda p: (not p.on_front, -p.model.score))

    @cached_property
    def limits(self) -> np.ndarray:
        """The lower left and upper right corners, as (log10 of cost, score)."""
        prices = np.log10([point.price for point in self.points])
        scores = [s for p in self.points for s in (p.model.score, *p.model.interval)] + [self.guess or math.nan]
        scores += [s for p in self.points if p.fresh for s in (p.fresh.mean, *p.fresh.interval(p.model.alpha))]
        corners = np.array([[prices.min(), np.nanmin(scores)], [prices.max(), np.nanmax(scores)]])
        # Arms often have one cost, and the axis would then zoom in on rounding errors.
        margin = np.maximum(0.08 * (corners[1] - corners[0]), [0.05, 0.002])
        return corners + np.outer([-1, 1], margin)

    def place_labels(self, sizes: np.ndarray, plot: tuple[float, float], radius: float) -> list[LabelOffset | None]:
        """For each of `labelled`, on a plot of this width and height."""
        lines = [((p.price, p.model.interval[0]), (p.price, p.model.interval[1])) for p in self.points]
        for _, front in self.fronts:
            for a, b in pairwise(point.xy for point in front):
                lines += [(a, (b[0], a[1])), ((b[0], a[1]), b)]
        ends = self._on(plot, [end for line in lines if not math.isnan(line[0][1]) for end in line]).reshape(-1, 2, 2)
        along = [np.linspace(a, b, 2 + int(math.dist(a, b) / (2 * radius))) for a, b in ends]
        # Bars at one cost lie on each other, and should count once.
        along = [np.unique((np.vstack(along) / radius).round(), axis=0) * radius] if along else []
        others = self._on(plot, [p.xy for p in self.points if not p.label])
        anchors = self._on(plot, [point.xy for point in self.labelled])
        return place_labels(anchors, sizes.reshape(-1, 2), np.vstack([others, *along]), plot, radius)

    def _on(self, plot: tuple[float, float], values: list[tuple[float, float]]) -> np.ndarray:
        points, (low, high) = np.array([(math.log10(x), y) for x, y in values]).reshape(-1, 2), self.limits
        return (points - low) / (high - low) * plot


def pause_of(model: Result) -> str:
    """To follow its status."""
    record = model.record
    return f" after epoch {len(record.curve)} of {record.train['epochs']}" if model.status == "paused" else ""


def _label(snapshot: Snapshot, model: Result, on_front: bool) -> str:
    if snapshot.manifest.kind == "ablation":
        return model.name
    return str(model.id) if on_front else ""


def _by_dataset(namer: Namer, models: list[Result]) -> tuple[list[Marker], list[tuple[str, Marker]]]:
    """Colour goes to the data set, so that scores on two never pass for rivals, and symbol to the named arm."""
    names = namer.datasets()
    colours = dict(zip(names, cycle(PALETTE)))
    symbols = dict(zip(dict.fromkeys(map(namer.variant, namer.arms.values())), cycle(SYMBOLS)))
    legend = [(name, Marker(colours[dataset], SYMBOLS[0], name)) for dataset, name in names.items()]
    legend += [(variant, Marker(GREY, symbol)) for variant, symbol in symbols.items()]
    arms = [namer.arms[model.record.arm or ""] for model in models]
    return [Marker(colours[a.dataset], symbols[namer.variant(a)], names[a.dataset]) for a in arms], legend


def _one_run(run: str, snapshot: Snapshot, cost: Cost) -> Scatter:
    models, fresh = results_of(snapshot), confirmations(snapshot)
    front = {model.id for _, model in front_by(cost, models)}
    shown = [model for model in models if not math.isnan(model.score) and cost.of(model.record)]
    datasets = (namer := Namer(snapshot.manifest)).datasets()
    model_markers, legend = _by_dataset(namer, shown) if len(datasets) > 1 else markers(shown)
    points = []
    for model, marker in zip(shown, model_markers, strict=True):
        found, on_front = fresh.get(model.record.key), model.id in front
        sample = found.validation if found and found.validation.n else None
        price, dataset = cost.of(model.record) or 0, datasets.get(model.record.dataset, "")
        label = "" if dataset else _label(snapshot, model, on_front)  # or the legend names it
        points.append(PlottedModel(run, model, price, on_front, marker, label, sample, dataset))
    if any(point.is_hollow for point in points):
        early = "paused or stopped early" if any(m.status == "paused" for m in shown) else "stopped early"
        label = early if snapshot.manifest.kind == "search" else "not all seeds complete"
        legend.append((label, Marker(GREY, SYMBOLS[0] + OPEN)))
    guess, scores = guessing_score(snapshot.manifest) if len(datasets) == 1 else None, [m.score for m in shown]
    is_near = guess is not None and scores and min(scores) - guess < max(NEAR_GUESSING, max(scores) - min(scores))
    return Scatter(cost, metric_of(snapshot.manifest), points, legend, {run: INK}, guess if is_near else None)


def why_not_overlaid(runs: Mapping[str, Snapshot], run: str, cost: Cost) -> str | None:
    """On the first of `runs`."""
    first, manifest = next((name, snapshot.manifest) for name, snapshot in runs.items())
    snapshot = runs[run]
    for name in (first, run):
        if len(manifests_by_dataset(runs[name].manifest)) > 1:
            return f"{name} has several data sets, each with its own front, so it can only be drawn alone."
    if snapshot.manifest.data.fingerprint != manifest.data.fingerprint:
        how = "other images, splits or settings under `data`"
        return f"{first} and {run} used different data ({how}), so their fronts cannot be compared."
    if snapshot.manifest.metric != manifest.metric:
        return f"{first} and {run} have different metrics, so their fronts cannot be compared."
    if all(each.key != cost.key for each in costs(snapshot)):
        return f"{run} has no measurement of: {cost.name}."
    return None


def _fronts(runs: Mapping[str, Snapshot], cost: Cost) -> Scatter:
    manifest, points, legend = next(iter(runs.values())).manifest, [], []
    for (run, snapshot), colour, symbol in zip(runs.items(), cycle(PALETTE), cycle(SYMBOLS)):
        if reason := why_not_overlaid(runs, run, cost):
            raise InputError(reason)
        own = cost_named(snapshot, cost.key)
        marker, models = Marker(colour, symbol, run), results_of(snapshot)
        front = {model.id for _, model in front_by(own, models)}
        # All of an ablation's arms, since baselines are there to be seen beside a front.
        arms = snapshot.manifest.kind == "ablation"
        points += [
            PlottedModel(run, model, price, model.id in front, marker, _label(snapshot, model, True))
            for model in models
            if (model.id in front or (arms and model.status == "complete")) and (price := own.of(model.record))
        ]
        legend.append((run, marker))
    return Scatter(cost, metric_of(manifest), points, legend, {run: marker.colour for run, marker in legend})


def scatter_of(runs: Mapping[str, Snapshot], cost: str | None = None) -> Scatter:
    """Several runs must have the same data and metric, and the same measurement if the cost is a latency."""
    run, snapshot = next(iter(runs.items()))
    found = cost_named(snapshot, cost)
    return _one_run(run, snapshot, found) if len(runs) == 1 else _fronts(runs, found)
