"""Make the sample: `python -m ablate.data.fashion_mnist_sample.make FOLDER_OF_GZ_FILES OUT.npz`."""

import sys
from pathlib import Path

import numpy as np

from ablate.data.fashion_mnist_sample import CLASSES
from ablate.data.sources.named import read_idx

# Per split: the file, and which of each class's images in that file's order. The files are already shuffled.
SPLITS = {"train": ("train", slice(0, 1000)), "val": ("train", slice(1000, 1200)), "test": ("t10k", slice(0, 200))}


def sample(folder: Path) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for split, (prefix, part) in SPLITS.items():
        images = read_idx(folder / f"{prefix}-images-idx3-ubyte.gz")
        labels = read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")
        rows = np.sort(np.concatenate([np.flatnonzero(labels == label)[part] for label in range(len(CLASSES))]))
        arrays |= {f"{split}_images": images[rows], f"{split}_labels": labels[rows]}
    return arrays


if __name__ == "__main__":
    np.savez_compressed(sys.argv[2], allow_pickle=False, **sample(Path(sys.argv[1])))
