"""How often intervals from 5 folds of 300 images in 60 groups miss.

The truth is the mean score, on the rest of a large population, of the models of all the studies that are drawn from it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ablate.analysis.metrics import FACTS, all_scores, predictions_from
from ablate.analysis.stats.contrasts import Contrast
from ablate.analysis.stats.images import image_effects
from ablate.analysis.stats.samples import Sample
from ablate.analysis.stats.units import Units
from ablate.data.folds import stratified_folds
from ablate.store.predictions import Predictions, SplitLabels
from benchmarks.statistics.learners import Learner, fashion_mnist

GROUPS, VIEWS, FOLDS, SEEDS, HELD_OUT, ALPHA = 60, 5, 5, 3, 1000, 0.05
ARMS = (partial(Learner, "relu", 64), partial(Learner, "sign", 32))


@dataclass(frozen=True)
class Population:
    """A group is one of its images, seen several times with other noise."""

    images: np.ndarray
    labels: np.ndarray
    noise: float

    def views(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.images[rows] + self.noise * rng.standard_normal(self.images[rows].shape, np.float32)


def _clothes(*classes: int) -> Population:
    images, labels = fashion_mnist()
    rows = np.isin(labels, classes)
    return Population(images[rows], np.searchsorted(classes, labels[rows]), 0.1)


def _gaussians() -> Population:
    """A weak signal in many dimensions, where a model depends most on which images it was trained on."""
    rng = np.random.default_rng(0)
    labels = np.arange(20_000) % 2
    return Population((rng.normal(size=(len(labels), 30)) + 0.4 * labels[:, None]).astype(np.float32), labels, 0.3)


POPULATIONS: dict[str, Callable[[], Population]] = {
    "T-shirt or shirt": partial(_clothes, 0, 6),
    "Four kinds of top": partial(_clothes, 0, 2, 4, 6),
    "Simulated": _gaussians,
}


def _sample(metric: str, truths: dict[str, SplitLabels], seeds: list[list[Predictions]], scores: list) -> Sample:
    images = image_effects(metric, [truth.labels for truth in truths.values()], Units.of(truths), seeds)
    values = np.array([[each[metric] for each in folds] for folds in scores[: len(seeds)]])
    return Sample(tuple(values.mean(1)), find_images=lambda: images, fold_scores=tuple(values[0]))


def _uncorrected(sample: Sample) -> Sample:
    assert sample.images
    return replace(sample, find_images=partial(replace, sample.images, inflation=1.0))


def study(population: Population, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """[metrics, 5, 2]: intervals, in the order of the table. [metrics, arms]: one fold's model on held-out images."""
    rng, classes = np.random.default_rng(seed), population.labels.max() + 1
    drawn, held = np.split(rng.permutation(len(population.labels))[: GROUPS + HELD_OUT], [GROUPS])
    groups = np.arange(GROUPS).repeat(VIEWS)
    images, labels = population.views(drawn[groups], rng), population.labels[drawn[groups]]
    inside = stratified_folds(labels, groups, FOLDS, rng) == np.arange(FOLDS)[:, None]
    truths = {f"fold {fold}": SplitLabels(labels[rows], groups[rows]) for fold, rows in enumerate(inside)}
    unseen, held_scores, arms = population.views(held, rng), [], []
    for arm in ARMS:
        runs = []
        for learner in (arm(seed * SEEDS + n) for n in range(SEEDS)):
            features = learner.features(images)
            heads = [learner.head(features[~rows], labels[~rows], classes) for rows in inside]
            runs.append([predictions_from(labels[r], features[r] @ h) for r, h in zip(inside, heads, strict=True)])
        found = predictions_from(population.labels[held], learner.features(unseen) @ heads[seed % FOLDS])
        held_scores.append(all_scores(population.labels[held], found))
        scores = [[all_scores(labels[r], each) for r, each in zip(inside, run, strict=True)] for run in runs]
        arms.append((runs, scores))
    intervals = []
    for metric in FACTS:
        one, other = (_sample(metric, truths, runs, scores) for runs, scores in arms)
        single = _sample(metric, truths, arms[0][0][:1], arms[0][1])
        own = [each.interval(ALPHA) for each in (one, single, _uncorrected(one))]
        pairs = (one, other), (_uncorrected(one), _uncorrected(other))
        gap, plain_gap = (Contrast([(1, a), (-1, b)]).interval(ALPHA) for a, b in pairs)
        intervals.append([own[0], own[1], gap, own[2], plain_gap])
    return np.array(intervals), np.array([[each[metric] for each in held_scores] for metric in FACTS])


def misses(population: Population, studies: int) -> np.ndarray:
    """[metrics, 5]: the shares of intervals that miss."""
    intervals, scores = map(np.array, zip(*(study(population, seed) for seed in range(studies)), strict=True))
    one, other = scores.mean(0).T
    truths = np.stack([one, one, one - other, one, one - other], axis=1)
    return np.mean((truths < intervals[..., 0]) | (truths > intervals[..., 1]), axis=0)


def coverage(studies: int) -> Iterator[str]:
    yield "| Images | Metric | One arm | One seed | A gap | One arm, uncorrected | A gap, uncorrected |"
    yield "|---|---|" + "--:|" * 5
    for name, population in POPULATIONS.items():
        for metric, shares in zip(FACTS.values(), misses(population(), studies), strict=True):
            yield f"| {name} | {metric.title} | {' | '.join(f'{share:.1%}' for share in shares)} |"
