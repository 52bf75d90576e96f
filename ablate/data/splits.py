"""A split ready for training, and the choice of its rows by class and by group."""

import hashlib
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Split:
    images: np.ndarray  # uint8 [N, C, H, W]; if streamed, the paths or original pixels of `Labelled.images`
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
        content = self.digests.astype("<u8").tobytes() + self.labels.astype("<i8").tobytes()
        return hashlib.sha256(content).hexdigest()[:16]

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


def stratified(labels: np.ndarray, share: float, rng: np.random.Generator, *, least: int, spare: int) -> np.ndarray:
    """A mask of `share` of each class: `least` rows or more, unless that would leave fewer than `spare`.

    With the same generator, a smaller share picks a subset of what a larger one does.
    """
    order = rng.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    counts = np.bincount(labels)
    quotas = np.minimum(np.maximum(np.floor(share * counts + 0.5), least), counts - spare)
    rank_in_class = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    chosen = np.zeros(len(labels), bool)
    chosen[order] = rank_in_class < quotas[labels[order]]
    return chosen


def whole_groups(labels: np.ndarray, groups: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """A mask of whole groups that comes near `share` of each class, and leaves some of every class out."""
    totals = np.bincount(labels)
    order = np.argsort(groups, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    drawn = [members[at] for at in rng.permutation(len(members))]
    taken, chosen = np.zeros_like(totals), np.zeros(len(labels), bool)
    # First every group that brings the counts nearer; then, for a class that still has none, its smallest group.
    for filling, candidates in ((False, drawn), (True, sorted(drawn, key=len))):
        for rows in candidates:
            if chosen[rows[0]] or (filling and taken[labels[rows]].all()):
                continue
            classes, counts = np.unique(labels[rows], return_counts=True)
            short = share * totals[classes] - taken[classes]
            nearer = (((short - counts) ** 2 - short**2) / totals[classes]).sum() <= 0
            if (filling or nearer) and (taken[classes] + counts < totals[classes]).all():
                taken[classes] += counts
                chosen[rows] = True
    return chosen
