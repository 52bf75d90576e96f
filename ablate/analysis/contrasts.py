"""A weighted sum of arms' means, and its variance over seeds and images. See docs/statistics.md."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.special import ndtr, stdtrit

from ablate.analysis.samples import Sample, pooled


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

    @cached_property
    def _between_images(self) -> tuple[float, float]:
        """The variance of the paired effects, and its degrees of freedom."""
        found = [(weight, sample.images) for weight, sample in self.terms if sample.images]
        effects = np.sum([weight * images.effects for weight, images in found], axis=0)
        units = len(effects)
        # One more unit on which the arms disagree, so that having seen few such units is not taken for certainty.
        unseen = sum((weight * images.step) ** 2 for weight, images in found) / 2
        squares = np.append(effects**2 * units / (units - 1), unseen)
        # Where a few units make up most of the variance, it is known only as well as those few tell.
        freedom = 2 * squares.sum() ** 2 / (len(squares) * squares.var() or 1e-300)
        return float(squares.sum()), min(float(freedom), units - 1)

    def variance(self) -> tuple[float, float]:
        """With its degrees of freedom. Every arm needs two seeds."""
        parts = [((weight * sample.std) ** 2 / sample.n, sample.n - 1.0) for weight, sample in self.terms]
        return pooled([*parts, self._between_images] if self.images else parts)

    def chance(self, seeds: int, margin: float, alpha: float, scale: float = 1.0, *, known_gap: bool = True) -> float:
        """Of a verdict with so many seeds an arm, and `scale` times the images, if the spreads seen are the true ones.

        With `known_gap`, so is the gap. Without, it may be anything that the seeds so far allow.
        """
        parts, lasting, noise_left, chance_part = [], 0.0, 0.0, 0.0
        for weight, sample in self.terms:
            variance, count = (weight * sample.std) ** 2, max(seeds, sample.n)
            noise = weight**2 * sample.images.noise if self.images and sample.images else 0.0
            parts.append(((variance - min(noise, variance) * (1 - 1 / scale)) / count, count - 1.0))
            chance_part += parts[-1][0] if known_gap else variance * (1 / sample.n - 1 / count)
            lasting, noise_left = lasting - noise / sample.n, noise_left + noise / count
        if self.images:  # the seeds' noise is in the images' variance too, and fades from it as seeds are added
            between, freedom = self._between_images
            lasting = max(between + lasting, 0)
            parts.append(((lasting + noise_left) / scale, freedom * scale))
            chance_part += lasting / scale * (1 - 1 / scale)
        variance, freedom = pooled(parts)
        error, spread, gap = math.sqrt(variance), math.sqrt(chance_part) or 1e-12, abs(self.difference)
        far = float(stdtrit(freedom, 1 - alpha / 2)) * error
        near = min(max(margin - float(stdtrit(freedom, 1 - alpha)) * error, 0), far)
        below = ndtr((np.array([-far, -near, near, far]) - gap) / spread)
        return float(below[0] + below[2] - below[1] + 1 - below[3])
