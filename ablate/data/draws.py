"""Every random choice of an epoch, made on the host, so that a device is never asked for a value."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """Each has a generator of its own: turning one augmentation on changes no other, and never the order."""

    ORDER = 0
    CROP = 1
    FLIP = 2
    RANDAUGMENT = 3
    ERASING = 4
    MIXING = 5


@dataclass(frozen=True)
class Step:
    """One rank's part of a batch."""

    key: tuple[int, int, int]  # seed, epoch, step
    batch: np.ndarray  # the rows of the split in the whole batch
    loaded: slice  # of `batch`: this rank's images, and any that they are mixed with
    kept: slice  # of those loaded: this rank's images

    @property
    def rows(self) -> np.ndarray:
        return self.batch[self.loaded]

    def generator(self, purpose: Purpose) -> np.random.Generator:
        return np.random.default_rng([int(purpose), *self.key])

    def uniform(self, purpose: Purpose, *shape: int) -> np.ndarray:
        """[loaded, *shape], drawn for the whole batch so that an image's numbers are the same on any rank."""
        return self.generator(purpose).random((len(self.batch), *shape))[self.loaded]


def share(count: int, rank: int, world_size: int) -> slice:
    """A rank's run of `count` items. The runs differ in length by one at most, and rank 0 has a longest."""
    return slice(-(-count * rank // world_size), -(-count * (rank + 1) // world_size))


def steps(
    count: int, batch_size: int, seed: int, epoch: int, *, rank: int, world_size: int, pairs: bool
) -> Iterator[Step]:
    order = np.random.default_rng([int(Purpose.ORDER), seed, epoch]).permutation(count)
    for step, start in enumerate(range(0, count, batch_size)):
        batch = order[start : start + batch_size]
        loaded = own = share(len(batch), rank, world_size)
        if pairs and own.stop > own.start:
            loaded = slice(own.start - own.start % 2, min(own.stop + own.stop % 2, len(batch)))
        yield Step((seed, epoch, step), batch, loaded, slice(own.start - loaded.start, own.stop - loaded.start))


BOX_DRAWS = (10, 4)  # ten tries at an area, an aspect ratio and a position


def random_boxes(
    draws: np.ndarray, height: int, width: int, area: tuple[float, float], max_ratio: float
) -> tuple[np.ndarray, np.ndarray]:
    """From uniform draws [b, 10, 4]: the first box that fits, as [b, 4] of left, top, right, bottom, and if one did."""
    areas = (area[0] + draws[..., 0] * (area[1] - area[0])) * height * width
    ratios = max_ratio ** (2 * draws[..., 1] - 1)
    widths, heights = np.rint(np.sqrt(areas * ratios)).clip(1), np.rint(np.sqrt(areas / ratios)).clip(1)
    left, top = np.floor(draws[..., 2] * (width - widths + 1)), np.floor(draws[..., 3] * (height - heights + 1))
    boxes = np.stack([left, top, left + widths, top + heights], axis=-1)
    fits = (widths <= width) & (heights <= height)
    return boxes[np.arange(len(draws)), fits.argmax(axis=1)], fits.any(axis=1)


def crop_boxes(draws: np.ndarray, height: int, width: int) -> np.ndarray:
    """ImageNet's random resized crop. Where no try fits, the centre at the nearest allowed aspect ratio."""
    boxes, found = random_boxes(draws, height, width, area=(0.08, 1), max_ratio=4 / 3)
    left, top = max(width - height * 4 / 3, 0) / 2, max(height - width * 4 / 3, 0) / 2
    return np.where(found[:, None], boxes, [left, top, width - left, height - top])
