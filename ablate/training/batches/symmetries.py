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
IMAGES, FEWEST_PER_CLASS, MOST_PER_CLASS, MOST_CLASSES = 2000, 50, 200, 200  # of the sample, where the data has them
# With fewer images, of a class and of all, a test would find nothing whatever they show.
NEEDED_FOR_MIRRORS, NEEDED_FOR_SHIFTS = 20, 50
DETAIL = 11  # the side of an image's most striking part
NEIGHBOURS = 600  # images, each of which is compared with every shift of all the others
SIGMAS = 3
# Shares of pairs in which the real image is told from its changed copy. Photos give about 0.5 and 0.6.
MIRROR_SHOWS, SHIFT_SHOWS = 0.6, 0.8
WITH_BORDER, WITHOUT_BORDER = 0.5, 0.25  # of the way from chance to no error, where the class shows at the edge


class Symmetries:
    """It draws from a generator of its own, so the same data gives the same answers."""

    def __init__(self, dataset: Dataset) -> None:
        self._rng, labels = np.random.RandomState(0), dataset.train.labels
        classes = self._rng.permutation(np.unique(labels))[:MOST_CLASSES]
        each = min(max(IMAGES // len(classes), FEWEST_PER_CLASS), MOST_PER_CLASS)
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
        # One rare class does no harm: if it mirrors another, the other's images show that.
        self.can_test_mirrors = bool((np.unique(labels, return_counts=True)[1] < NEEDED_FOR_MIRRORS).sum() < 2)
        self.can_test_shifts = len(labels) >= NEEDED_FOR_SHIFTS

    @cached_property
    def has_handedness(self) -> bool:
        """Whether the images of any class, or of all, can be told from their mirror images, as arrows can."""
        if _shows_mirroring(self._told_apart(self._differences(self._images, self._images.flip(3)))):
            return True
        details = _details(self._images)  # as averages over regions lose a small sign in noise
        return _shows_mirroring(self._told_apart((details - details.flip(3)).flatten(1).double()))

    @cached_property
    def is_aligned(self) -> bool:
        """Whether a shifted image looks unlike the real ones, so that a model needs far longer to gain from shifts."""
        shifted = torch.stack([_window(image, *shift) for image, shift in zip(self._images, self._shifts, strict=True)])
        told = self._told_apart(self._differences(_window(self._images), shifted))
        return bool(torch.cat(told).float().mean() > SHIFT_SHOWS)

    @cached_property
    def position_decides(self) -> bool:
        return self._shifts_confuse_neighbours() or self._border_decides()

    def _border_decides(self) -> bool:
        """Whether a ridge regression finds the class in the margin, which a shift can cut off, and not inside it."""
        images, labels = self._images[:NEIGHBOURS], self._labels[:NEIGHBOURS]

        def is_right(seen: Tensor) -> Tensor:
            features = self._features(seen).double()
            rows = F.normalize((features - features.mean(0)) / (features.std(0) + 1e-3))
            return _left_out_predictions(rows, F.one_hot(labels).double()).argmax(1) == labels

        frames = images.clone()
        _window(frames).zero_()
        border, inner, chance = is_right(frames), is_right(_window(images)), labels.bincount().max()
        lead, inner_lead = (float((each.sum() - chance) / (len(labels) - chance + 1)) for each in (border, inner))
        return lead > WITH_BORDER and inner_lead < WITHOUT_BORDER and _is_worse(inner, border)

    def _shifts_confuse_neighbours(self) -> bool:
        """Whether an image's nearest neighbour is less often of its class once the others may be shifted."""
        images, labels = self._images[:NEIGHBOURS].mean(1), self._labels[:NEIGHBOURS]

        def distances(top: int, left: int) -> Tensor:
            between = torch.cdist(_window(images).flatten(1), _window(images, top, left).flatten(1))
            return between.fill_diagonal_(math.inf)

        nearest = plain = distances(MARGIN, MARGIN)
        for shift in product(range(2 * MARGIN + 1), repeat=2):
            nearest = nearest.minimum(distances(*shift))
        before, after = (labels[each.argmin(1)] == labels for each in (plain, nearest))
        return _is_worse(after, before)

    def _differences(self, real: Tensor, changed: Tensor) -> Tensor:
        differences = (self._features(real) - self._features(changed)).double()
        differences /= differences.square().mean(0).sqrt() + 1e-3
        differences[:, -len(self._filters) :] *= 4  # so that these weigh as much as the 16 regions together
        return differences

    def _told_apart(self, differences: Tensor) -> list[Tensor]:
        """By class, whether a ridge regression on its other pairs tells each real image from the changed one."""
        told = []
        for label in self._labels.unique():
            rows = F.normalize(differences[self._labels == label])
            told.append(_left_out_predictions(rows, rows.new_ones(len(rows), 1))[:, 0] > 1e-9)
        return told

    def _features(self, images: Tensor) -> Tensor:
        """The responses to random filters, averaged over each of 4×4 regions, and then over the whole image."""
        maps = torch.cat([F.adaptive_avg_pool2d(F.conv2d(part, self._filters).relu_(), 4) for part in images.split(64)])
        return torch.cat([maps.flatten(1), maps.mean((2, 3))], 1)


def _left_out_predictions(rows: Tensor, targets: Tensor) -> Tensor:
    """For each row, that of a ridge regression on all the others."""
    inverse = torch.linalg.inv(rows @ rows.T + torch.eye(len(rows)))
    return targets - inverse @ targets / inverse.diagonal()[:, None]


def _is_worse(after: Tensor, before: Tensor) -> bool:
    """McNemar's test, on which images are classed rightly."""
    lost, won = int((before & ~after).sum()), int((after & ~before).sum())
    return lost - won > SIGMAS * math.sqrt(lost + won)


def _shows_mirroring(told: list[Tensor]) -> bool:
    """Each of many classes may be lucky, so one alone must stand out. Over all images, a doubt is enough."""
    spread = SIGMAS * math.sqrt(MIRROR_SHOWS * (1 - MIRROR_SHOWS))
    in_a_class = any(each.sum() > MIRROR_SHOWS * len(each) + spread * len(each) ** 0.5 for each in told)
    return in_a_class or bool(torch.cat(told).float().mean() > MIRROR_SHOWS)


def _details(images: Tensor) -> Tensor:
    """In grey, the square around the place where each image departs most from its mean."""
    grey = images.mean(1, keepdim=True) - images.mean((1, 2, 3), keepdim=True)
    smooth = F.avg_pool2d(F.avg_pool2d(grey, 5, 1, 2), 3, 1, 1)
    places = smooth.abs().flatten(1).argmax(1)
    squares = F.pad(grey, [DETAIL // 2] * 4).unfold(2, DETAIL, 1).unfold(3, DETAIL, 1)
    return squares[torch.arange(len(images)), :, places // SIDE, places % SIDE]


def _window(images: Tensor, top: int = MARGIN, left: int = MARGIN) -> Tensor:
    return images[..., top : top + INNER, left : left + INNER]
