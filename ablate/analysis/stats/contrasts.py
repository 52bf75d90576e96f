"""A weighted sum of arms' means, and its variance over seeds and images. See docs/statistics.md."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.special import ndtr, stdtrit

from ablate.analysis.stats.samples import Sample, between_images, pooled


class Contrast:
    def __init__(self, terms: Sequence[tuple[float, Sample]]) -> None:
        """Weights and arms: [(1, arm), (-1, baseline)] is a plain difference."""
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

    def variance(self) -> tuple[float, float]:
        """With its degrees of freedom. Every arm needs two seeds."""
        parts = [((weight * sample.std) ** 2 / sample.n, sample.n - 1.0) for weight, sample in self.terms]
        return pooled([*parts, self._between_images] if self.images else parts)

    def _noise(self, sample: Sample) -> float:
        return sample.images.noise if self.images and sample.images else 0.0

    def _images_part(self, seeds: int) -> tuple[float, float]:
        """The images' variance with so many seeds an arm. It holds their noise on single images, which fades."""
        if not self.images:
            return 0.0, 1.0
        between, freedom = self._between_images
        now, then = (sum(w**2 * self._noise(s) / max(count, s.n) for w, s in self.terms) for count in (0, seeds))
        return max(between - now, 0) + then, freedom

    def projected(self, seeds: int, scale: float = 1.0) -> tuple[float, float]:
        """As `variance`, with so many seeds an arm and `scale` times the images, if the spreads seen are true."""
        parts = []
        for weight, sample in self.terms:
            spread, count = sample.std**2, max(seeds, sample.n)
            spread -= min(self._noise(sample), spread) * (1 - 1 / scale)
            parts.append((weight**2 * spread / count, count - 1.0))
        images, freedom = self._images_part(seeds)
        return pooled([*parts, (images / scale, freedom * scale)])

    def power(self, seeds: int, scale: float, margin: float, alpha: float) -> float:
        """The chance of a verdict in such a study, if the gap seen is the true one. Today's images stay in it."""
        variance, freedom = self.projected(seeds, scale)
        return self._chance(variance, freedom, variance - self._images_part(seeds)[0] / scale**2, margin, alpha)

    def prospect(self, seeds: int, margin: float, alpha: float) -> float:
        """The chance of a verdict once there are so many seeds, given those so far."""
        unsettled = sum((w * s.std) ** 2 * (1 / s.n - 1 / max(seeds, s.n)) for w, s in self.terms)
        return self._chance(*self.projected(seeds), unsettled, margin, alpha)

    def _chance(self, variance: float, freedom: float, unsettled: float, margin: float, alpha: float) -> float:
        """That the gap, which may yet move with the variance `unsettled`, ends far enough from zero or near enough."""
        far = float(stdtrit(freedom, 1 - alpha / 2)) * math.sqrt(variance)
        near = min(max(margin - float(stdtrit(freedom, 1 - alpha)) * math.sqrt(variance), 0), far)
        below = ndtr((np.array([-far, -near, near, far]) - abs(self.difference)) / math.sqrt(max(unsettled, 1e-24)))
        return float(below[0] + below[2] - below[1] + 1 - below[3])
