"""The host's work for a step's batch, which bounds how fast a GPU can be fed: `python -m benchmarks.speed_host`.

It needs no GPU. The pixels count as lying on the device, and chunks are as long as they are on a GPU. Times are CPU
times, the least of several epochs.
"""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ablate.data.dataset import Dataset
from ablate.data.preparation import Preparation
from ablate.data.splits import Split
from ablate.study.train import TrainSpec
from ablate.training.batches import batches as module
from ablate.training.batches.batches import Batches, Chunk

BATCH = 64
LAUNCH_MS = 0.01  # assumed for each operation or copy that reaches a GPU; a view is taken to cost a fifth of that
FULL = {"flip": True, "randaugment": 9, "mixup": 0.8, "cutmix": 1.0, "erasing": 0.25}
RECIPES: dict[str, dict[str, object]] = {
    "none": {},
    "pad crop and flip": {"crop": "pad", "flip": True},
    "full, pad crop": {"crop": "pad", **FULL},
    "full, resized crop": {"crop": "resized", **FULL},
}


class Counted(TorchDispatchMode):
    launches = views = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.views += func.is_view
        self.launches += not func.is_view
        return func(*args, **(kwargs or {}))


def made_up(count: int, channels: int, side: int, classes: int = 100) -> Dataset:
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(count, channels, side, side), dtype=np.uint8)
    split = Split(pixels, rng.integers(classes, size=count), np.zeros(count, np.uint64), False)
    preparation = Preparation(image_size=(side, side), channels=channels, fit="stretch")
    return Dataset(
        list(map(str, range(classes))),
        preparation,
        [0.5] * channels,
        [0.3] * channels,
        "",
        split,
        split.take(np.arange(1)),
    )


def least_ms(epoch: Callable[[], Iterable[object]], repeats: int = 7) -> float:
    def once() -> float:
        start = time.process_time()
        for _ in epoch():
            pass
        return 1000 * (time.process_time() - start)

    return min(once() for _ in range(repeats))


def per_step(dataset: Dataset, recipe: TrainSpec) -> tuple[float, float, float]:
    """Milliseconds without the operations on images, the operations launched, and milliseconds with their launches."""
    with patch.object(module, "_free_bytes", lambda _: math.inf):
        batches = Batches(dataset, "cpu")
    steps = math.ceil(len(dataset.train) / recipe.batch_size)
    with patch.object(module, "CPU_CHUNK_BYTES", module.GPU_CHUNK_BYTES):
        with Counted() as counted:
            for _ in batches.train(recipe, 0, 0):
                pass
        # What is left is the order, every draw and argument, and their packing for the device.
        with patch.object(Batches, "_made", lambda *_: Chunk):
            host = least_ms(lambda: batches.train(recipe, 0, 0))
    launching = LAUNCH_MS * (counted.launches + counted.views / 5)
    return host / steps, counted.launches / steps, (host + launching) / steps


def main() -> None:
    torch.set_num_threads(1)
    print(f"Per step of {BATCH} images of 32 px; a launch is taken to cost {LAUNCH_MS} ms.")
    print("| Images | Augmentation | Host, ms | Launches | With launches, ms |\n|---|---|--:|--:|--:|")
    for name, channels in (("colour", 3), ("grey", 1)):
        dataset = made_up(45_000, channels, 32)
        for augmentation, settings in RECIPES.items():
            host, launches, total = per_step(dataset, TrainSpec.model_validate({"batch_size": BATCH, **settings}))
            print(f"| {name} | {augmentation} | {host:.4f} | {launches:.1f} | {total:.4f} |")


if __name__ == "__main__":
    main()
