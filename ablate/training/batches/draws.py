"""Every random choice of an epoch, made on the host for many steps at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ablate.data.images.boxes import BOX_DRAWS, crop_boxes, random_boxes
from ablate.study.train import TrainSpec
from ablate.training.batches import randaugment
from ablate.training.batches.transfer import Arrays

NOISE_OFFSETS = 2**14  # an epoch has one strip of noise, and each erased image shows a stretch of it
Shape = tuple[int, int, int]  # of one image: C, H, W


class Purpose(IntEnum):
    """Each has a generator of its own: turning one augmentation on changes no other, and never the order.

    Each is also read in one way from the epoch's start to its end, so it gives the same numbers in spans of any length.
    """

    ORDER = 0
    CROP = 1
    FLIP = 2
    RANDAUGMENT = 3
    MAGNITUDE = 4
    ERASING = 5
    NOISE = 6
    MIXING = 7
    MIXING_WEIGHT = 8


@dataclass(frozen=True)
class Span:
    """Consecutive batches of one size, and one rank's part of them."""

    batches: np.ndarray  # [steps, batch size]: rows of the split
    loaded: slice  # of a batch: this rank's images, and any that they are mixed with
    kept: slice  # of those loaded: this rank's images

    @property
    def rows(self) -> np.ndarray:
        return self.own(self.batches)

    def own(self, values: np.ndarray) -> np.ndarray:
        """From [steps, batch size, ...] to [steps * loaded, ...]."""
        return values[:, self.loaded].reshape(-1, *values.shape[2:])


def share(count: int, rank: int, world_size: int) -> slice:
    """A rank's run of `count` items. The runs differ in length by one at most, and rank 0 has a longest."""
    return slice(-(-count * rank // world_size), -(-count * (rank + 1) // world_size))


class Draws:
    """One epoch's. Ask for its spans in order. Every rank draws for the whole batch, and keeps its part."""

    def __init__(self, recipe: TrainSpec, shape: Shape, seed: int, epoch: int) -> None:
        self.recipe, self.shape, self._key = recipe, shape, (seed, epoch)
        self._generators: dict[Purpose, np.random.Generator] = {}

    def spans(self, count: int, steps: int, rank: int, world_size: int) -> Iterator[Span]:
        """The `count` rows, shuffled, in spans of up to `steps` batches. A short last batch is a span of its own."""
        size = self.recipe.batch_size
        order = self._generator(Purpose.ORDER).permutation(count)[: size * self.recipe.steps_per_epoch(count)]
        whole = len(order) - len(order) % size
        for batches in filter(np.size, (order[:whole].reshape(-1, size), order[None, whole:])):
            loaded = own = share(batches.shape[1], rank, world_size)
            if (self.recipe.mixup or self.recipe.cutmix) and own.stop > own.start:
                loaded = slice(own.start - own.start % 2, min(own.stop + own.stop % 2, batches.shape[1]))
            kept = slice(own.start - loaded.start, own.stop - loaded.start)
            for start in range(0, len(batches), steps):
                yield Span(batches[start : start + steps], loaded, kept)

    def crops(self, span: Span) -> np.ndarray:
        """What `crop_boxes` takes, for each image."""
        return self._uniform(Purpose.CROP, span, BOX_DRAWS)

    def shifts(self, span: Span) -> Arrays:
        choices = [2 * (side // 8) + 1 for side in self.shape[1:]]
        top, left = (self._uniform(Purpose.CROP, span, 2) * choices).astype(np.int64).T
        return {"top": top, "left": left}

    def zooms(self, span: Span) -> Arrays:
        _, height, width = self.shape
        left, top, right, bottom = (crop_boxes(self.crops(span), height, width) / [width, height, width, height]).T
        zero = np.zeros_like(left)
        theta = np.stack([right - left, zero, left + right - 1, zero, bottom - top, top + bottom - 1], axis=1)
        return {"theta": theta.reshape(-1, 2, 3)}

    def flips(self, span: Span) -> Arrays:
        return {"rows": np.flatnonzero(self._uniform(Purpose.FLIP, span) < 0.5)}

    def layers(self, span: Span) -> list[Arrays]:
        """RandAugment's."""
        layers, aspect = randaugment.LAYERS, self.shape[1] / self.shape[2]
        choices, signs = self._uniform(Purpose.RANDAUGMENT, span, layers, 2).T
        operations = (choices * (len(randaugment.OPERATIONS) / randaugment.PROBABILITY)).astype(np.int64)
        spread = span.own(self._generator(Purpose.MAGNITUDE).standard_normal((*span.batches.shape, layers))).T
        magnitudes = (self.recipe.randaugment + randaugment.MAGNITUDE_STD * spread).clip(0, 10)
        levels = np.copysign(magnitudes / 10, signs - 0.5)
        return [randaugment.arguments(*layer, aspect) for layer in zip(operations, levels, strict=True)]

    def noise(self) -> np.ndarray:
        return self._generator(Purpose.NOISE).standard_normal(math.prod(self.shape) + NOISE_OFFSETS, np.float32)

    def erasures(self, span: Span) -> Arrays:
        """Boxes of 2% to a third of an image."""
        draws = self._uniform(Purpose.ERASING, span, 2 + BOX_DRAWS)
        rows = np.flatnonzero(draws[:, 0] < self.recipe.erasing)
        boxes, found = random_boxes(draws[rows, 2:], *self.shape[1:], area=(0.02, 1 / 3), max_ratio=1 / 0.3)
        rows = rows[found]
        return {"rows": rows, "boxes": boxes[found], "offsets": (draws[rows, 1] * NOISE_OFFSETS).astype(np.int64)}

    def mixtures(self, span: Span) -> Arrays:
        """Mixup or CutMix for each batch, with one weight.

        Neighbours in the shuffled batch are paired, so a rank loads at most two images beyond its own.
        The last image of an odd batch stays as it is.
        """
        mixup, cutmix, sides = self.recipe.mixup, self.recipe.cutmix, np.array(self.shape[:0:-1])
        draws = self._generator(Purpose.MIXING).random((len(span.batches), 3))
        cuts = draws[:, 0] < 0.5 if mixup and cutmix else np.full(len(draws), cutmix > 0)
        alphas = np.where(cuts, cutmix, mixup)
        weights = self._generator(Purpose.MIXING_WEIGHT).beta(alphas, alphas)
        centres, halves = np.floor(draws[:, 1:] * sides), sides * np.sqrt(weights * cuts)[:, None] // 2
        low, high = np.maximum(centres - halves, 0), np.minimum(centres + halves, sides)
        blends, count = weights * ~cuts, span.loaded.stop - span.loaded.start
        return {
            "partners": np.minimum(np.arange(count) ^ 1, count - 1),
            "boxes": np.concatenate([low, high], axis=1),
            "blends": blends,
            "shares": blends + (high - low).prod(axis=1) / sides.prod(),  # of the box as it is after clipping
        }

    def _uniform(self, purpose: Purpose, span: Span, *shape: int) -> np.ndarray:
        return span.own(self._generator(purpose).random((*span.batches.shape, *shape)))

    def _generator(self, purpose: Purpose) -> np.random.Generator:
        if purpose not in self._generators:
            self._generators[purpose] = np.random.default_rng([int(purpose), *self._key])
        return self._generators[purpose]
