"""JPEGs with the ImageNet recipe on one core, beside timm's loader: `python -m benchmarks.speed.loader [FOLDER]`.

FOLDER has class folders of photographs. Without it, files like ImageNet's are cut from the three photographs that
scikit-learn and Matplotlib ship. Times are CPU times, with the files in the page cache: the least of several epochs,
in which the loaders take turns.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import timm.data
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from sklearn.datasets import load_sample_images

from ablate.data.loading import open_dataset
from ablate.study.data import DataSpec
from ablate.study.train import TrainSpec
from ablate.training.batches import waiting
from ablate.training.batches.batches import Batches

FILES, BATCH, SIDE, EPOCHS = 640, 64, 224, 4
SIZES = ((500, 375), (500, 375), (500, 333), (375, 500))  # width and height
QUALITIES = (95, 97, 98, 98)  # which give ImageNet's average of about 110 kB
RECIPE = TrainSpec(batch_size=BATCH, crop="resized", flip=True, randaugment=9, erasing=0.25, mixup=0.8, cutmix=1.0)


def write_photographs(root: Path, count: int) -> None:
    """Each is its own part of a photograph. Half keep their colour at full resolution, which is slower to decode."""
    portrait = Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    photographs = [*map(Image.fromarray, load_sample_images().images), portrait]
    rng = np.random.default_rng(0)
    for index in range(count):
        photograph, (width, height) = photographs[index % 3], SIZES[rng.integers(len(SIZES))]
        scale = min(photograph.width / width, photograph.height / height) * rng.uniform(0.85, 1)
        left, top = rng.random(2) * (photograph.width - scale * width, photograph.height - scale * height)
        image = photograph.resize((width, height), box=(left, top, left + scale * width, top + scale * height))
        (folder := root / str(index % 10)).mkdir(exist_ok=True)
        image.save(folder / f"{index}.jpg", quality=int(rng.choice(QUALITIES)), subsampling=int(rng.choice([0, 2])))


def timm_epoch(files: list[str], labels: list[int], classes: int, *, finish: bool) -> Callable[[], Iterable[object]]:
    """As timm's `train.py` sets it up. Its prefetcher leaves normalising and erasing to the device, unless `finish`."""

    class Files(torch.utils.data.Dataset[Any]):
        transform: Any = None

        def __len__(self) -> int:
            return len(files)

        def __getitem__(self, row: int) -> tuple[Any, int]:
            return self.transform(Image.open(files[row]).convert("RGB")), labels[row]

    loader = timm.data.create_loader(
        Files(),  # type: ignore[arg-type]
        (3, SIDE, SIDE),
        BATCH,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=RECIPE.erasing,
        re_mode="pixel",
        collate_fn=timm.data.FastCollateMixup(RECIPE.mixup, RECIPE.cutmix, num_classes=classes),
        num_workers=0,
        persistent_workers=False,
        device=torch.device("cpu"),
    )
    return lambda: loader if finish else loader.loader


def rates(root: Path) -> dict[str, float]:
    """Images a second."""
    dataset = open_dataset(DataSpec(source=str(root), image_size=SIDE, channels=3, fit="crop", cache_bytes=1))
    rows = len(dataset.train) - len(dataset.train) % BATCH
    files, labels = [os.fsdecode(path) for path in dataset.train.images], dataset.train.labels.tolist()
    print(f"{len(files):,} files, of {np.mean([Path(file).stat().st_size for file in files]) / 1e3:.0f} kB on average")
    batches, recipe = Batches(dataset, "cpu"), RECIPE.model_copy(update={"drop_last": True})

    def ours_unfinished() -> Iterator[object]:
        with patch.object(Batches, "_made", lambda *_: None):
            yield from batches.train(recipe, 0, 0)

    epochs: dict[str, Callable[[], Iterable[object]]] = {
        "ablate, the host's part": ours_unfinished,
        "timm, the host's part": timm_epoch(files, labels, len(dataset.classes), finish=False),
        "ablate, all on the core": lambda: batches.train(recipe, 0, 0),
        "timm, all on the core": timm_epoch(files, labels, len(dataset.classes), finish=True),
    }
    best = dict.fromkeys(epochs, 0.0)
    for name in [*epochs] * EPOCHS:
        start = time.process_time()
        for _ in epochs[name]():
            pass
        best[name] = max(best[name], rows / (time.process_time() - start))
    return best


def main(folder: str | None = None) -> None:
    torch.set_num_threads(1)
    waiting.WORTH_SAYING = 1  # nothing trains here
    with tempfile.TemporaryDirectory() as made, tempfile.TemporaryDirectory() as cache:
        os.environ["ABLATE_CACHE_DIR"] = cache
        if not folder:
            write_photographs(Path(made), FILES)
        for name, rate in rates(Path(folder or made)).items():
            print(f"{name}: {rate:,.0f} images a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
