"""Which images train and which validate, by labels, groups and paths alone: no image is decoded here."""

import os
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ablate.data.duplicates import rows_left
from ablate.data.groups import TURN_OFF, group_column, group_names, numbered
from ablate.data.sources.npz import Npz
from ablate.data.sources.source import Labelled, Notify, Source, some
from ablate.data.sources.tables.labels import IF_CLASSES, why_no_classes
from ablate.data.sources.torch_datasets import GivenDatasets
from ablate.data.splits import stratified, whole_groups
from ablate.errors import InputError
from ablate.study.data import DataSpec


@dataclass(frozen=True)
class Rows:
    train: Labelled
    val: Labelled
    val_held_out: bool  # from the training images, as the source has no validation split
    group: str | None


def choose_rows(source: Source, spec: DataSpec, notify: Notify) -> Rows:
    train, val = source.read("train"), source.read("val")
    if train is None or len(train.classes) < 2:
        raise InputError(f"{spec.origin} needs two classes or more; it has only {some(train.classes if train else [])}")
    if spec.labels == "checked" and isinstance(source, Npz | GivenDatasets):  # a label file checks its own column
        names = [train.classes[label] for label in train.labels.tolist()]
        if cause := why_no_classes(names, "labels"):
            raise InputError(f"the labels of {spec.origin} are {cause}. {IF_CLASSES}")
    if lone := [train.classes[label] for label in np.flatnonzero(np.bincount(train.labels) == 1)]:
        notify(f"Classes with one training image, which may be misspelt: {some([repr(name) for name in lone])}.")
    group = group_column(train, spec.group, notify)
    if group and (unnamed := group_names(train, group).count("")):
        notify(f"{unnamed:,} training images have no {group}; each counts as a group of its own.")
    if val_held_out := val is None:
        held = _held_out(train, group, spec)
        train, val = train.take(np.flatnonzero(~held)), train.take(np.flatnonzero(held))
    assert val is not None
    val = _without_files(relabel(val, train.classes, "validation"), source.test_files(), notify)
    if group:
        val = without_groups(val, group, set(group_names(train, group)), "validation", notify)
    kept = stratified(train.labels, spec.fraction, np.random.default_rng([spec.seed, 1]), least=1, spare=0)
    return Rows(train.take(np.flatnonzero(kept)), val, val_held_out, group)


def _held_out(train: Labelled, group: str | None, spec: DataSpec) -> np.ndarray:
    rng = np.random.default_rng([spec.seed, 0])
    if group and (groups := numbered(train, group, {})).max() + 1 < len(train):
        held = whole_groups(train.labels, groups, spec.val_fraction, rng)
        if len(set(train.labels[held].tolist())) < 2:
            raise InputError(
                f"{spec.origin} has too few values of {group} to hold out two classes and still train on every "
                f"class. Add more, or {TURN_OFF}; the score then says nothing of a new {group}"
            )
        return held
    held = stratified(train.labels, spec.val_fraction, rng, least=1, spare=1)
    if not held.any():
        raise InputError(f"{spec.origin} has one image of each class, which leaves none for validation")
    return held


def relabel(part: Labelled, classes: list[str], split: str) -> Labelled:
    """Match classes by name, so that one missing from this split shifts no label."""
    index = {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in part.classes if name not in index]:
        raise InputError(
            f"the {split} split has classes with no training images: {some([repr(name) for name in unknown])}; "
            f"the training classes are {some([repr(name) for name in classes], 10)}"
        )
    labels = np.array([index[name] for name in part.classes], np.int64)[part.labels]
    return replace(part, labels=labels, classes=classes)


def without_groups(part: Labelled, column: str, seen: Container[str | int], split: str, notify: Notify) -> Labelled:
    """A group that spans the user's own splits stays in the earlier one, as a copied image does."""
    if column not in part.columns:
        notify(f"The {split} split has no {column}, so its groups cannot be checked against training's.")
        return part
    shared = np.array([bool(name) and name in seen for name in group_names(part, column)])
    if shared.any():
        spanning = some(list(dict.fromkeys(part.columns[column][shared].tolist())))
        other = "training" if split == "validation" else "training or validation"
        if shared.all():
            raise InputError(
                f"every {column} of the {split} split is also in the {other} split: {spanning}. Give each to one "
                f"split, or have ablate hold them out by removing the {split} split; {TURN_OFF}"
            )
        notify(
            f"Dropped {shared.sum():,} of {len(part):,} {split} images whose {column} is also in the {other} split: "
            f"{spanning}."
        )
    return part.take(np.flatnonzero(~shared))


def _without_files(val: Labelled, test_files: list[str], notify: Notify) -> Labelled:
    """Keep a search from validating on test files. Copies under other names are left to `open_test`."""
    if not test_files:
        return val
    real_folder = cache(os.path.realpath)

    def real(path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else real_folder(folder) + os.sep + name  # noqa: PTH114

    reserved = set(map(real, test_files))
    shared = np.array([real(os.fsdecode(path)) in reserved for path in val.images.tolist()])
    return val.take(rows_left(val, shared, "validation", "test", notify))
