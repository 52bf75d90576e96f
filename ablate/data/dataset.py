"""A data set ready for training, and which of its splits are kept on a GPU."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from ablate.data.images.preparation import Preparation
from ablate.data.sources.source import are_files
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

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def fingerprint(self) -> str:
        """Of its images and their labels."""
        return hashlib.sha256(self.content()).hexdigest()[:16]

    def content(self) -> bytes:
        """What a fingerprint hashes, the same on every machine."""
        return self.digests.astype("<u8").tobytes() + self.labels.astype("<i8").tobytes()

    def take(self, rows: np.ndarray) -> "Split":
        """The given rows, which are in ascending order."""
        if len(rows) == len(self):
            return self
        return replace(self, images=self.images[rows], **{name: each[rows] for name, each in self._columns().items()})

    def followed_by(self, other: "Split") -> "Split":
        ours, theirs = ((images.shape[1:], images.dtype.type) for images in (self.images, other.images))
        if ours == theirs:
            images = np.concatenate([self.images, other.images])
        else:  # streamed originals of two sizes or kinds
            images = np.fromiter(chain(self.images, other.images), object, len(self) + len(other))
        joined: dict[str, Any] = {
            name: np.concatenate([each, getattr(other, name)]) for name, each in self._columns().items()
        }
        return replace(self, images=images, **joined)

    def _columns(self) -> dict[str, Any]:
        """What it holds for each row, beside the image."""
        names = "labels", "digests", "groups", "checksums", "sketches"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclass(frozen=True, eq=False)
class Dataset:
    """The training and validation splits. It holds nothing of the test split."""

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
