"""What the images that models were scored on add to the uncertainty of their scores. See docs/statistics.md."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ablate.analysis.metrics import FACTS
from ablate.analysis.stats.units import Units, independent_blocks
from ablate.registry import METRICS
from ablate.store.predictions import Predictions


def fold_inflation(folds: int) -> float:
    """Folds share training data, which multiplies the variance of their mean by this (Nadeau and Bengio, 2003)."""
    return 1 + folds / (folds - 1) if folds > 1 else 1.0


@dataclass(frozen=True, eq=False)
class ImageEffects:
    """A unit is an image, or a group of images that are alike."""

    effects: np.ndarray  # per unit: how far it moves the mean over seeds. They sum to 0.
    noise: float  # the part of the variance between seeds that comes from their differing on single units
    step: float  # how far one image can move a score
    images: int
    groups: int | None = None
    inflation: float = 1.0  # of the effects' variance, for folds
    units: Units | None = None  # None where all that are compared have the same ones, in one order

    @classmethod
    def of(
        cls, seeds: Iterable[np.ndarray], groups: np.ndarray | None, heaviest: float = 0.0, folds: Sequence[int] = ()
    ) -> "ImageEffects":
        """Each seed has one value per image, whose mean is its score. `heaviest` is the largest weight of an image.

        With the sizes of `folds`, the values come fold by fold, and the score is the mean of the folds' means.
        """
        count, total, squares = 0, np.zeros(1), 0.0
        units = None if groups is None else np.unique(groups, return_inverse=True)[1]
        sizes = len(folds) * np.repeat(folds, folds) if len(folds) > 1 else None
        for values in seeds:
            if sizes is None:
                effects = (values - values.mean(dtype=float)) / len(values)
            else:  # from the mean of all folds, so that what sets the folds apart counts too
                effects = (values - (values / sizes).sum()) / sizes
            effects = effects if units is None else np.bincount(units, effects)
            count, total, squares = count + 1, total + effects, squares + float(effects @ effects)
        noise = max(squares - float(total @ total) / count, 0) / max(count - 1, 1)
        step, grouped = max(1 / len(values), heaviest), None if units is None else len(total)
        return cls(total / count, noise, step, len(values), grouped, fold_inflation(len(folds)))


def largest_weight(metric: str, labels: np.ndarray) -> float:
    """Of one image in the score, if the metric weights them by class."""
    counts = np.unique(labels, return_counts=True)[1]
    return 1 / (len(counts) * counts.min()) if FACTS[metric].by_class else 0.0


def image_effects(
    metric: str, labels: Sequence[np.ndarray], units: Units, seeds: Iterable[Sequence[Predictions]]
) -> ImageEffects:
    """Each seed has the predictions of each fold's model. `labels` are each fold's, or the one split's of all."""

    def values(folds: Sequence[Predictions]) -> np.ndarray:
        if len(labels) == 1:
            return np.mean([METRICS[metric](labels[0], each) for each in folds], axis=0)
        return np.concatenate([METRICS[metric](own, each) for own, each in zip(labels, folds, strict=True)])

    heaviest = max(largest_weight(metric, own) for own in labels) / len(labels)
    return replace(ImageEffects.of(map(values, seeds), units.groups, heaviest, list(map(len, labels))), units=units)


Terms = Collection[tuple[float, ImageEffects]]


def between_images(terms: Terms) -> tuple[float, float]:
    """The variance of a weighted sum of arms from one draw of the images to another, and its degrees of freedom."""
    if len(splits := tuple(dict.fromkeys(images.units for _, images in terms if images.units))) < 2:
        return _between_units(terms, np.sum([_weighted(weight, images) for weight, images in terms], axis=0))
    parts = []
    for block in independent_blocks(splits):
        inside = [(weight, images, block[images.units]) for weight, images in terms if images.units in block]
        count = max(2, *(int(numbers.max()) + 1 for numbers in block.values()))  # groups that cross can link all
        effects = [np.bincount(numbers, _weighted(weight, images), count) for weight, images, numbers in inside]
        parts.append(_between_units([(weight, images) for weight, images, _ in inside], np.sum(effects, axis=0)))
    return pooled(parts)


def _weighted(weight: float, images: ImageEffects) -> np.ndarray:
    return weight * math.sqrt(images.inflation) * images.effects


def _between_units(terms: Terms, effects: np.ndarray) -> tuple[float, float]:
    """`effects` are those of the terms' sum."""
    units, weights = len(effects), sum(weight**2 for weight, _ in terms) / min(len(terms), 2)
    squares = effects**2 * units / (units - 1)
    if squares.max() < 1e-24:  # no unit tells them apart, which the next one still may
        return weights * max(1 / units, *(images.step for _, images in terms)) ** 2, units - 1.0
    # Where a few units make up most of the variance, it is known only as well as those few tell.
    freedom = min(2 * squares.sum() ** 2 / (units * squares.var() or 1e-300), units - 1)
    # One more unit like the most telling, so that having seen few such is not taken for certainty.
    unseen = max(squares.max(), weights * max(images.step for _, images in terms) ** 2)
    return pooled([(float(squares.sum()), float(freedom)), (float(unseen), units - 1.0)])


def pooled(parts: Collection[tuple[float, float]]) -> tuple[float, float]:
    """A sum of variances and Satterthwaite's degrees of freedom, from each part's."""
    variance = sum(part for part, _ in parts)
    return variance, variance**2 / (sum(part**2 / freedom for part, freedom in parts) or math.inf)
