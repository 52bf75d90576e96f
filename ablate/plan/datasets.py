"""A study's data sets, each with its own planner. It has one, unless keys of `data` are conditions."""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ablate.console import notify
from ablate.data.dataset import Dataset, Split
from ablate.data.sources.factory import factory_datasets
from ablate.data.sources.torch_datasets import UserDatasets
from ablate.errors import InputError
from ablate.formatting import counted, setting
from ablate.models.export.config import read_config
from ablate.plan.augmenting import with_augmentation
from ablate.plan.planner import Planner
from ablate.plan.scoring import with_scoring
from ablate.store.folder import Snapshot
from ablate.store.records import Manifest, TrialRecord
from ablate.study.study import Study, absolute_path
from ablate.study.train import LENGTH

FEW_IMAGES, FEW_GROUPS = 100, 20  # of validation. With fewer, a score is uncertain by some ten points.


@dataclass(frozen=True, eq=False)
class OpenData:
    dataset: Dataset
    planner: Planner  # its study has this data set's `data` section
    user_datasets: UserDatasets | None
    test: Split | None = None  # this and the next are opened only for a confirmation
    other_tests: Mapping[str, Split] = field(default_factory=dict)  # by name

    @property
    def id(self) -> str | None:
        return self.planner.dataset

    @property
    def study(self) -> Study:
        return self.planner.study


def dataset_id(fingerprint: str, settings: Mapping[str, Any]) -> str:
    """`crop_from` changes what is trained on, and no image of the fingerprint."""
    return fingerprint if settings["crop_from"] == "original" else f"{fingerprint}-{settings['crop_from']}"


def with_dataset_ids(old: Snapshot) -> Snapshot:
    """A run as one of several data sets."""
    manifest = old.manifest
    own = dataset_id(manifest.data.fingerprint, manifest.study["data"])
    if not manifest.datasets:
        manifest = manifest.model_copy(update={"datasets": {own: manifest.data_part}})
    records = [record if record.dataset else record.model_copy(update={"dataset": own}) for record in old.records]
    return replace(old, manifest=manifest, records=records)


def planned(study: Study, dataset: Dataset, user_datasets: UserDatasets | None, id: str | None = None) -> OpenData:
    return OpenData(dataset, Planner(study, dataset.channels, len(dataset.classes), dataset.classes, id), user_datasets)


def open_data(
    study: Study,
    opener: Callable[[Study, UserDatasets | None], Dataset],
    user_datasets: UserDatasets | None = None,
    stored: Sequence[TrialRecord] = (),
) -> list[OpenData]:
    """In the order of the levels. `stored` are the run's trials."""
    has_several = bool(study.space.of_data.factors) or any(record.dataset for record in stored)
    studies, made = study.on_each_dataset(), dict[str | None, UserDatasets | None]()
    for each in studies:
        if (factory := each.spec.data.factory) not in made:
            made[factory] = factory_datasets(each) if user_datasets is None else user_datasets
    datasets = [opener(each, made[each.spec.data.factory]) for each in studies]
    found: dict[str | None, OpenData] = {}
    for each, dataset in zip(studies, datasets, strict=True):
        id = dataset_id(dataset.fingerprint, each.filled_in()["data"]) if has_several else None
        if id in found:
            level, twin = each.data_level, found[id].study.data_level
            key = next(key for key in level if level[key] != twin[key])
            why = f"{_in_words(twin)} and {_in_words(level)} give the same images"
            raise study.document.error([(f"space.{key}", why)])
        each = with_scoring(each, dataset, datasets)
        each = with_augmentation(each, dataset, [record for record in stored if record.dataset == id])
        found[id] = planned(each, dataset, made[each.spec.data.factory], id)
        _warn_if_average_lags(each, dataset)
        for teacher in dict.fromkeys(name for _, name in each.values_of("train.teacher")):
            with suppress(InputError):  # the planner reports it, with its line
                _warn_if_teacher_saw_validation(each, dataset, teacher)
    if study.factors:
        _warn_if_too_small(list(found.values()), {record.dataset for record in stored})
    return list(found.values())


def _in_words(level: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}: {setting(value)}" for key, value in level.items())


def _size_if_too_small(dataset: Dataset) -> str | None:
    images, groups = len(dataset.val), dataset.val.groups
    units = images if groups is None else len(np.unique(groups))
    if dataset.folds or (images >= FEW_IMAGES and units >= FEW_GROUPS):
        return None
    return counted(images, "image") + (f" of {units:,} values of {dataset.group}" if units < images else "")


def _warn_if_too_small(data: list[OpenData], begun: Container[str | None]) -> None:
    """Once for the data sets that have as few validation images, by the levels that these have in common."""
    sizes = {each: _size_if_too_small(each.dataset) for each in data if each.id not in begun}
    for size in dict.fromkeys(filter(None, sizes.values())):
        levels = [each.study.data_level for each in sizes if sizes[each] == size]
        shared = {key: value for key, value in levels[0].items() if all(level[key] == value for level in levels)}
        where = f" with {_in_words(shared)}" if shared else ""
        notify(
            f"Validation has only {size}{where}, which is too few to tell models apart. "
            "To validate on every image, add `folds: 5` under `data`."
        )


def _warn_if_average_lags(study: Study, dataset: Dataset) -> None:
    train, decays = study.spec.train, [decay for _, decay in study.values_of("train.ema")]
    epochs = max((epochs for _, epochs in study.values_of(LENGTH)), default=train.epochs)
    steps = epochs * train.steps_per_epoch(len(dataset.train))
    if decays and (span := round(1 / (1 - max(decays)))) > steps / 2:
        notify(
            f"`train.ema: {max(decays):g}` spans about {counted(span, 'step')}, and a trial takes {steps:,}. "
            "So the weights that are scored include barely trained ones: lower it."
        )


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


def with_views(views: Mapping[str | None, Manifest], earlier: Manifest | None) -> Manifest:
    """One manifest from that of each data set. Those that only the `earlier` one has are kept, with their trials."""
    parts = {id: view.data_part for id, view in views.items() if id}
    others = {id: part for id, part in earlier.datasets.items() if id not in parts} if earlier else {}
    return next(iter(views.values())).model_copy(update={"datasets": parts | others})
