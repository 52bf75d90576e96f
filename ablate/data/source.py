"""What every source gives: labelled images, a split at a time, as files or as an array."""

import os
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Notify = Callable[[str], None]
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def silent(message: str) -> None:
    """The `notify` that tells nobody."""


@dataclass(frozen=True)
class Labelled:
    # Paths [N] as bytes, which forked loaders share where they would copy Python strings; or pixels [N, H, W(, C)].
    images: np.ndarray
    labels: np.ndarray  # int64 [N], indices into `classes`
    classes: list[str]

    @classmethod
    def of_files(cls, paths: Sequence[str], names: Sequence[str]) -> "Labelled":
        classes = sorted(set(names))
        if all(name.isdecimal() and len(name) < 20 for name in classes):
            classes.sort(key=int)
        index = {name: label for label, name in enumerate(classes)}
        labels = np.array([index[name] for name in names], np.int64)
        return cls(np.array([os.fsencode(path) for path in paths]), labels, classes)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Labelled":
        """The given rows, which are in ascending order."""
        return self if len(rows) == len(self) else Labelled(self.images[rows], self.labels[rows], self.classes)


class Source(ABC):
    @abstractmethod
    def read(self, split: str) -> Labelled | None:
        """`train`, `val` or `test`, without touching the other two; None if the source has no such split."""

    def test_files(self) -> list[str]:
        """The test split's paths, found without opening them."""
        return []


def are_files(images: np.ndarray) -> bool:
    return images.dtype.kind == "S"


def tidy(name: str) -> str:
    """A name as valid, composed Unicode: macOS stores é as e and an accent, and old archives hold stray bytes."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text).strip()


def some(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
