"""Which images go into which split, by labels, groups and paths alone: no image is decoded here."""

import os
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ablate.data.dataset import Dataset
from ablate.data.duplicates import EARLIER_SPLITS, rows_left
from ablate.data.groups import TURN_OFF, group_column, group_names, number_groups
from ablate.data.sources.label_checks import IF_CLASSES, why_no_classes
from ablate.data.sources.npz import NpzFile
from ablate.data.sources.source import LabelledImages, Notify, Source
from ablate.data.sources.torch_datasets import TorchDatasets
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.data import DataSpec

HOLD_OUT_STREAM, FRACTION_STREAM = 0, 1  # beside `data.seed`, so that each choice has random numbers of its own


@dataclass(frozen=True)
class TrainAndVal:
    train: LabelledImages
    val: LabelledImages
    val_held_out: bool  # from the training images, as the source has no validation split
    group: str | None  # the column that groups come from


def choose_train_and_val(source: Source, spec: DataSpec, notify: Notify) -> TrainAndVal:
    train, val = source.read("train"), source.read("val")
    if train is None or len(train.classes) < 2:
        raise InputError(
            f"{spec.origin} needs two classes or more; it has only {listed(train.classes if train else [])}"
        )
    _check_labels(train, source, spec, notify)
    group = group_column(train, spec.group, notify)
    if group and (unnamed := group_names(train, group).count("")):
        notify(f"{unnamed:,} training images have no {group}; each counts as a group of its own.")
    val_held_out = val is None
    if val is None:
        held = _held_out(train, group, spec)
        train, val = train.take(np.flatnonzero(~held)), train.take(np.flatnonzero(held))
    val = _without_files(_relabelled(val, train.classes, "validation"), source.test_files(), notify)
    if group:
        val = _without_groups(val, group, set(group_names(train, group)), "validation", notify)
    rng = np.random.default_rng([spec.seed, FRACTION_STREAM])
    kept = stratified(train.labels, spec.fraction, rng, least=1, spare=0)
    return TrainAndVal(train.take(np.flatnonzero(kept)), val, val_held_out, group)


def choose_test(source: Source, dataset: Dataset, notify: Notify) -> LabelledImages | None:
    """Without the groups that `dataset` holds."""
    if (test := source.read("test")) is None:
        return None
    test = _relabelled(test, dataset.classes, "test")
    return _without_groups(test, dataset.group, dataset.group_numbers, "test", notify) if dataset.group else test


def _held_out(train: LabelledImages, group: str | None, spec: DataSpec) -> np.ndarray:
    """A mask of the training rows that validate instead."""
    rng = np.random.default_rng([spec.seed, HOLD_OUT_STREAM])
    if group and (groups := number_groups(train, group, {})).max() + 1 < len(train):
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


def stratified(labels: np.ndarray, share: float, rng: np.random.Generator, *, least: int, spare: int) -> np.ndarray:
    """A mask of `share` of each class: `least` rows or more, unless that would leave fewer than `spare`.

    With the same generator, a smaller share picks a subset of what a larger one does.
    """
    order = rng.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    counts = np.bincount(labels)
    quotas = np.minimum(np.maximum(np.floor(share * counts + 0.5), least), counts - spare)
    rank_in_class = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    chosen = np.zeros(len(labels), bool)
    chosen[order] = rank_in_class < quotas[labels[order]]
    return chosen


def whole_groups(labels: np.ndarray, groups: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """A mask of whole groups that comes near `share` of each class, and leaves some of every class out."""
    totals = np.bincount(labels)
    order = np.argsort(groups, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    drawn = [members[at] for at in rng.permutation(len(members))]
    taken, chosen = np.zeros_like(totals), np.zeros(len(labels), bool)
    # First every group that brings the counts nearer; then, for a class that still has none, its smallest group.
    for filling, candidates in ((False, drawn), (True, sorted(drawn, key=len))):
        for rows in candidates:
            if chosen[rows[0]] or (filling and taken[labels[rows]].all()):
                continue
            classes, counts = np.unique(labels[rows], return_counts=True)
            short = share * totals[classes] - taken[classes]
            nearer = (((short - counts) ** 2 - short**2) / totals[classes]).sum() <= 0
            if (filling or nearer) and (taken[classes] + counts < totals[classes]).all():
                taken[classes] += counts
                chosen[rows] = True
    return chosen


def _check_labels(train: LabelledImages, source: Source, spec: DataSpec, notify: Notify) -> None:
    if spec.labels == "checked" and isinstance(source, NpzFile | TorchDatasets):  # a label file checks its own column
        names = [train.classes[label] for label in train.labels.tolist()]
        if cause := why_no_classes(names, "labels"):
            raise InputError(f"the labels of {spec.origin} are {cause}. {IF_CLASSES}")
    if lone := [train.classes[label] for label in np.flatnonzero(np.bincount(train.labels) == 1)]:
        notify(f"Classes with one training image, which may be misspelt: {listed(map(repr, lone))}.")


def _relabelled(part: LabelledImages, classes: list[str], split: str) -> LabelledImages:
    """Match classes by name, so that one missing from this split shifts no label."""
    index = {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in part.classes if name not in index]:
        raise InputError(
            f"the {split} split has classes with no training images: {listed(map(repr, unknown))}; "
            f"the training classes are {listed(map(repr, classes))}"
        )
    labels = np.array([index[name] for name in part.classes], np.int64)[part.labels]
    return replace(part, labels=labels, classes=classes)


def _without_groups(
    part: LabelledImages, column: str, seen: Container[str | int], split: str, notify: Notify
) -> LabelledImages:
    """A group that spans the user's own splits stays in the earlier one, as a copied image does."""
    if column not in part.columns:
        notify(f"The {split} split has no {column}, so its groups cannot be checked against training's.")
        return part
    shared = np.array([bool(name) and name in seen for name in group_names(part, column)])
    if shared.any():
        spanning = listed(dict.fromkeys(part.columns[column][shared].tolist()))
        other = EARLIER_SPLITS[split]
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


def _without_files(val: LabelledImages, test_files: list[str], notify: Notify) -> LabelledImages:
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
