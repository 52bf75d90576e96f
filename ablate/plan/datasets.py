"""A study's data sets, each with its own planner. It has one, unless keys of `data` are conditions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ablate.data.dataset import Dataset, Split
from ablate.data.sources.factory import factory_datasets
from ablate.data.sources.torch_datasets import UserDatasets
from ablate.plan.augmenting import with_augmentation
from ablate.plan.cautions import (
    level_in_words,
    warn_if_average_lags,
    warn_if_teachers_saw_validation,
    warn_if_too_small,
)
from ablate.plan.planner import Planner
from ablate.plan.scoring import with_scoring
from ablate.store.folder import Snapshot
from ablate.store.records import Manifest, TrialRecord
from ablate.study.study import Study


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
            why = f"{level_in_words(twin)} and {level_in_words(level)} give the same images"
            raise study.document.error([(f"space.{key}", why)])
        each = with_scoring(each, dataset, datasets)
        each = with_augmentation(each, dataset, [record for record in stored if record.dataset == id])
        found[id] = planned(each, dataset, made[each.spec.data.factory], id)
        warn_if_average_lags(each, dataset)
        warn_if_teachers_saw_validation(each, dataset)
    if study.factors:
        begun = {record.dataset for record in stored}
        warn_if_too_small([(each.study, each.dataset) for each in found.values() if each.id not in begun])
    return list(found.values())


def with_views(views: Mapping[str | None, Manifest], earlier: Manifest | None) -> Manifest:
    """One manifest from that of each data set. Those that only the `earlier` one has are kept, with their trials."""
    parts = {id: view.data_part for id, view in views.items() if id}
    others = {id: part for id, part in earlier.datasets.items() if id not in parts} if earlier else {}
    return next(iter(views.values())).model_copy(update={"datasets": parts | others})
