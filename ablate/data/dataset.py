"""A data set ready for training, and which of its splits are kept on a GPU."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ablate.data.images.preparation import Preparation
from ablate.data.sources.source import are_files, joined_images
from ablate.study.values import Size

FILES_PROBED = 100
CARD_SHARE = 0.5  # of a card's memory, that pixels may take; the rest is for training


@dataclass(frozen=True, eq=False)
class Split:
    images: np.ndarray  # uint8 [N, C, H, W]; if streamed, the paths or original pixels of `LabelledImages.images`
    labels: np.ndarray  # int64 [N]
    digests: np.ndarray  # uint64 [N], of each image's full-size pixels
    streamed: bool
    groups: np.ndarray | None = None  # int64 [N]. The numbers run on through training, validation and test.
    checksums: np.ndarray | None = None  # uint64 [N], of the files as they were when they were checked
    sketches: np.ndarray | None = None  # [N], by which near copies are found
    fit_matters: bool = True  # not if every image is known to have the shape of `image_size`
    names: np.ndarray | None = None  # UTF-8 [N], of images that are scored: the path from the source, or else the row
    group_names: np.ndarray | None = None  # likewise: the user's own ids
    made_from: np.ndarray | None = None  # of a function's images: the `digests` of those that it was given
    fitted_by: str = ""  # of one of `data.tests`: the `data.fit`, where that changes any of its images

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def fingerprint(self) -> str:
        """Of its images and their labels."""
        return hashlib.sha256(self.content() + self.fitted_by.encode()).hexdigest()[:16]

    def content(self) -> bytes:
        """What a fingerprint hashes, the same on every machine."""
        return self.digests.astype("<u8").tobytes() + self.labels.astype("<i8").tobytes()

    def take(self, rows: np.ndarray) -> "Split":
        """The given rows, which are in ascending order."""
        if len(rows) == len(self):
            return self
        return replace(self, images=self.images[rows], **{name: each[rows] for name, each in self._columns().items()})

    def followed_by(self, other: "Split") -> "Split":
        joined: dict[str, Any] = {
            name: np.concatenate([each, getattr(other, name)]) for name, each in self._columns().items()
        }
        return replace(self, images=joined_images(self.images, other.images), **joined)

    def unnamed(self) -> "Split":
        """For training, which has no use for names."""
        return replace(self, names=None, group_names=None)

    def _columns(self) -> dict[str, Any]:
        """What it holds for each row, beside the image."""
        names = "labels", "digests", "groups", "checksums", "sketches", "names", "group_names", "made_from"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclass(frozen=True, eq=False)
class FoldRows:
    """One fold of a `Dataset`, without its images."""

    fingerprint: str
    trained: np.ndarray  # bool [N], over the images of all folds
    held_out: np.ndarray
    mean: list[float]  # of those that it trains on
    std: list[float]

    @property
    def train_images(self) -> int:
        return int(self.trained.sum())

    @property
    def val_images(self) -> int:
        return int(self.held_out.sum())


@dataclass(frozen=True, eq=False)
class Dataset:
    """The training and validation splits. It holds nothing of the test split.

    With `folds`, each of the two has every image, and only what `fold` gives is trained on.
    """

    classes: list[str]
    preparation: Preparation  # of an image that is scored
    mean: list[float]  # per channel, of the training split's pixels scaled to 0..1
    std: list[float]
    fingerprint: str
    train: Split
    val: Split
    group: str | None = None  # the column that the splits' groups come from
    group_numbers: Mapping[str | int, int] = field(default_factory=dict)  # by name
    original_sizes: np.ndarray | None = None  # [N, 2] of `train`; None where `crop: resized` crops its copies
    originals: Split | None = None  # of `train`, streamed; there if they are cropped and were asked for
    folds: list[FoldRows] = field(default_factory=list)

    def fold(self, index: int | None) -> "Dataset":
        """A data set without folds, which has its own copy of the images. None stands for this one."""
        if index is None:
            return self
        fold = self.folds[index]
        rows = np.flatnonzero(fold.trained)
        train = self.train.take(rows)
        return replace(
            self,
            mean=fold.mean,
            std=fold.std,
            fingerprint=fold.fingerprint,
            train=train,
            val=self.val.take(np.flatnonzero(fold.held_out)),
            original_sizes=None if self.original_sizes is None else self.original_sizes[rows],
            originals=train if self.originals is self.train else self.originals and self.originals.take(rows),
            folds=[],
        )

    @property
    def channels(self) -> int:
        return self.preparation.channels

    @property
    def image_size(self) -> Size:
        return self.preparation.image_size

    @property
    def resize(self) -> str:
        return self.preparation.in_words()

    @property
    def streamed(self) -> bool:
        return self.train.streamed

    @property
    def crops_originals(self) -> bool:
        return self.original_sizes is not None

    @property
    def needs_loaders(self) -> bool:
        return self.streamed or self.originals is not None

    @property
    def splits(self) -> list[Split]:
        """Each that it holds, once."""
        return list(dict.fromkeys(filter(None, (self.train, self.val, self.originals))))

    def preparation_of(self, split: Split) -> Preparation:
        """Training images are never cut down by `eval_crop`."""
        return self.preparation.changed(eval_crop=1.0) if split is self.train else self.preparation

    def missing_files(self) -> list[str]:
        """Which of an evenly spread sample of the streamed files this machine cannot read."""
        paths = [
            os.fsdecode(path)
            for split in self.splits
            if are_files(split.images)
            for path in split.images[:: math.ceil(len(split) / FILES_PROBED)]
        ]
        return [path for path in paths if not os.access(path, os.R_OK)]


def resident_splits(dataset: Dataset, card_bytes: float, test: Split | None = None) -> list[Split]:
    """As many as fit, the most read first. Streamed ones count too: they are decoded once, on to the card."""
    # Streamed training images that are cropped from their originals would be decoded for nothing.
    train = None if dataset.streamed and dataset.originals else dataset.train
    kept, room = [], CARD_SHARE * card_bytes
    for split in filter(None, (train, dataset.val, test)):
        if (nbytes := _bytes_of(dataset, split)) <= room:
            kept.append(split)
            room -= nbytes
    return kept


def resident_bytes(dataset: Dataset, card_bytes: float, test: Split | None = None) -> int:
    """What the data takes of a card that has `card_bytes` free."""
    return sum(_bytes_of(dataset, split) for split in resident_splits(dataset, card_bytes, test))


def _bytes_of(dataset: Dataset, split: Split) -> int:
    return len(split) * dataset.channels * math.prod(dataset.image_size) + split.labels.nbytes
