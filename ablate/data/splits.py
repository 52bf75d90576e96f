"""Which images go into which split, by labels, groups and paths alone: no image is decoded here."""

import os
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from ablate.data.dataset import Dataset
from ablate.data.duplicates import EARLIER_SPLITS, rows_left
from ablate.data.groups import (
    TURN_OFF,
    columns_to_mention,
    group_column,
    group_names,
    mention_shared_names,
    number_groups,
)
from ablate.data.images.file_index import cache_folder
from ablate.data.names import tidy
from ablate.data.sources.label_checks import IF_CLASSES, why_no_classes
from ablate.data.sources.npz import NpzFile
from ablate.data.sources.source import LabelledImages, Notify, Source, are_files
from ablate.data.sources.torch_datasets import TorchDatasets
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.data import DataSpec

# Beside `data.seed`, so that each choice has random numbers of its own.
HOLD_OUT_STREAM, FRACTION_STREAM, TEST_STREAM, FOLD_STREAM = range(4)


@dataclass(frozen=True)
class TrainAndVal:
    train: LabelledImages
    val: LabelledImages
    val_held_out: bool  # from the training images, as the source has no validation split
    group: str | None  # the column that groups come from


def choose_train_and_val(source: Source, spec: DataSpec, notify: Notify) -> TrainAndVal:
    whole, val, group = _read_train_and_val(source, spec, notify)
    train = _test_held_out(source, whole, group, spec)[0]
    val_held_out = val is None
    if val is None:
        train, val = _hold_out(train, group, spec, "validation")
    val = _without_files(val, source.test_files(), notify)
    if group:
        val = _without_groups(
            val, group, set(group_names(train if val_held_out else whole, group)), "validation", notify
        )
    return TrainAndVal(train.take(np.flatnonzero(thinned(train.labels, spec))), val, val_held_out, group)


def choose_pool(source: Source, spec: DataSpec, notify: Notify) -> tuple[LabelledImages, str | None]:
    """The images that folds are made of, and the column that their groups come from."""
    whole, val, group = _read_train_and_val(source, spec, notify)
    train, test = _test_held_out(source, whole, group, spec)
    if val is None:
        return train, group
    val = _without_files(val, source.test_files(), notify)
    if group and group not in val.columns:
        notify(f"The validation split has no {group}; in the folds, each of its images counts as a group of its own.")
    if group and test:
        reserved = set(group_names(test, group)) - {""}
        shared = np.array([name in reserved for name in group_names(val, group)])
        val = val.take(rows_left(val, shared, "validation", "test", notify))
    return train.followed_by(val), group


def choose_test(source: Source, spec: DataSpec, dataset: Dataset, notify: Notify) -> LabelledImages | None:
    if spec.test_fraction and (train := read_split(source, "train", spec)):
        test = _test_held_out(source, train, dataset.group, spec)[1]
    else:
        test = read_split(source, "test", spec)
        if test and not dataset.group and columns_to_mention(test, spec) and (train := source.read("train")):
            mention_shared_names(train, test, "test", spec, notify)
    return test and as_test_of(dataset, test, notify)


def as_test_of(dataset: Dataset, test: LabelledImages, notify: Notify) -> LabelledImages:
    """With the classes of `dataset`, and without the groups that it holds."""
    test = relabelled(test, dataset.classes, "test")
    return _without_groups(test, dataset.group, dataset.group_numbers, "test", notify) if dataset.group else test


def read_split(source: Source, split: str, spec: DataSpec) -> LabelledImages | None:
    """With each image's name: its path from the source, or else its row, as in train[3]."""
    if (part := source.read(split)) is None:
        return None
    if are_files(part.images):
        names = _relative_paths(part.images, spec)
    elif part.images.dtype == object:
        names = [image.name for image in part.images]
    else:
        names = [f"{split}[{row}]" for row in range(len(part))]
    return replace(part, names=np.array([name.encode() for name in names]))


def _relative_paths(files: np.ndarray, spec: DataSpec) -> list[str]:
    """An image that Parquet held goes by its file and row. A factory's paths start from where it runs."""
    source, unpacked = Path(spec.source).absolute(), cache_folder() / "parquet"
    root = Path.cwd() if spec.factory else source if source.is_dir() else source.parent

    @cache
    def prefix(folder: str) -> str:
        relative = Path(folder).name if Path(folder).is_relative_to(unpacked) else os.path.relpath(folder, root)
        return "" if relative == "." else f"{Path(relative).as_posix()}/"

    return [tidy(prefix(folder) + name) for folder, name in map(os.path.split, map(os.fsdecode, files.tolist()))]


def _read_train_and_val(
    source: Source, spec: DataSpec, notify: Notify
) -> tuple[LabelledImages, LabelledImages | None, str | None]:
    """As the source has them, and the column that groups come from."""
    train, val = read_split(source, "train", spec), read_split(source, "val", spec)
    if train is None or len(train.classes) < 2:
        raise InputError(
            f"{spec.origin} needs two classes or more; it has only {listed(train.classes if train else [])}"
        )
    _check_labels(train, source, spec, notify)
    group = group_column(train, spec.group, notify)
    if group and (unnamed := group_names(train, group).count("")):
        notify(f"{unnamed:,} training images have no {group}; each counts as a group of its own.")
    if val and not group:
        mention_shared_names(train, val, "validation", spec, notify)
    return train, val and relabelled(val, train.classes, "validation"), group


def _test_held_out(
    source: Source, train: LabelledImages, group: str | None, spec: DataSpec
) -> tuple[LabelledImages, LabelledImages | None]:
    """What `test_fraction` leaves, and what it takes. No other setting but the seed and the groups decides it."""
    if not spec.test_fraction:
        return train, None
    if source.read("test") is not None:
        raise InputError(f"data.test_fraction: {spec.origin} has a test split of its own, so remove this setting")
    return _hold_out(train, group, spec, "testing")


def _hold_out(
    train: LabelledImages, group: str | None, spec: DataSpec, purpose: str
) -> tuple[LabelledImages, LabelledImages]:
    """The training images that stay, and those for `validation` or `testing`."""
    share, stream = (spec.test_fraction, TEST_STREAM) if purpose == "testing" else (spec.val_fraction, HOLD_OUT_STREAM)
    assert share
    rng = np.random.default_rng([spec.seed, stream])
    if group and (groups := number_groups(train, group, {})).max() + 1 < len(train):
        held = whole_groups(train.labels, groups, share, rng)
        if len(set(train.labels[held].tolist())) < 2:
            raise InputError(
                f"{spec.origin} has too few values of {group} to hold out two classes and still train on every "
                f"class. Add more, or {TURN_OFF}; the score then says nothing of a new {group}"
            )
    elif not (held := stratified(train.labels, share, rng, least=1, spare=1)).any():
        raise InputError(f"{spec.origin} has one image of each class, which leaves none for {purpose}")
    return train.take(np.flatnonzero(~held)), train.take(np.flatnonzero(held))


def thinned(labels: np.ndarray, spec: DataSpec) -> np.ndarray:
    """A mask of the training rows that `fraction` keeps."""
    return stratified(labels, spec.fraction, np.random.default_rng([spec.seed, FRACTION_STREAM]), least=1, spare=0)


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


def relabelled(part: LabelledImages, classes: list[str], split: str) -> LabelledImages:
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
