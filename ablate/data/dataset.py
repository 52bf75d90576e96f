"""From the `data` section to checked splits. Every fault in the data is found here, before training."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ablate.data.duplicates import rows_left, two_labels, without_near_copies
from ablate.data.groups import numbered
from ablate.data.images.preparation import Preparation
from ablate.data.images.scan import Scan, with_channels
from ablate.data.memory import require_room
from ablate.data.near_copies import Seen
from ablate.data.rows import choose_rows, relabel, without_groups
from ablate.data.sources.opening import open_source
from ablate.data.sources.source import Labelled, Notify, Source, are_files, silent, some
from ablate.data.sources.torch_datasets import Given, held_in_memory
from ablate.data.splits import Split
from ablate.errors import InputError
from ablate.study.data import DataSpec
from ablate.study.values import Size

MAX_ENLARGEMENT = 16  # of the side of an array's images, once they no longer fit the cache
FILES_PROBED = 100
SIZES_LISTED = 5


@dataclass(frozen=True, eq=False)
class Dataset:
    """The training and validation splits. It holds nothing of the test split."""

    classes: list[str]
    preparation: Preparation  # of an image that is scored
    mean: list[float]  # per channel, of the training split's pixels scaled to 0..1
    std: list[float]
    fingerprint: str
    train: Split
    val: Split
    group: str | None = None  # the column that the splits' groups come from
    group_numbers: Mapping[str | int, int] = field(default_factory=dict)  # by name
    original_sizes: np.ndarray | None = None  # [N, 2] of `train`; None where `crop: resized` crops its copies
    originals: Split | None = None  # of `train`, streamed; there if they are cropped and were asked for

    @property
    def channels(self) -> int:
        return self.preparation.channels

    @property
    def image_size(self) -> Size:
        return self.preparation.image_size

    @property
    def resize(self) -> str:
        return self.preparation.in_words()

    @property
    def streamed(self) -> bool:
        return self.train.streamed

    @property
    def crops_originals(self) -> bool:
        return self.original_sizes is not None

    @property
    def needs_loaders(self) -> bool:
        return self.streamed or self.originals is not None

    @property
    def splits(self) -> list[Split]:
        """Each that it holds, once."""
        return list(dict.fromkeys(filter(None, (self.train, self.val, self.originals))))

    def preparation_of(self, split: Split) -> Preparation:
        """Training images are never cut down by `eval_crop`."""
        return self.preparation.model_copy(update={"eval_crop": 1.0}) if split is self.train else self.preparation

    def missing_files(self) -> list[str]:
        """Which of an evenly spread sample of the streamed files this machine cannot read."""
        paths = [
            os.fsdecode(path)
            for split in self.splits
            if are_files(split.images)
            for path in split.images[:: math.ceil(len(split) / FILES_PROBED)]
        ]
        return [path for path in paths if not os.access(path, os.R_OK)]


def open_dataset(
    spec: DataSpec, notify: Notify = silent, *, given: Given | None = None, cropped: bool = False
) -> Dataset:
    """`given` holds PyTorch `Dataset`s by split, which take the place of `spec.source`.

    `cropped` says that some trial has `crop: resized`, for which the originals may have to be kept.
    """
    with open_source(spec, notify, given) as source:
        return _open(source, spec, notify, cropped)[0]


def open_test(spec: DataSpec, dataset: Dataset, notify: Notify = silent, *, given: Given | None = None) -> Split | None:
    """The test split, prepared as `dataset` was and without the images and groups that it shares with it."""
    with open_source(spec, notify, given) as source:
        return _open_test(source, spec, dataset, notify)[0]


def describe(
    spec: DataSpec, notify: Notify = silent, *, given: Given | None = None, cropped: bool = False
) -> tuple[Dataset, dict[str, Any]]:
    """The data set, and what `ablate check` shows. Faults of the test split are reported and do not stop a search."""
    with open_source(spec, notify, given) as source:
        dataset, sizes, val_held_out = _open(source, spec, notify, cropped)
        splits = {"train": dataset.train, "val": dataset.val}
        problems = []
        try:
            test, test_sizes = _open_test(source, spec, dataset, notify)
            sizes += test_sizes
            splits |= {"test": test} if test else {}
        except InputError as error:
            problems.append(str(error))
            notify(f"The test split cannot be scored. {error}")
    return dataset, {
        "classes": dataset.classes,
        **dataset.preparation.model_dump(mode="json"),
        "group": dataset.group,
        "streamed": dataset.streamed,
        "val_held_out": val_held_out,
        "splits": {name: _counts(split, dataset.classes) for name, split in splits.items()},
        "original_sizes": {
            "distinct": len(sizes),
            "smallest": list(min(sizes, key=lambda size: size[0] * size[1])),
            "largest": list(max(sizes, key=lambda size: size[0] * size[1])),
            "commonest": [{"size": list(size), "images": count} for size, count in sizes.most_common(SIZES_LISTED)],
        },
        "test_problems": problems,
    }


def _counts(split: Split, classes: list[str]) -> dict[str, Any]:
    counts = np.bincount(split.labels, minlength=len(classes)).tolist()
    groups = {} if split.groups is None else {"groups": len(np.unique(split.groups))}
    return {"images": len(split), "per_class": dict(zip(classes, counts, strict=True)), **groups}


def _open(source: Source, spec: DataSpec, notify: Notify, cropped: bool) -> tuple[Dataset, Counter[Size], bool]:
    """Also the original sizes, and whether the validation split was held out from the training images."""
    rows = choose_rows(source, spec, notify)
    train, val = rows.train, rows.val
    fixed_range = None if isinstance(spec.pixel_range, str) else spec.pixel_range
    preparation = Preparation.model_validate(
        {"image_size": spec.size, "channels": spec.channels or 3, "fit": spec.fit, "pixel_range": fixed_range}
    )
    room = _room(spec, train, len(train) + len(val), spec.channels)
    train_scan = _scan(train, "train", spec, spec.channels, room, preparation, notify)
    preparation = train_scan.preparation.model_copy(update={"eval_crop": spec.eval_crop})
    val_scan = _scan(val, "val", spec, spec.channels, 0 if train_scan.pixels is None else room, preparation, notify)
    _refuse_unreadable(train_scan, val_scan)
    if val_scan.pixels is None:
        train_scan.pixels = None

    channels = spec.channels or (3 if train_scan.colour or val_scan.colour else 1)
    preparation = preparation.model_copy(update={"channels": channels})
    mean, std = _moments(train_scan.records, preparation)
    numbers: dict[str | int, int] = {}
    training = _split(train, train_scan, channels, rows.group, numbers)
    validation = _split(val, val_scan, channels, rows.group, numbers)
    trained = [(training, preparation.model_copy(update={"eval_crop": 1.0}))]
    kept = _scored_rows(val, validation, trained, "validation", spec, notify, train=train)
    validation = validation.take(kept)
    if absent := sorted(set(range(len(train.classes))) - set(validation.labels.tolist())):
        notify(f"No validation images of: {some([train.classes[label] for label in absent])}.")

    shapes = np.concatenate([train_scan.records["size"], val_scan.records["size"][kept]])
    trained_on = shapes if spec.train_on_val else shapes[: len(train)]
    crops_originals = spec.crop_from == "original" and not preparation.keeps_whole(trained_on)
    originals = _originals(training, train, train_scan, spec) if cropped and crops_originals else None

    if spec.train_on_val:
        seen = validation
        if spec.eval_crop != 1 and not seen.streamed:  # as training images, they keep their edges
            scan = _scan(val, "val", spec, spec.channels, room, train_scan.preparation, notify)
            seen = _split(val, scan, channels, rows.group, numbers).take(kept)
        training = training.followed_by(seen)
        if originals and not training.streamed:
            whole = _split(val, val_scan, channels, rows.group, numbers)
            originals = originals.followed_by(_originals(whole, val, val_scan, spec).take(kept))

    fingerprint = _fingerprint(train.classes, preparation, shapes, training, validation)
    dataset = Dataset(train.classes, preparation, mean, std, fingerprint, training, validation, rows.group, numbers)
    originals = training if originals and training.streamed else originals
    dataset = replace(dataset, original_sizes=trained_on if crops_originals else None, originals=originals)
    return dataset, train_scan.sizes + val_scan.sizes, rows.val_held_out


def _open_test(source: Source, spec: DataSpec, dataset: Dataset, notify: Notify) -> tuple[Split | None, Counter[Size]]:
    if (part := source.read("test")) is None:
        return None, Counter()
    part = relabel(part, dataset.classes, "test")
    if dataset.group:
        part = without_groups(part, dataset.group, dataset.group_numbers, "test", notify)
    room = 0 if dataset.streamed else _room(spec, part, len(part), dataset.channels)
    scan = _scan(part, "test", spec, dataset.channels, room, dataset.preparation, notify)
    _refuse_unreadable(scan)
    split = _split(part, scan, dataset.channels, dataset.group, dict(dataset.group_numbers))
    seen = [(each, dataset.preparation_of(each)) for each in (dataset.train, dataset.val)]
    kept = _scored_rows(part, split, seen, "test", spec, notify)
    return replace(split.take(kept), fit_matters=_fit_matters(scan.records["size"][kept], spec.size)), scan.sizes


def _scan(
    part: Labelled, split: str, spec: DataSpec, channels: int | None, room: int, how: Preparation, notify: Notify
) -> Scan:
    images = part.images
    if images.dtype == object and room < (channels or 3):  # it may be streamed, where the user's code is absent
        images = held_in_memory(images, spec)
    find_range = split == "train" and spec.pixel_range == "auto"
    return Scan(images, channels, room, how).run((spec.origin, split), find_range, notify)


def _split(part: Labelled, scan: Scan, channels: int, group: str | None, numbers: dict[str | int, int]) -> Split:
    pixels, groups = with_channels(scan.pixels, channels), numbered(part, group, numbers) if group else None
    digests, checksums, sketches = (scan.records[key].copy() for key in ("digest", "checksum", "sketch"))
    images = scan.images if pixels is None else pixels
    return Split(images, part.labels, digests, pixels is None, groups, checksums, sketches)


def _originals(split: Split, part: Labelled, scan: Scan, spec: DataSpec) -> Split:
    """The split as it would be if it were streamed."""
    needs_user_code = scan.images is part.images and part.images.dtype == object
    images = held_in_memory(part.images, spec, to_crop=True) if needs_user_code else scan.images
    return replace(split, images=images, streamed=True)


def _scored_rows(
    part: Labelled,
    split: Split,
    seen: Seen,
    name: str,
    spec: DataSpec,
    notify: Notify,
    train: Labelled | None = None,
) -> np.ndarray:
    """The rows that are in no `seen` split and have one label. With `train`, the labels of its images count too."""
    earlier = np.concatenate([each.digests for each, _ in seen])
    conflicting = np.zeros(0, np.uint64)
    if not spec.literal:
        digests = np.concatenate([earlier, split.digests]) if train else split.digests
        conflicting = two_labels([train, part] if train else [part], digests, notify)
    other = "training" if len(seen) == 1 else "training or validation"
    rows = rows_left(part, np.isin(split.digests, earlier), name, other, notify)
    if not len(rows := rows[~np.isin(split.digests[rows], conflicting)]):
        raise InputError(f"every {name} image has two labels or is also in the {other} split")
    return rows if spec.duplicates == "exact" else without_near_copies(part, split, rows, seen, name, other, notify)


def _fit_matters(shapes: np.ndarray, size: Size) -> bool:
    return bool((shapes[:, 0] * size[1] != shapes[:, 1] * size[0]).any())


def _fingerprint(classes: list[str], preparation: Preparation, shapes: np.ndarray, train: Split, val: Split) -> str:
    """The digests are of 8-bit pixels, so they hold the range. The fit counts only where it changes an image."""
    settings: list[Any] = [classes, preparation.channels, preparation.image_size, len(train)]
    if preparation.fit != "crop" and _fit_matters(shapes, preparation.image_size):
        settings.append(preparation.fit)  # crop adds nothing, which keeps the fingerprints of format 1
    if preparation.eval_crop != 1:
        settings.append(preparation.eval_crop)
    fingerprint = hashlib.sha256(json.dumps(settings).encode())
    for split in (train, val):
        fingerprint.update(split.digests.astype("<u8").tobytes() + split.labels.astype("<i8").tobytes())
    return fingerprint.hexdigest()[:16]


def _room(spec: DataSpec, part: Labelled, count: int, channels: int | None) -> int:
    """How many channels of `count` images like these fit the cache: 0, 1 or 3."""
    plane_bytes = count * spec.size[0] * spec.size[1]
    most = channels or (1 if part.images.ndim == 3 else 3)
    room = next((each for each in (most, channels or 1) if each * plane_bytes <= spec.cache_bytes), 0)
    require_room(room * plane_bytes, "The decoded images", "lower data.cache_bytes to stream them")
    if not room and part.images.ndim > 1 and max(spec.size) > MAX_ENLARGEMENT * max(part.images.shape[1:3]):
        raise InputError(
            f"data.image_size enlarges these {part.images.shape[1]} × {part.images.shape[2]} images more than "
            f"{MAX_ENLARGEMENT} times, to {most * plane_bytes / 1e9:,.1f} GB in all; lower it"
        )
    return room


def _refuse_unreadable(*scans: Scan) -> None:
    if files := [line for scan in scans for line in scan.unreadable.values()]:
        raise InputError("\n  ".join([f"{len(files):,} of the images cannot be read; replace or remove:", *files]))


def _moments(records: np.ndarray, preparation: Preparation) -> tuple[list[float], list[float]]:
    count = len(records) * math.prod(preparation.image_size)
    # In Python's integers, which are exact: a flat channel has a standard deviation of exactly 0.
    sums, squares = (records[key].sum(axis=0)[: preparation.channels].tolist() for key in ("sums", "squares"))
    mean = np.array(sums) / (255 * count)
    std = np.array([math.sqrt(count * square - total**2) for total, square in zip(sums, squares, strict=True)])
    if not std.any():
        raise InputError("every training image is the same flat colour; if they have over 8 bits, see data.pixel_range")
    std = np.where(std > 0, std / (255 * count), 1)  # a channel may be constant
    return mean.round(6).tolist(), std.round(6).clip(1e-6).tolist()
