"""Which units of several splits are the same. A unit is an image, or a group of images that are alike."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ablate.store.predictions import SplitLabels


def _digests(texts: Iterable[str]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts), np.uint64)


@dataclass(frozen=True, eq=False)
class Units:
    """Of one split, or of all folds together. Units of two splits that bear the same mark are one."""

    groups: np.ndarray | None  # each image's unit, from 0; None where each is its own
    count: int
    marks: np.ndarray  # uint64: the digests of the images and of their groups' names
    bearers: np.ndarray  # each mark's unit

    @classmethod
    def of(cls, folds: Mapping[str, SplitLabels]) -> "Units":
        """By fingerprint. Images with no digests are known by that and their position."""
        units, marks, bearers, count = [], [], [], 0
        for fingerprint, truth in folds.items():
            positions = np.arange(len(truth.labels), dtype=np.uint64)
            own = count + np.unique(positions if truth.groups is None else truth.groups, return_inverse=True)[1]
            marks.append(_digests([fingerprint]) + positions if truth.digests is None else truth.digests)
            bearers.append(own)
            if truth.group_names is not None:  # other images of the same patient are no new evidence either
                named = truth.group_names != ""
                marks.append(_digests(truth.group_names[named]))
                bearers.append(own[named])
            units.append(own)
            count = int(own.max()) + 1
        is_grouped = any(truth.groups is not None for truth in folds.values())
        return cls(np.concatenate(units) if is_grouped else None, count, np.concatenate(marks), np.concatenate(bearers))


def _linked(bearers: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """A number for each bearer, which is the same for those that a chain of shared marks links."""
    from scipy.sparse import coo_array, csgraph  # which few runs need, and is slow to import

    count = int(bearers.max()) + 1
    nodes = count + np.unique(marks, return_inverse=True)[1]
    graph = coo_array((np.ones(len(nodes), bool), (bearers, nodes)), shape=(int(nodes.max()) + 1,) * 2)
    return csgraph.connected_components(graph, directed=False)[1][:count]


def _joined(splits: Sequence[Units]) -> list[np.ndarray]:
    """For each split, the numbers that its units have among those of all."""
    starts = np.cumsum([0, *(split.count for split in splits)])
    bearers = np.concatenate([start + split.bearers for start, split in zip(starts, splits, strict=False)])
    return np.split(_linked(bearers, np.concatenate([split.marks for split in splits])), starts[1:-1])


@lru_cache(maxsize=32)
def independent_blocks(splits: tuple[Units, ...]) -> list[dict[Units, np.ndarray]]:
    """Sets of splits that share no unit with each other, and in each the joint numbers of every split's units."""
    owners = np.repeat(np.arange(len(splits)), [len(split.marks) for split in splits])
    blocks: dict[int, list[Units]] = {}
    for split, block in zip(splits, _linked(owners, np.concatenate([s.marks for s in splits])), strict=True):
        blocks.setdefault(block, []).append(split)
    return [dict(zip(block, _joined(block), strict=True)) for block in blocks.values()]
