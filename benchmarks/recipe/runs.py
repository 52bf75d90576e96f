"""Trials for the recipe's benchmark: in this process, on one CPU thread, with each data set loaded once."""

import math
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from torch import nn

from ablate.data.loading import open_dataset
from ablate.models.families import architecture_of
from ablate.models.pretrained.weights import read_weights
from ablate.study.data import DataSpec
from ablate.study.recipes import RECIPES, recipe_defaults
from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches
from ablate.training.trainer import Diverged, Trainer

Section = Mapping[str, Any]


@dataclass(frozen=True)
class Result:
    accuracy: float  # on validation after the last epoch, in percent; NaN if training diverged
    seconds: float  # of CPU time, to build and train the model


@cache
def images(source: str, **settings: Any) -> Batches:
    return Batches(open_dataset(DataSpec(source=source, **settings)), "cpu")


@cache
def digits() -> Batches:
    """scikit-learn's 1,797 digits, enlarged from 8 to 16 pixels. A third of them validate."""
    found = load_digits()
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "digits.npz")
        np.savez(file, train_images=(found.images * 255 / 16).round().astype(np.uint8), train_labels=found.target)
        return images(str(file), image_size=16, val_fraction=1 / 3)


def trial(
    data: Batches, model: Section, train: Section, seed: int, build: Callable[[], nn.Module] | None = None
) -> Result:
    """Train as a study would, but with no `auto`. `build` makes another library's network in place of `model`'s."""
    dataset, recipe = data.dataset, TrainSpec(**recipe_defaults(RECIPES, model, train) | dict(train))
    architecture: Any = SimpleNamespace(uses_outside_code=True, build=lambda _: build())
    if not build:
        architecture = architecture_of(model, dataset.image_size, dataset.channels, len(dataset.classes))
    weights = read_weights(model["weights"]) if "weights" in model else None
    started = time.process_time()
    trainer = Trainer(architecture, recipe, seed, data, pretrained=weights)
    try:
        for _ in range(recipe.epochs):
            trainer.train_epoch()
        seconds = time.process_time() - started
        return Result(100 * (trainer.predict(dataset.val).argmax(1) == dataset.val.labels).mean(), seconds)
    except Diverged:
        return Result(math.nan, time.process_time() - started)


def mean(results: Iterable[Result]) -> Result:
    accuracies, seconds = zip(*((result.accuracy, result.seconds) for result in results), strict=True)
    return Result(fmean(accuracies), fmean(seconds))


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" + "|--:" * (len(titles) - 1) + "|")


def row(*cells: str | int | float) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
