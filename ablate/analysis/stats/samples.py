"""One model's scores over seeds, and what the images that it was scored on add to their uncertainty."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from statistics import fmean

import numpy as np
from scipy.special import stdtrit

from ablate.analysis.metrics import FACTS
from ablate.formatting import with_interval
from ablate.registry import METRICS
from ablate.store.folder import Snapshot
from ablate.store.predictions import PredictionFiles, RecordedPredictions
from ablate.store.records import TrialRecord


@dataclass(frozen=True, eq=False)
class ImageEffects:
    """A unit is an image, or a group of images that are alike."""

    effects: np.ndarray  # per unit: how far it moves the mean over seeds. They sum to 0.
    noise: float  # the part of the variance between seeds that comes from their differing on single units
    step: float  # how far one image can move a score
    images: int
    groups: int | None = None

    @classmethod
    def of(cls, seeds: Iterable[np.ndarray], groups: np.ndarray | None, heaviest: float = 0.0) -> "ImageEffects":
        """Each seed has one value per image, whose mean is its score. `heaviest` is the largest weight of an image."""
        count, total, squares = 0, np.zeros(1), 0.0
        units = None if groups is None else np.unique(groups, return_inverse=True)[1]
        for values in seeds:
            effects = (values - values.mean(dtype=float)) / len(values)
            effects = effects if units is None else np.bincount(units, effects)
            count, total, squares = count + 1, total + effects, squares + float(effects @ effects)
        noise = max(squares - float(total @ total) / count, 0) / max(count - 1, 1)
        step = max(1 / len(values), heaviest)
        return cls(total / count, noise, step, len(values), None if units is None else len(total))


@dataclass(frozen=True, eq=False)
class Sample:
    """The scores of the complete seeds, and a count of the others."""

    values: tuple[float, ...]
    diverged: int = 0
    unfinished: int = 0  # asked for, and neither complete nor diverged
    failed: int = 0  # of the unfinished
    name: str = ""
    find_images: Callable[[], ImageEffects | None] = lambda: None  # it reads files, so it is called only on demand
    looks: tuple[tuple[int, int | None], ...] = ()  # at each earlier look of the run: its seeds, or 0, and `max_seeds`

    @property
    def n(self) -> int:
        return len(self.values)

    @property
    def waiting(self) -> int:
        return self.unfinished - self.failed

    @property
    def seeds_text(self) -> str:
        others = {"diverged": self.diverged, "failed": self.failed, "unfinished": self.waiting}
        return str(self.n) + "".join(f" + {count} {what}" for what, count in others.items() if count)

    @cached_property
    def mean(self) -> float:
        return fmean(self.values) if self.values else math.nan

    @cached_property
    def std(self) -> float:
        return float(np.std(self.values, ddof=1)) if self.n > 1 else math.nan

    @cached_property
    def images(self) -> ImageEffects | None:
        found = self.find_images() if self.n else None
        return found if found and len(found.effects) > 1 else None

    def interval(self, alpha: float) -> tuple[float, float]:
        """For the mean, over seeds and, where there are predictions, images."""
        if self.n < 2:
            return math.nan, math.nan
        seeds = self.std**2 / self.n, self.n - 1.0
        if self.images:
            return _wilson(self.mean, [seeds, between_images([(1, self.images)])], self.images.step, alpha / 2)
        half = float(stdtrit(self.n - 1, 1 - alpha / 2)) * math.sqrt(seeds[0])
        return max(self.mean - half, 0), min(self.mean + half, 1)

    def mean_text(self, alpha: float) -> str:
        return with_interval(self.mean, *self.interval(alpha))

    def beats(self, score: float, alpha: float) -> bool:
        """Whether every seed does, or else their mean, by a one-sided test."""
        worst = min(self.values)
        if self.images:
            worst = _wilson(worst, [between_images([(1, self.images)])], self.images.step, alpha)[0]
        return worst > score or self.interval(2 * alpha)[0] > score


def _wilson(mean: float, parts: Collection[tuple[float, float]], step: float, tail: float) -> tuple[float, float]:
    """Wilson's interval, for as many independent images as would give this variance. It stays within 0 and 1."""
    (variance, freedom), rate = pooled(parts), min(max(mean, step), 1 - step)
    pull = float(stdtrit(freedom, 1 - tail)) ** 2 * variance / (rate * (1 - rate) or 0.25)
    half = math.sqrt(pull * max(mean * (1 - mean), 0) + pull**2 / 4)
    return max((mean + pull / 2 - half) / (1 + pull), 0), min((mean + pull / 2 + half) / (1 + pull), 1)


def between_images(terms: Collection[tuple[float, ImageEffects]]) -> tuple[float, float]:
    """The variance of a weighted sum of arms from one split to another, and its degrees of freedom."""
    effects = np.sum([weight * images.effects for weight, images in terms], axis=0)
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


@lru_cache(maxsize=128)
def _image_effects(files: PredictionFiles, trials: tuple[RecordedPredictions, ...], metric: str) -> ImageEffects | None:
    truth, found = files.labels(trials[0].fingerprint), list(map(files.of, trials))
    if not truth or not all(each and len(each.predicted) == len(truth.labels) for each in found):
        return None
    counts = np.unique(truth.labels, return_counts=True)[1]
    heaviest = 1 / (len(counts) * counts.min()) if FACTS[metric].by_class else 0.0
    return ImageEffects.of((METRICS[metric](truth.labels, each) for each in found), truth.groups, heaviest)


def sample_of(
    snapshot: Snapshot, records: list[TrialRecord], name: str = "", asked: Iterable[int] = (), split: str = "val"
) -> Sample:
    """Of trials that differ in seed alone. A seed that is `asked` for and has no record is unfinished."""
    manifest, on_test = snapshot.manifest, split == "test"
    scored = {r.trial: r.test_scores if on_test else r.scores for r in records if r.status == "complete"}
    values = {trial: scores[manifest.metric] for trial, scores in scored.items() if manifest.metric in scores}
    diverged, failed = (sum(record.status == status for record in records) for status in ("diverged", "failed"))
    unfinished = len(records) - len(scored) - diverged + len(set(asked) - {record.seed for record in records})
    fingerprint = manifest.test_fingerprint if on_test else manifest.data.fingerprint
    key = records[0].key if records else ""
    test = fingerprint if on_test else None
    looks = tuple((look.seeds.get(key, 0), look.max_seeds) for look in manifest.looks if look.test_fingerprint == test)
    sample = partial(Sample, tuple(values.values()), diverged, unfinished, failed, name, looks=looks)
    if not (snapshot.predictions and fingerprint):
        return sample()
    expected = tuple(RecordedPredictions.of(record, split, fingerprint) for record in records if record.trial in values)
    return sample(partial(_image_effects, snapshot.predictions, expected, manifest.metric))
