"""What a sample of the training images shows of mirroring and shifting, for `train.augment: auto`."""

import math
from functools import cached_property
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.data.dataset import Dataset
from ablate.training.batches.batches import Batches

SIDE, MARGIN = 32, 4  # the images are looked at in this size, in which `crop: pad` moves them by up to this much
INNER = SIDE - 2 * MARGIN
IMAGES, FEWEST_PER_CLASS, MOST_PER_CLASS = 2000, 10, 200
NEIGHBOURS = 600  # images, each of which is compared with every shift of all the others
SIGMAS = 3
# Shares of pairs in which the real image is told from its changed copy. Photos give about 0.5 and 0.6.
MIRROR_SHOWS, SHIFT_SHOWS = 0.6, 0.8


class Symmetries:
    """It draws from a generator of its own, so the same data gives the same answers."""

    def __init__(self, dataset: Dataset) -> None:
        self._rng, labels = np.random.RandomState(0), dataset.train.labels
        classes = self._rng.permutation(np.unique(labels))[: IMAGES // FEWEST_PER_CLASS]
        each = min(IMAGES // len(classes), MOST_PER_CLASS)
        rows = np.concatenate([self._rng.permutation(np.flatnonzero(labels == label))[:each] for label in classes])
        sample = dataset.train.take(np.sort(rows))
        batches = Batches(dataset, "cpu").evaluate(sample, 64)
        images = torch.cat([F.interpolate(part, SIDE, mode="bilinear", antialias=True) for part, _ in batches])
        order = self._rng.permutation(len(rows))
        self._images, self._labels = images[order], torch.tensor(sample.labels[order])
        filters = torch.tensor(self._rng.randn(48, dataset.channels, 5, 5), dtype=torch.float32)
        filters[8:] -= filters[8:].mean((2, 3), keepdim=True)  # most see only edges, and the rest also brightness
        self._filters = filters
        self._shifts = self._rng.randint(2 * MARGIN + 1, size=(len(rows), 2))

    @cached_property
    def has_handedness(self) -> bool:
        """Whether the images of any class, or of all, can be told from their mirror images, as arrows can."""
        told = self._told_apart(self._images, self._images.flip(3))
        spread = SIGMAS * math.sqrt(MIRROR_SHOWS * (1 - MIRROR_SHOWS))
        return any(
            each.sum() > MIRROR_SHOWS * len(each) + spread * len(each) ** 0.5 for each in (*told, torch.cat(told))
        )

    @cached_property
    def is_aligned(self) -> bool:
        """Whether a shifted image looks unlike the real ones, so that a model needs far longer to gain from shifts."""
        shifted = torch.stack([_window(image, *shift) for image, shift in zip(self._images, self._shifts, strict=True)])
        return bool(torch.cat(self._told_apart(_window(self._images), shifted)).float().mean() > SHIFT_SHOWS)

    @cached_property
    def position_decides(self) -> bool:
        """Whether an image's nearest neighbour is less often of its class once the others may be shifted."""
        images, labels = self._images[:NEIGHBOURS].mean(1), self._labels[:NEIGHBOURS]

        def distances(top: int, left: int) -> Tensor:
            between = torch.cdist(_window(images).flatten(1), _window(images, top, left).flatten(1))
            return between.fill_diagonal_(math.inf)

        nearest = plain = distances(MARGIN, MARGIN)
        for shift in product(range(2 * MARGIN + 1), repeat=2):
            nearest = nearest.minimum(distances(*shift))
        before, after = (labels[each.argmin(1)] == labels for each in (plain, nearest))
        lost, won = int((before & ~after).sum()), int((after & ~before).sum())
        return lost - won > SIGMAS * math.sqrt(lost + won)  # McNemar's test

    def _told_apart(self, real: Tensor, changed: Tensor) -> list[Tensor]:
        """By class, whether a ridge regression on its other pairs tells each real image from the changed one."""
        differences = (self._features(real) - self._features(changed)).double()
        differences /= differences.square().mean(0).sqrt() + 1e-3
        differences[:, -len(self._filters) :] *= 4  # so that these weigh as much as the 16 regions together
        told = []
        for label in self._labels.unique():
            rows = F.normalize(differences[self._labels == label])
            inverse = torch.linalg.inv(rows @ rows.T + torch.eye(len(rows)))
            told.append(1 - inverse.sum(1) / inverse.diagonal() > 1e-9)  # each prediction with its own pair left out
        return told

    def _features(self, images: Tensor) -> Tensor:
        """The responses to random filters, averaged over each of 4×4 regions, and then over the whole image."""
        maps = torch.cat([F.adaptive_avg_pool2d(F.conv2d(part, self._filters).relu_(), 4) for part in images.split(64)])
        return torch.cat([maps.flatten(1), maps.mean((2, 3))], 1)


def _window(images: Tensor, top: int = MARGIN, left: int = MARGIN) -> Tensor:
    return images[..., top : top + INNER, left : left + INNER]
