"""Which test split a study has now, and so which confirmations answer it."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ablate.data.dataset import Dataset, Split
from ablate.data.loading import open_test
from ablate.data.other_tests import open_other_tests
from ablate.data.sources.factory import factory_datasets
from ablate.errors import InputError
from ablate.formatting import setting
from ablate.plan.datasets import OpenData
from ablate.plan.loading import study_of_run
from ablate.plan.opening import to_train_again
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.migrations import UNKNOWN_TEST
from ablate.store.predictions import SplitLabels, labels_of_split
from ablate.store.records import Manifest, ScoredSplit, TrialRecord
from ablate.study.data import DataSpec
from ablate.study.study import Study

UNREADABLE_TEST = "unreadable"
# These `data` keys say where the images lie. What they lead to is checked by its content.
SOURCE_KEYS = ("source", "factory", "images", "columns", "exclude")
STORAGE_KEYS = ("root", "cache_bytes")


def _changed_keys(manifest: Manifest, study: Study) -> list[str]:
    before = manifest.study["data"]
    return [key for key, value in study.filled_in()["data"].items() if before.get(key, value) != value]


def setting_changes(manifest: Manifest, study: Study) -> list[str]:
    """Those that do more than say where the data lies."""
    before, after = manifest.study["data"], study.filled_in()["data"]
    keys = [key for key in _changed_keys(manifest, study) if key not in (*SOURCE_KEYS, *STORAGE_KEYS)]
    return [f"data.{key}: was {setting(before[key])}, now {setting(after[key])}" for key in keys]


def group_changes(folder: RunFolder, manifest: Manifest, dataset: Dataset) -> list[str]:
    """The intervals of the run's own trials rest on the groups of its validation images."""
    if dataset.group != manifest.data.group:
        return [f"data.group: was {manifest.data.group or 'none'}, now {dataset.group or 'none'}"]
    truth, groups = folder.predictions.labels(manifest.data.fingerprint), dataset.val.groups
    if truth and truth.groups is not None and groups is not None and not np.array_equal(truth.groups, groups):
        return [f"data.group: the values of {dataset.group} have changed; run the study again first"]
    return []


def with_test_split(manifest: Manifest, test: Split | None, spec: DataSpec) -> Manifest:
    """The manifest of a run whose test split is this one."""
    if test is None:
        return _showing(manifest, None)
    fits = {name: split.fit for name, split in manifest.test_splits.items() if split.images == test.fingerprint}
    known = (name for name, fit in fits.items() if fit == spec.fit or not test.fit_matters)
    name = next(known, hashlib.sha256(f"{test.fingerprint} {spec.fit}".encode()).hexdigest()[:16])
    seeds = manifest.test_splits[name].seeds if name in manifest.test_splits else {}
    split = ScoredSplit(images=test.fingerprint, fit=spec.fit, source=spec.origin, seeds=seeds)
    return _showing(manifest.model_copy(update={"test_splits": manifest.test_splits | {name: split}}), name)


def with_tests(manifest: Manifest, data: OpenData) -> Manifest:
    """The manifest of a data set whose test sets are those that have been opened."""
    others = {name: split.fingerprint for name, split in data.other_tests.items()}
    return with_test_split(manifest, data.test, data.study.spec.data).model_copy(update={"other_tests": others})


def with_unscored_reopened(manifest: Manifest, records: list[TrialRecord]) -> list[TrialRecord]:
    """A confirmation keeps no weights, so one that lacks a test set is trained again on its seed."""

    def lacks_one(record: TrialRecord) -> bool:
        wanted = manifest.on(record.dataset).other_tests.values()
        return record.status == "complete" and not record.other_test_scores.keys() >= set(wanted)

    return [to_train_again(record) if lacks_one(record) else record for record in records]


def _showing(manifest: Manifest, name: str | None) -> Manifest:
    """The seeds that were asked for are kept with the split that is left, for when it comes back."""
    if name == (was := manifest.test_fingerprint):
        return manifest
    splits = dict(manifest.test_splits)
    if was in splits:
        splits[was] = splits[was].model_copy(update={"seeds": manifest.confirm_seeds})
    seeds = splits[name].seeds if name in splits else {}
    return manifest.model_copy(update={"test_fingerprint": name, "test_splits": splits, "confirm_seeds": seeds})


def present_tests(old: Snapshot, new: Manifest, data: OpenData) -> tuple[Manifest, OpenData]:
    """For `ablate run`: a data set's manifest with its test sets, which are opened if it has been confirmed."""
    if data.id and data.id not in old.manifest.datasets:
        return new, data
    manifest, spec = old.manifest.on(data.id), data.study.spec.data
    unverifiable = manifest.test_fingerprint == UNKNOWN_TEST and not setting_changes(manifest, data.study)
    if any(record.phase == "confirm" and record.dataset == data.id for record in old.records) and not unverifiable:
        try:  # A fault stops no training, and is for `ablate confirm` to explain.
            data = replace(data, test=open_test(spec, data.dataset, datasets=data.user_datasets))
            with suppress(InputError):
                others = open_other_tests(spec, data.dataset, data.test, folder=data.study.folder)
                data = replace(data, other_tests=others)
            manifest = with_tests(manifest, data)
        except InputError:
            manifest = _showing(manifest, UNREADABLE_TEST)
    shown = ("test_fingerprint", "test_splits", "other_tests", "confirm_seeds")
    return new.model_copy(update={name: getattr(manifest, name) for name in shown}), data


def require_own_test(folder: RunFolder, manifest: Manifest, data: OpenData, test: Split | None) -> None:
    """Data that has moved holds the test split that the study's own source holds, or held when it was last read."""
    study, dataset = data.study, data.dataset
    if not set(SOURCE_KEYS) & set(_changed_keys(manifest, study)):
        return
    last = manifest.test_splits.get(manifest.test_fingerprint or "")
    expected = last.images if last else None
    with suppress(InputError):  # it is gone
        own = study_of_run(folder, dataset=data.id)
        if own.spec.data.factory or os.path.exists(own.spec.data.source):  # noqa: PTH110 - so nothing is downloaded
            found = open_test(own.spec.data, dataset, datasets=factory_datasets(own))
            expected = expected if found is None else found.fingerprint
    if expected and (test is None or test.fingerprint != expected):
        raise InputError(
            f"{study.spec.data.origin} does not hold the test split of {manifest.data.source}, the study's source.\n"
            "To score on it, give it as the `data` of the study, run that again, and then confirm."
        )


def labels_of(views: Mapping[str | None, Manifest], data: Iterable[OpenData]) -> dict[str, SplitLabels]:
    """Of every split that is scored, by fingerprint."""
    labels = {}
    for each in data:
        labels[each.dataset.fingerprint] = labels_of_split(each.dataset.val)
        for fold in each.dataset.folds:
            labels[fold.fingerprint] = labels_of_split(each.dataset.val.take(np.flatnonzero(fold.held_out)))
        if each.test and (name := views[each.id].test_fingerprint):
            labels[name] = labels_of_split(each.test)
        labels |= {split.fingerprint: labels_of_split(split) for split in each.other_tests.values()}
    return labels
