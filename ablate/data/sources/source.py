"""What every source gives: labelled images, a split at a time, and no more than memory can hold."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from ablate.data.names import tidy
from ablate.errors import InputError
from ablate.memory import free_bytes
from ablate.study.data import DataSpec

Notify = Callable[[str], None]


def silent(message: str) -> None:
    """The `notify` that tells nobody."""


@dataclass(frozen=True)
class LabelledImages:
    # Paths [N] as bytes, which forked loaders share where they would copy Python strings; or pixels [N, H, W(, C)];
    # or objects [N], each an image or a call that gives one.
    images: np.ndarray
    labels: np.ndarray  # int64 [N], indices into `classes`
    classes: list[str]
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # text [N], of those that may be groups
    names: np.ndarray | None = None  # UTF-8 [N], given by `splits.read_split`

    @classmethod
    def named(cls, images: np.ndarray, names: Sequence[str], columns: Mapping[str, Sequence[str]]) -> "LabelledImages":
        """From each image's class name. Classes are in alphabetical order, or numerical if all are whole numbers."""
        classes = sorted(set(names))
        if all(name.isdecimal() and len(name) < 20 for name in classes):
            classes.sort(key=int)
        index = {name: label for label, name in enumerate(classes)}
        labels = np.array([index[name] for name in names], np.int64)
        return cls(images, labels, classes, {name: np.array(cells, str) for name, cells in columns.items()})

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "LabelledImages":
        """The given rows, which are in ascending order."""
        if len(rows) == len(self):
            return self
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        names = None if self.names is None else self.names[rows]
        return LabelledImages(self.images[rows], self.labels[rows], self.classes, columns, names)

    def followed_by(self, other: "LabelledImages") -> "LabelledImages":
        """Both have the same classes. A column that `other` lacks is blank there."""
        blank = np.full(len(other), "")
        columns = {name: np.append(cells, other.columns.get(name, blank)) for name, cells in self.columns.items()}
        names = None if self.names is None or other.names is None else np.append(self.names, other.names)
        images, labels = joined_images(self.images, other.images), np.append(self.labels, other.labels)
        return LabelledImages(images, labels, self.classes, columns, names)


def joined_images(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if (first.shape[1:], first.dtype.type) == (second.shape[1:], second.dtype.type):
        return np.concatenate([first, second])
    return np.fromiter(chain(first, second), object, len(first) + len(second))  # originals of two sizes or kinds


class Source(ABC):
    @abstractmethod
    def read(self, split: str) -> LabelledImages | None:
        """`train`, `val` or `test`, without touching the other two; None if the source has no such split."""

    def test_files(self) -> list[str]:
        """The test split's paths, found without opening them."""
        return []


Opener = Callable[[], Source | None]  # None for a test split without labels, as a contest's is


class SourcePerSplit(Source):
    """A source for each split, opened on demand. The training one may hold the others too, by a split column."""

    def __init__(self, openers: Mapping[str, Opener]) -> None:
        self.openers = {split: cache(opener) for split, opener in openers.items()}

    def _source_of(self, split: str) -> Source | None:
        return self.openers.get(split, self.openers["train"])()

    def read(self, split: str) -> LabelledImages | None:
        source = self._source_of(split)
        part = source.read(split) if source else None
        if split == "train" or split not in self.openers:
            return part
        training = self._source_of("train")
        marked = training.read(split) if training else None
        if part and marked:
            raise InputError(
                f"the {split} split is given twice, by its own files and by a column of the training rows; "
                "remove those files, or ignore the column with `columns: {split: none}` under `data`"
            )
        return part or marked

    def test_files(self) -> list[str]:
        try:
            source = self._source_of("test")
            return source.test_files() if source else []
        except InputError:  # a fault of the test split does not stop a search
            return []


def as_files(paths: Sequence[str | Path]) -> np.ndarray:
    return np.array([os.fsencode(path) for path in paths])


def are_files(images: np.ndarray) -> bool:
    return images.dtype.kind == "S"


def name_of(images: np.ndarray, row: int) -> str:
    if are_files(images):
        return tidy(os.fsdecode(images[row]))
    return getattr(images[row], "name", f"image {row}")


def array_limit(spec: DataSpec) -> int:
    """Of images held at their own size. A small cache asks for streaming; it should not reject an ordinary array."""
    return max(spec.cache_bytes, DataSpec().cache_bytes)


def require_room(nbytes: int, what: str, advice: str) -> None:
    # Twice the size, because pixels are copied when validation is held out, and again into Ray's object store.
    if 2 * nbytes > (free := free_bytes()):
        raise InputError(
            f"{what} would take {nbytes / 1e9:,.1f} GB, over half of the {free / 1e9:,.1f} GB of free memory; {advice}"
        )
