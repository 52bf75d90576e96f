"""A weighted sum of arms' means, and its variance over seeds and images. See docs/statistics.md."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, stdtr, stdtrit

from ablate.analysis.stats.images import between_images, pooled
from ablate.analysis.stats.samples import Sample

Terms = Sequence[tuple[float, Sample]]


@dataclass(frozen=True)
class Spread:
    """What one side's seeds add to a contrast."""

    variance: float  # of one seed
    seeds: int
    noise: float  # the part of it that comes from their differing on single images


def _over_seeds(terms: Terms) -> float:
    """The variance of one seed's weighted sum. A model with more seeds than the others adds less to it."""
    if len(terms) == 1:
        return (terms[0][0] * terms[0][1].std) ** 2
    effects: dict[int, float] = defaultdict(float)
    for weight, sample in terms:
        for seed, value in sample.by_seed.items():
            effects[seed] += weight * (value - sample.mean) / math.sqrt(sample.n * (sample.n - 1))
    return sum(effect**2 for effect in effects.values()) * min(sample.n for _, sample in terms)


class Contrast:
    def __init__(self, terms: Terms, sides: Sequence[int] = ()) -> None:
        """Weights and arms: [(1, arm), (-1, baseline)] is a plain difference.

        Terms with the same number in `sides`, such as one arm in several conditions, share the luck of each seed, so
        they are summed seed by seed. By default each term is a side of its own.
        """
        self._sides: dict[int, list[tuple[float, Sample]]] = defaultdict(list)
        for side, term in zip(sides or range(len(terms)), terms, strict=True):
            self._sides[side].append(term)
        self.terms, self.samples = terms, [sample for _, sample in terms]
        self.difference = sum(weight * sample.mean for weight, sample in terms)
        self.seeds = min(sample.n for sample in self.samples)

    @cached_property
    def images(self) -> int:
        """How many the variance covers: none, unless every trial has its predictions."""
        return min(sample.images.images if sample.images else 0 for sample in self.samples)

    @property
    def groups(self) -> int | None:
        """How many groups those images come in, if they are grouped."""
        return images.groups if self.images and (images := self.samples[0].images) else None

    @cached_property
    def earlier_looks(self) -> dict[tuple[int, ...], int | None]:
        """Its arms' seeds at each earlier look that could test it, and the `max_seeds` when it first had those."""
        looks: dict[tuple[int, ...], int | None] = {}
        for look in zip(*(sample.looks for sample in self.samples), strict=True):
            if min(seeds := tuple(count for count, _ in look)) >= 2:
                looks.setdefault(seeds, look[0][1])
        return looks

    @cached_property
    def _between_images(self) -> tuple[float, float]:
        return between_images([(weight, sample.images) for weight, sample in self.terms if sample.images])

    @cached_property
    def _spreads(self) -> list[Spread]:
        return [
            Spread(_over_seeds(side), min(s.n for _, s in side), sum(w**2 * self._noise(s) for w, s in side))
            for side in self._sides.values()
        ]

    @property
    def _between_seeds(self) -> list[tuple[float, float]]:
        return [(spread.variance / spread.seeds, spread.seeds - 1.0) for spread in self._spreads]

    def variance(self) -> tuple[float, float]:
        """With its degrees of freedom. Every arm needs two seeds."""
        return pooled([*self._between_seeds, self._between_images] if self.images else self._between_seeds)

    def tail(self, distance: float, most_freedom: float) -> float:
        """The chance that luck raises the difference by more than this."""
        variance, freedom = self.variance()
        return float(stdtr(min(freedom, most_freedom), -distance / math.sqrt(variance)))

    def interval(self, alpha: float) -> tuple[float, float]:
        """Welch's, within what scores from 0 to 1 allow. Every arm needs two seeds."""
        variance, freedom = self.variance()
        half = float(stdtrit(freedom, 1 - alpha / 2)) * math.sqrt(variance) if variance else 0.0
        widest = sum(abs(weight) for weight, _ in self.terms) / 2
        return max(self.difference - half, -widest), min(self.difference + half, widest)

    def _noise(self, sample: Sample) -> float:
        return sample.images.noise if self.images and sample.images else 0.0

    def _images_part(self, seeds: int) -> tuple[float, float]:
        """The images' variance with so many seeds an arm. It holds their noise on single images, which fades."""
        if not self.images:
            return 0.0, 1.0
        between, freedom = self._between_images
        noises = [(weight**2 * s.images.noise * s.images.inflation, s.n) for weight, s in self.terms if s.images]
        now, then = (sum(noise / max(count, n) for noise, n in noises) for count in (0, seeds))
        return max(between - now, 0) + then, freedom

    def projected(self, seeds: int, scale: float = 1.0) -> tuple[float, float]:
        """As `variance`, with so many seeds an arm and `scale` times the images, if the spreads seen are true."""
        parts = []
        for spread in self._spreads:
            variance = spread.variance - min(spread.noise, spread.variance) * (1 - 1 / scale)
            count = max(seeds, spread.seeds)
            parts.append((variance / count, count - 1.0))
        images, freedom = self._images_part(seeds)
        return pooled([*parts, (images / scale, freedom * scale)])

    def power(self, seeds: int, scale: float, margin: float, alpha: float) -> float:
        """The chance of a verdict in such a study, if the gap seen is the true one. Today's images stay in it."""
        variance, freedom = self.projected(seeds, scale)
        return self._chance(variance, freedom, variance - self._images_part(seeds)[0] / scale**2, margin, alpha)

    def prospect(self, seeds: int, margin: float, alpha: float) -> float:
        """The chance of a verdict once there are so many seeds, given those so far."""
        unsettled = sum(each.variance * (1 / each.seeds - 1 / max(seeds, each.seeds)) for each in self._spreads)
        return self._chance(*self.projected(seeds), unsettled, margin, alpha)

    def _chance(self, variance: float, freedom: float, unsettled: float, margin: float, alpha: float) -> float:
        """That the gap, which may yet move with the variance `unsettled`, ends far enough from zero or near enough."""
        far = float(stdtrit(freedom, 1 - alpha / 2)) * math.sqrt(variance)
        near = min(max(margin - float(stdtrit(freedom, 1 - alpha)) * math.sqrt(variance), 0), far)
        below = ndtr((np.array([-far, -near, near, far]) - abs(self.difference)) / math.sqrt(max(unsettled, 1e-24)))
        return float(below[0] + below[2] - below[1] + 1 - below[3])
