"""The same picture twice: in two splits, or under two labels."""

from collections.abc import Sequence

import numpy as np

from ablate.data.dataset import Split
from ablate.data.near_copies import EarlierSplits, near_copies
from ablate.data.sources.source import LabelledImages, Notify, name_of
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.data import DataSpec

BULK_PICTURES = 10  # fewer are slips of labelling, however small the data set
BULK_SHARE = 0.1
PICTURES_LISTED, FILES_LISTED = 10, 5
EARLIER_SPLITS = {"validation": "training", "test": "training or validation"}  # as messages name them


def rows_to_score(
    part: LabelledImages,
    split: Split,
    earlier: EarlierSplits,
    spec: DataSpec,
    notify: Notify,
    train: LabelledImages | None = None,
) -> np.ndarray:
    """The rows that are in no `earlier` split and have one label.

    The validation split comes with `train`, whose labels count too; the test split comes without.
    """
    name = "validation" if train else "test"
    other, known = EARLIER_SPLITS[name], np.concatenate([each.digests for each, _ in earlier])
    if not spec.checks_layout:
        conflicting = np.zeros(0, np.uint64)
    elif train:
        conflicting = _conflicting_labels([train, part], np.concatenate([known, split.digests]), notify)
    else:
        conflicting = _conflicting_labels([part], split.digests, notify)
    rows = rows_left(part, np.isin(split.digests, known), name, other, notify)
    if not len(rows := rows[~np.isin(split.digests[rows], conflicting)]):
        raise InputError(f"every {name} image has two labels or is also in the {other} split")
    return rows if spec.duplicates == "exact" else _without_near_copies(part, split, rows, earlier, name, notify)


def rows_with_one_label(part: LabelledImages, split: Split, spec: DataSpec, notify: Notify) -> np.ndarray:
    conflicting = _conflicting_labels([part], split.digests, notify) if spec.checks_layout else split.digests[:0]
    return np.flatnonzero(~np.isin(split.digests, conflicting))


def rows_left(part: LabelledImages, shared: np.ndarray, name: str, other: str, notify: Notify) -> np.ndarray:
    """Of the split `name`, once the rows that it has `shared` with the `other` are dropped and reported."""
    if shared.all():
        raise InputError(
            f"every {name} image is also in the {other} split; give the {name} split its own, or remove it"
        )
    if shared.any():
        names = listed((name_of(part.images, row) for row in np.flatnonzero(shared).tolist()), FILES_LISTED)
        notify(f"Dropped {shared.sum():,} of {len(part):,} {name} images that are also in the {other} split: {names}.")
    return np.flatnonzero(~shared)


def _without_near_copies(
    part: LabelledImages, split: Split, rows: np.ndarray, earlier: EarlierSplits, name: str, notify: Notify
) -> np.ndarray:
    originals = near_copies(split, part.images, earlier, notify)[rows]
    copied = originals >= 0
    relabelled = copied & (np.concatenate([each.labels for each, _ in earlier])[originals] != part.labels[rows])
    # Then the small difference is what the classes are about, as with sharp and blurred, or sound and scratched.
    if relabelled.sum() >= BULK_SHARE * len(rows) and 2 * relabelled.sum() > copied.sum():
        copied &= ~relabelled
    what, way_out = f"an image of the {EARLIER_SPLITS[name]} split", "add `duplicates: exact` under `data`"
    if copied.all():
        raise InputError(
            f"every {name} image is a near copy of {what}; give the {name} split its own, or to score them, {way_out}"
        )
    if copied.any():
        names = listed((name_of(part.images, row) for row in rows[copied].tolist()), FILES_LISTED)
        notify(
            f"Dropped {copied.sum():,} of {len(part):,} {name} images that are near copies of {what}: {names}. "
            f"To keep them, {way_out}."
        )
    return rows[~copied]


def _conflicting_labels(parts: Sequence[LabelledImages], digests: np.ndarray, notify: Notify) -> np.ndarray:
    """The digests of pictures that have several labels, which no model can be scored on. In bulk they are refused."""
    labels, classes = np.concatenate([part.labels for part in parts]), parts[0].classes
    order = np.lexsort((labels, digests))
    conflicting = np.unique(digests[order][1:][(np.diff(digests[order]) == 0) & (np.diff(labels[order]) != 0)])
    if not len(conflicting):
        return conflicting
    affected = np.isin(digests, conflicting)
    places = [(part.images, row) for part in parts for row in range(len(part))]
    copies: dict[int, list[str]] = {}
    for row in np.flatnonzero(affected).tolist():
        copies.setdefault(int(digests[row]), []).append(f"{name_of(*places[row])} ({classes[labels[row]]})")
    lines = listed((listed(names, 4) for names in copies.values()), PICTURES_LISTED, "\n  ")
    totals = np.bincount(labels, minlength=len(classes))
    shares = np.bincount(labels[affected], minlength=len(classes)) / totals.clip(1)
    many = len(conflicting) >= BULK_PICTURES and (affected.mean() >= BULK_SHARE or shares.max() > 0.5)
    whole_class = len(conflicting) > 2 and (shares[totals > 2] == 1).any()
    if many or whole_class:
        worst = listed([repr(classes[label]) for label in np.argsort(-shares, kind="stable") if shares[label]])
        cause = (
            f"{len(conflicting):,} pictures have two labels or more, in the classes {worst}. One class may be a copy "
            "of others, or the data multi-label, which is not supported. Remove the copies, or leave a folder out with "
            "`exclude: NAME` under `data`; to train on them as they are, add `layout: literal`."
        )
        raise InputError(f"{cause}\n  {lines}")
    notify(f"Pictures with two labels or more, of which none is scored ({len(conflicting):,}):\n  {lines}")
    return conflicting
