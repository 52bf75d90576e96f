"""The sources that have names: the shipped sample, and four data sets that torchvision downloads."""

import gzip
import zlib
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np

from ablate.data import fashion_mnist_sample
from ablate.data.sources.npz import NpzFile
from ablate.data.sources.source import LabelledImages, Notify, Source
from ablate.errors import InputError

TORCHVISION_NAMES = {"fashion_mnist": "FashionMNIST", "mnist": "MNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
# These two use the same file names, and Debian compresses them again, so checksums cannot tell them apart.
FIRST_LABELS = {
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4): "mnist",
    (7, 2, 1, 0, 4, 1, 4, 9, 5, 9): "mnist",
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): "fashion_mnist",
    (9, 2, 1, 1, 6, 1, 4, 6, 5, 7): "fashion_mnist",
}


class FashionMnistSample(NpzFile):
    def read(self, split: str) -> LabelledImages | None:
        part = super().read(split)
        return part and replace(part, classes=fashion_mnist_sample.CLASSES)


def read_idx(path: Path) -> np.ndarray:
    """A gzipped file in MNIST's format: two zeros, 8 for uint8, the number of dimensions, their sizes, the values."""
    try:
        with gzip.open(path) as file:
            magic = file.read(4)
            if len(magic) != 4 or magic[:3] != b"\0\0\x08":
                raise ValueError("it is not in the IDX format")
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4")
            return np.frombuffer(file.read(70_000 * 28 * 28), np.uint8).reshape(shape)  # no split is larger
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}); replace or delete it") from error


class TorchvisionSource(Source):
    def __init__(self, name: str, root: Path, notify: Notify) -> None:
        from torchvision import datasets

        self.name, self.root, self.notify = name, root, notify
        self.kind = getattr(datasets, TORCHVISION_NAMES[name])

    def read(self, split: str) -> LabelledImages | None:
        if split == "val":
            return None
        if files := self._gz_files("train" if split == "train" else "t10k"):
            images, labels = map(read_idx, files)
            if images.ndim != 3 or labels.shape != images.shape[:1] or (labels >= len(self.kind.classes)).any():
                raise InputError(f"{files[1]} does not hold the labels of {files[0]}")
            return LabelledImages(images, labels.astype(np.int64), list(self.kind.classes))
        data = self._open(train=split == "train")
        return LabelledImages(np.asarray(data.data), np.asarray(data.targets).astype(np.int64), list(data.classes))

    def _gz_files(self, prefix: str) -> list[Path]:
        """The published files, read in place: torchvision would unpack them, and the folder may be read-only."""
        if self.name not in FIRST_LABELS.values():
            return []
        for folder in (self.root / TORCHVISION_NAMES[self.name] / "raw", self.root):
            files = [folder / f"{prefix}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1")]
            if all(file.is_file() for file in files):
                found = FIRST_LABELS.get(tuple(read_idx(files[1]).ravel()[:10].tolist()), self.name)
                if found == self.name:
                    return files
                self.notify(f"The files in {folder} are {found}, not {self.name}, and are not used.")
        return []

    def _open(self, train: bool) -> Any:
        try:
            return self.kind(self.root, train=train)
        except RuntimeError:  # torchvision's way to say that the files are absent or damaged
            self.notify(f"Downloading {self.name} to {self.root}")
        try:
            return self.kind(self.root, train=train, download=True)
        except (OSError, RuntimeError, HTTPException) as error:
            raise InputError(
                f"{self.name} is not in {self.root} and could not be downloaded there: {' '.join(str(error).split())}\n"
                "If this machine is offline, set data.root to a folder that holds a copy, "
                "or use data.source: fashion_mnist_sample, which ships with ablate."
            ) from error
