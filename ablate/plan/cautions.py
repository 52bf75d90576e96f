"""Warnings that a study's scores on a data set may mislead."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ablate.console import notify
from ablate.data.dataset import Dataset
from ablate.errors import InputError
from ablate.formatting import counted, setting
from ablate.models.export.config import read_config
from ablate.study.study import Study, absolute_path
from ablate.study.train import LENGTH

FEW_IMAGES, FEW_GROUPS = 100, 20  # of validation. With fewer, a score is uncertain by some ten points.


def level_in_words(level: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}: {setting(value)}" for key, value in level.items())


def _size_if_too_small(dataset: Dataset) -> str | None:
    images, groups = len(dataset.val), dataset.val.groups
    units = images if groups is None else len(np.unique(groups))
    if dataset.folds or (images >= FEW_IMAGES and units >= FEW_GROUPS):
        return None
    return counted(images, "image") + (f" of {units:,} values of {dataset.group}" if units < images else "")


def warn_if_too_small(data: Sequence[tuple[Study, Dataset]]) -> None:
    """Once for the data sets that have as few validation images, by the levels that these have in common."""
    levels_by_size: dict[str, list[Mapping[str, Any]]] = {}
    for study, dataset in data:
        if size := _size_if_too_small(dataset):
            levels_by_size.setdefault(size, []).append(study.data_level)
    for size, levels in levels_by_size.items():
        shared = {key: value for key, value in levels[0].items() if all(level[key] == value for level in levels)}
        where = f" with {level_in_words(shared)}" if shared else ""
        notify(
            f"Validation has only {size}{where}, which is too few to tell models apart. "
            "To validate on every image, add `folds: 5` under `data`."
        )


def warn_if_average_lags(study: Study, dataset: Dataset) -> None:
    train, decays = study.spec.train, [decay for _, decay in study.values_of("train.ema")]
    epochs = max((epochs for _, epochs in study.values_of(LENGTH)), default=train.epochs)
    steps = epochs * train.steps_per_epoch(len(dataset.train))
    if decays and (span := round(1 / (1 - max(decays)))) > steps / 2:
        notify(
            f"`train.ema: {max(decays):g}` spans about {counted(span, 'step')}, and a trial takes {steps:,}. "
            "So the weights that are scored include barely trained ones: lower it."
        )


def warn_if_teachers_saw_validation(study: Study, dataset: Dataset) -> None:
    for teacher in dict.fromkeys(name for _, name in study.values_of("train.teacher")):
        with suppress(InputError):  # the planner reports it, with its line
            _warn_if_teacher_saw_validation(study, dataset, teacher)


def _warn_if_teacher_saw_validation(study: Study, dataset: Dataset, teacher: str) -> None:
    """An export lists no images, so only the very same split shows that it did not."""
    origin = read_config(absolute_path(study.folder, teacher)).origin
    if study.spec.data.train_on_val:  # such scores are marked wherever they are shown
        return
    if origin.get("trained_on_val"):
        notify(f"The teacher {teacher} was trained on its validation images, so its students may score too high.")
    elif dataset.folds:
        notify(
            f"The folds validate on every image. If the teacher {teacher} was trained on any, its students may score "
            "too high: compare them on a test split, with `ablate confirm`."
        )
    elif origin.get("data_fingerprint") != dataset.fingerprint:
        notify(
            f"The teacher {teacher} had other `data` than this study. If it was trained on any of these validation "
            "images, its students may score too high."
        )
