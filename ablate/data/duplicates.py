"""The same picture twice: in two splits, or under two labels."""

from collections.abc import Sequence

import numpy as np

from ablate.data.near_copies import Seen, near_copies
from ablate.data.sources.source import Labelled, Notify, name_of, some
from ablate.data.splits import Split
from ablate.errors import InputError

BULK_PICTURES = 10  # fewer are slips of labelling, however small the data set
BULK_SHARE = 0.1
PICTURES_LISTED = 10


def rows_left(part: Labelled, shared: np.ndarray, name: str, other: str, notify: Notify) -> np.ndarray:
    if shared.all():
        raise InputError(
            f"every {name} image is also in the {other} split; give the {name} split its own, or remove it"
        )
    if shared.any():
        names = some([name_of(part.images, row) for row in np.flatnonzero(shared).tolist()])
        notify(f"Dropped {shared.sum():,} of {len(part):,} {name} images that are also in the {other} split: {names}.")
    return np.flatnonzero(~shared)


def without_near_copies(
    part: Labelled, split: Split, rows: np.ndarray, seen: Seen, name: str, other: str, notify: Notify
) -> np.ndarray:
    originals = near_copies(split, part.images, seen, notify)[rows]
    copied = originals >= 0
    relabelled = copied & (np.concatenate([each.labels for each, _ in seen])[originals] != part.labels[rows])
    # Then the small difference is what the classes are about, as with sharp and blurred, or sound and scratched.
    if relabelled.sum() >= BULK_SHARE * len(rows) and 2 * relabelled.sum() > copied.sum():
        copied &= ~relabelled
    what, way_out = f"an image of the {other} split", "add `duplicates: exact` under `data`"
    if copied.all():
        raise InputError(
            f"every {name} image is a near copy of {what}; give the {name} split its own, or to score them, {way_out}"
        )
    if copied.any():
        names = some([name_of(part.images, row) for row in rows[copied].tolist()])
        notify(
            f"Dropped {copied.sum():,} of {len(part):,} {name} images that are near copies of {what}: {names}. "
            f"To keep them, {way_out}."
        )
    return rows[~copied]


def two_labels(parts: Sequence[Labelled], digests: np.ndarray, notify: Notify) -> np.ndarray:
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
    lines = [some(names, 4) for names in list(copies.values())[:PICTURES_LISTED]]
    if len(copies) > PICTURES_LISTED:
        lines.append(f"and {len(copies) - PICTURES_LISTED:,} more")
    totals = np.bincount(labels, minlength=len(classes))
    shares = np.bincount(labels[affected], minlength=len(classes)) / totals.clip(1)
    many = len(conflicting) >= BULK_PICTURES and (affected.mean() >= BULK_SHARE or shares.max() > 0.5)
    whole_class = len(conflicting) > 2 and (shares[totals > 2] == 1).any()
    if many or whole_class:
        worst = some([repr(classes[label]) for label in np.argsort(-shares, kind="stable") if shares[label]])
        cause = (
            f"{len(conflicting):,} pictures have two labels or more, in the classes {worst}. One class may be a copy "
            "of others, or the data multi-label, which is not supported. Remove the copies, or leave a folder out with "
            "`exclude: NAME` under `data`; to train on them as they are, add `layout: literal`."
        )
        raise InputError("\n  ".join([cause, *lines]))
    notify("\n  ".join([f"Pictures with two labels or more, of which none is scored ({len(conflicting):,}):", *lines]))
    return conflicting
