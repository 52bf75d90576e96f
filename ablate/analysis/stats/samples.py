"""One model's scores over seeds, with their interval."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from statistics import fmean

import numpy as np
from scipy.special import stdtrit

from ablate.analysis.stats.images import ImageEffects, between_images, fold_inflation, image_effects, pooled
from ablate.analysis.stats.looks import seeds_at_looks
from ablate.analysis.stats.units import Units
from ablate.formatting import with_interval
from ablate.store.folder import Snapshot
from ablate.store.predictions import PredictionFiles, RecordedPredictions, other_test_split
from ablate.store.records import Scores, TrialRecord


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
    seeds: tuple[int, ...] = ()  # those of the values; by default 0, 1 and so on
    fold_scores: tuple[float, ...] = ()  # of the first seed, on validation with `data.folds`

    @property
    def n(self) -> int:
        return len(self.values)

    @property
    def total(self) -> int:
        return self.n + self.diverged + self.unfinished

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

    @property
    def by_seed(self) -> dict[int, float]:
        return dict(zip(self.seeds or range(self.n), self.values, strict=True))

    def _between_runs(self) -> tuple[float, float]:
        """One seed's folds are runs too: their luck is the part of their spread that the images do not explain."""
        if self.n > 1:
            return self.std**2 / self.n, self.n - 1.0
        folds, explained = len(self.fold_scores), between_images([(1, self.images)])[0] if self.images else 0
        return max(float(np.var(self.fold_scores, ddof=1)) / folds * fold_inflation(folds) - explained, 0), folds - 1.0

    def interval(self, alpha: float) -> tuple[float, float]:
        """For the mean, over seeds and, where there are predictions, images."""
        if self.n < 2 and not self.fold_scores:
            return math.nan, math.nan
        seeds = self._between_runs()
        if self.images:
            return _wilson(self.mean, [seeds, between_images([(1, self.images)])], self.images.step, alpha / 2)
        half = float(stdtrit(seeds[1], 1 - alpha / 2)) * math.sqrt(seeds[0])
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


@lru_cache(maxsize=64)
def _units(files: PredictionFiles, fingerprints: tuple[str, ...]) -> Units:
    return Units.of({fingerprint: truth for fingerprint in fingerprints if (truth := files.labels(fingerprint))})


@lru_cache(maxsize=512)
def _image_effects(
    files: PredictionFiles, seeds: tuple[tuple[RecordedPredictions, ...], ...], metric: str
) -> ImageEffects | None:
    """Each seed has one entry for each of its folds."""
    fingerprints = tuple(dict.fromkeys(expected.fingerprint for expected in seeds[0]))
    labels = {fingerprint: truth.labels for fingerprint in fingerprints if (truth := files.labels(fingerprint))}
    found = []
    for folds in seeds:
        read = [(each, labels.get(expected.fingerprint, ())) for expected in folds if (each := files.of(expected))]
        if len(read) < len(folds) or any(len(each.predicted) != len(own) for each, own in read):
            return None
        found.append([each for each, _ in read])
    return image_effects(metric, list(labels.values()), _units(files, fingerprints), found)


def sample_of(
    snapshot: Snapshot,
    records: list[TrialRecord],
    name: str = "",
    asked: Iterable[int] = (),
    split: str = "val",
    other_test: str | None = None,
) -> Sample:
    """Of trials that differ in seed alone. A seed that is `asked` for and has no record is unfinished.

    With `other_test`, the split `test` is that one of `data.tests`.
    """
    manifest, on_test = snapshot.manifest.on(records[0].dataset if records else None), split == "test"
    test = manifest.other_tests.get(other_test) if other_test else manifest.test_fingerprint

    def scores(record: TrialRecord) -> Scores:
        if other_test:
            return record.other_test_scores.get(test or "", {})
        return record.test_scores if on_test else record.scores

    def expected(part: TrialRecord) -> RecordedPredictions:
        if not on_test:
            return RecordedPredictions.of(part, split, manifest.data.val_fingerprint(part.fold))
        return RecordedPredictions.of(part, other_test_split(test or "") if other_test else split, test or "")

    complete = [record for record in records if record.status == "complete"]
    scored = [record for record in complete if manifest.metric in scores(record)]
    diverged, failed = (sum(record.status == status for record in records) for status in ("diverged", "failed"))
    ended = len(scored if other_test and test else complete) + diverged  # a test set can be added later
    unfinished = len(records) - ended + len(set(asked) - {record.seed for record in records})
    sample = partial(
        Sample,
        tuple(scores(record)[manifest.metric] for record in scored),
        diverged,
        unfinished,
        failed,
        name,
        looks=seeds_at_looks(manifest, records[0].key if records else "", (test or "") if on_test else None),
        seeds=tuple(record.seed for record in scored),
        fold_scores=tuple(fold.scores[manifest.metric] for r in scored[:1] for fold in r.folds if not on_test),
    )
    if not snapshot.predictions or (on_test and not test):
        return sample()
    files = snapshot.predictions
    return sample(lambda: _image_effects(files, tuple(tuple(map(expected, r.parts)) for r in scored), manifest.metric))
