"""Which fold holds each image out. A group stays whole, and so do the copies of a picture."""

import warnings

import numpy as np

from ablate.data.dataset import Split
from ablate.data.groups import TURN_OFF
from ablate.data.images.preparation import Preparation
from ablate.data.near_copies import near_pairs
from ablate.data.sources.source import Notify
from ablate.data.splits import FOLD_STREAM
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.data import DataSpec


def assign_folds(
    pool: Split, classes: list[str], group: str | None, preparation: Preparation, spec: DataSpec, notify: Notify
) -> np.ndarray:
    """Each row's fold, from 0. Every fold holds something out, and trains on every class."""
    assert spec.folds
    units = _units(pool, preparation, spec, notify)
    what = f"values of {group}" if group else "different images"
    way_out = f", or {TURN_OFF}" if group else ""
    if (count := units.max() + 1) < spec.folds:
        raise InputError(f"data.folds: {spec.origin} has {count} {what}, too few for {spec.folds}; lower it{way_out}")
    if np.bincount(pool.labels).max() < spec.folds:
        raise InputError(f"data.folds: no class of {spec.origin} has {spec.folds} images; lower it")
    fold_of = stratified_folds(pool.labels, units, spec.folds, np.random.default_rng([spec.seed, FOLD_STREAM]))
    present = np.zeros((len(classes), spec.folds), bool)
    present[pool.labels, fold_of] = True
    folds_of_class = dict(zip(classes, present.sum(axis=1).tolist(), strict=True))
    if lone := [repr(name) for name, folds in folds_of_class.items() if folds < 2]:
        raise InputError(
            f"data.folds: one fold would hold out all images of {listed(lone)}, and train on none. "
            f"Each class needs several {what}: add more, or leave the class out{way_out}"
        )
    if rare := [repr(name) for name, folds in folds_of_class.items() if folds < spec.folds]:
        notify(f"Some folds validate on no image of {listed(rare)}, which have too few {what} for {spec.folds} folds.")
    return fold_of


def stratified_folds(labels: np.ndarray, units: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's fold. `units` are numbered from 0, and the rows of each share their fold."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # slow to import

    # Shuffled here: some versions of StratifiedGroupKFold lose their stratification when they shuffle.
    units = rng.permutation(units.max() + 1)[units]
    unit_labels = labels[np.unique(units, return_index=True)[1]]
    fold_of = np.zeros(len(unit_labels), np.int64)  # by unit
    # The grouped search takes a step in Python for each unit, and has little to balance where nearly all are one image.
    nearly_single = len(unit_labels) > 0.95 * len(labels) and np.bincount(unit_labels).max() >= folds
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        if nearly_single:
            held = [rows for _, rows in StratifiedKFold(folds).split(unit_labels, unit_labels)]
        else:
            held = [units[rows] for _, rows in StratifiedGroupKFold(folds).split(labels, labels, units)]
    for fold, members in enumerate(held):
        fold_of[members] = fold
    return fold_of[units]


def _units(pool: Split, preparation: Preparation, spec: DataSpec, notify: Notify) -> np.ndarray:
    """A number for each row, shared by all that a chain of groups and copies links."""
    from scipy.sparse import coo_array, csgraph

    groups = np.arange(len(pool)) if pool.groups is None else np.unique(pool.groups, return_inverse=True)[1]
    _, first, picture = np.unique(pool.digests, return_index=True, return_inverse=True)
    copies = np.stack([np.arange(len(pool)), first[picture]], axis=1)
    if spec.duplicates == "near":
        copies = np.concatenate([copies, near_pairs(pool, preparation, notify)])
    copies = copies[groups[copies[:, 0]] != groups[copies[:, 1]]]
    if not len(copies):
        return groups
    joining = "" if pool.groups is None else ", with their groups"
    notify(f"{len(np.unique(copies)):,} images are copies of one another, and stay in one fold{joining}.")
    links = coo_array((np.ones(len(copies)), tuple(groups[copies].T)), shape=(groups.max() + 1,) * 2)
    return csgraph.connected_components(links, directed=False)[1][groups]
