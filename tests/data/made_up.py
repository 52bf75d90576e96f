"""Small data sets written to disk."""

import numpy as np
from PIL import Image

from ablate.data.dataset import open_dataset
from ablate.study.data import DataSpec


def noise(seed, shape=(8, 8, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def folder(root, counts, shape=(8, 8, 3)):
    """`counts` maps a folder under `root` to its number of images, all different."""
    for number, (name, count) in enumerate(counts.items()):
        for index in range(count):
            save(root / name / f"{index}.png", noise([number, index], shape))
    return root


def npz(path, train=23, val=7, shape=(8, 8, 3), classes=3, **changes):
    arrays = {
        "train_images": noise(0, (train, *shape)),
        "train_labels": np.arange(train) % classes,
        "val_images": noise(1, (val, *shape)),
        "val_labels": np.arange(val) % classes,
    }
    np.savez(path, **{key: value for key, value in (arrays | changes).items() if value is not None})
    return path


def spec(source, **settings):
    return DataSpec(**{"source": str(source), "image_size": 8} | settings)


def opened(source, notify=lambda message: None, **settings):
    return open_dataset(spec(source, **settings), notify)
