"""Print the figures in docs/benchmarks.md: `OMP_NUM_THREADS=1 python -m tests.data.measure [FOLDER]`.

Times are CPU times. FOLDER is an image folder, which is checked twice at 32 px.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from ablate.data.description import describe
from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches
from tests.data.made_up import noise, opened, save, spec

RECIPES = {
    "none": {},
    "pad crop and flip": {"crop": "pad", "flip": True},
    "all": {"crop": "resized", "flip": True, "randaugment": 9, "mixup": 0.8, "cutmix": 1.0, "erasing": 0.25},
}


def cpu_seconds(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def drain(batches, recipe):
    for _ in batches.train(TrainSpec(**recipe), 0, 0):
        pass


def streamed_growth(root):
    """The pixels of one epoch, and the most memory that this process and two loaders gained during it, in MB."""
    data, process = opened(root, image_size=224, cache_bytes=1), psutil.Process()
    start, peak = process.memory_info().rss, 0
    for number, _ in enumerate(Batches(data, "cpu", workers=2).train(TrainSpec(crop="resized", flip=True), 0, 0)):
        if number % 4 == 0:
            loaders = sum(child.memory_full_info().uss for child in process.children())
            peak = max(peak, process.memory_info().rss - start + loaders)
    return len(data.train) * 3 * 224**2 / 1e6, peak / 1e6


def main():
    for folder in sys.argv[1:]:
        first, second = (cpu_seconds(describe, spec(folder, image_size=32)) for _ in range(2))
        print(f"{folder}: checked in {first:.2f} s, and again in {second:.2f} s")
    batches = Batches(opened("fashion_mnist_sample", image_size=32), "cpu")
    for name, recipe in RECIPES.items():
        print(f"augmentation, {name}: {10_000 / min(cpu_seconds(drain, batches, recipe) for _ in range(3)):,.0f}/s")
    for count in (800, 8000):
        with tempfile.TemporaryDirectory() as root:
            for index in range(count):
                save(Path(root, str(index % 10), f"{index}.jpg"), noise(index, (32, 32, 3)))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:  # with no freed memory to reuse
                pixels, growth = fresh.submit(streamed_growth, root).result()
            print(f"{count} files: streamed {pixels:,.0f} MB in {growth:,.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ABLATE_CACHE_DIR"] = cache
        main()
