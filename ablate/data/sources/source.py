"""What every source gives: labelled images, a split at a time."""

import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ablate.errors import InputError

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
    # Paths [N] as bytes, which forked loaders share where they would copy Python strings; or pixels [N, H, W(, C)];
    # or objects [N], each an image or a call that gives one.
    images: np.ndarray
    labels: np.ndarray  # int64 [N], indices into `classes`
    classes: list[str]
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # text [N], of those that may be groups

    @classmethod
    def named(cls, images: np.ndarray, names: Sequence[str], columns: Mapping[str, Sequence[str]]) -> "Labelled":
        """From each image's class name. Classes are in alphabetical order, or numerical if all are whole numbers."""
        classes = sorted(set(names))
        if all(name.isdecimal() and len(name) < 20 for name in classes):
            classes.sort(key=int)
        index = {name: label for label, name in enumerate(classes)}
        labels = np.array([index[name] for name in names], np.int64)
        return cls(images, labels, classes, {name: np.array(cells, str) for name, cells in columns.items()})

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Labelled":
        """The given rows, which are in ascending order."""
        if len(rows) == len(self):
            return self
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        return Labelled(self.images[rows], self.labels[rows], self.classes, columns)


class Source(ABC):
    @abstractmethod
    def read(self, split: str) -> Labelled | None:
        """`train`, `val` or `test`, without touching the other two; None if the source has no such split."""

    def test_files(self) -> list[str]:
        """The test split's paths, found without opening them."""
        return []


class NoLabels(Source):
    """A contest's test images."""

    def read(self, split: str) -> Labelled | None:
        return None


class BySplit(Source):
    """A source for each split, opened on demand. The training one may hold the others too, by a split column."""

    def __init__(self, openers: Mapping[str, Callable[[], Source]]) -> None:
        self.openers = openers
        self.opened: dict[str, Source] = {}

    def _source(self, split: str) -> Source:
        split = split if split in self.openers else "train"
        if split not in self.opened:
            self.opened[split] = self.openers[split]()
        return self.opened[split]

    def read(self, split: str) -> Labelled | None:
        part = self._source(split).read(split)
        if split == "train" or split not in self.openers:
            return part
        marked = self._source("train").read(split)
        if part and marked:
            raise InputError(
                f"the {split} split is given twice, by its own files and by a column of the training rows; "
                "remove those files, or ignore the column with `columns: {split: none}` under `data`"
            )
        return part or marked

    def test_files(self) -> list[str]:
        try:
            return self._source("test").test_files()
        except InputError:  # a fault of the test split does not stop a search
            return []


def as_files(paths: Sequence[str]) -> np.ndarray:
    return np.array([os.fsencode(path) for path in paths])


def are_files(images: np.ndarray) -> bool:
    return images.dtype.kind == "S"


def name_of(images: np.ndarray, row: int) -> str:
    if are_files(images):
        return tidy(os.fsdecode(images[row]))
    return getattr(images[row], "name", f"image {row}")


def tidy(name: str) -> str:
    """A name as valid, composed Unicode: macOS stores é as e and an accent, and old archives hold stray bytes."""
    if name.isascii():
        return name.strip()
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text).strip()


def words(name: str) -> list[str]:
    """`PatientID`, `patient_id` and `Patient id 2` all give patient and id."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def squeezed(name: str) -> str:
    """A header in lower case, without spaces or punctuation."""
    return "".join(filter(str.isalnum, name.lower()))


def split_in(name: str) -> str | None:
    """The one split that a name such as `train_images` or `val-00001.parquet` mentions."""
    found = {SPLIT_NAMES.get(word.removesuffix("set")) for word in words(name)} - {None}
    return found.pop() if len(found) == 1 else None


def plain(cell: str) -> str:
    """pandas and spreadsheets write 3 as 3.0 once its column has had a gap."""
    return match[1] if (match := re.fullmatch(r"(\d+)[.,]0{1,2}", cell)) else " ".join(cell.split())


def distinct(names: Sequence[object]) -> list[str]:
    """Two classes of one name, as ImageNet's two cranes are, stay two."""
    counts = Counter(texts := [tidy(str(name)) for name in names])
    return [text if counts[text] == 1 else f"{text} ({at})" for at, text in enumerate(texts)]


def is_blank(cell: str) -> bool:
    """Empty, a word for a missing value, or a spreadsheet's #N/A or #REF!."""
    return cell.lower() in ("", "na", "n/a", "nan", "null", "-", "?") or bool(re.fullmatch(r"#[A-Z/0]+[!?]?", cell))


def some(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
