"""A split ready for training, and the stratified choice of its rows."""

import hashlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Split:
    images: np.ndarray  # uint8 [N, C, H, W]; if streamed, the paths or original pixels of `Labelled.images`
    labels: np.ndarray  # int64 [N]
    digests: np.ndarray  # uint64 [N], of each image's full-size pixels
    streamed: bool

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def fingerprint(self) -> str:
        """Of its images and their labels."""
        return hashlib.sha256(self.digests.astype("<u8").tobytes() + self.labels.astype("<i8").tobytes()).hexdigest()[
            :16
        ]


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
