import csv

import numpy as np
import pytest
from PIL import Image


def write_patients(images, root, noise=0):
    """Half of the test images are of training patients, and only the test images are not square."""
    data, rng, rows = np.load(images), np.random.default_rng(0), [["path", "label", "split", "patient_id"]]
    root.mkdir()
    for split, count in (("train", 120), ("val", 40), ("test", 40)):
        for at in range(count):
            pixels, label = data[f"{split}_images"][at], data[f"{split}_labels"][at]
            if split == "test":
                pixels = np.pad(pixels, ((0, 0), (8, 8))) + rng.normal(0, noise, (16, 32))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"{split}{at}.png")
            owner = "train" if split == "test" and at < 20 else split
            rows.append([f"{split}{at}.png", f"c{label}", split, f"{owner}-{at // 4}"])
    with (root / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return root / "labels.csv"


@pytest.fixture(scope="session")
def sources(images, tmp_path_factory):
    """Two label files that differ in their test images alone."""
    root = tmp_path_factory.mktemp("patients")
    return {name: write_patients(images, root / name, noise) for name, noise in (("clean", 0), ("noisy", 60))}
