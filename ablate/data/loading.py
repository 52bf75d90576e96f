"""From the `data` section to checked splits. Every fault in the data is found here, before training."""

import hashlib
import json
import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from ablate.data.dataset import Dataset, FoldRows, Split
from ablate.data.duplicates import rows_to_score, rows_with_one_label
from ablate.data.folds import assign_folds
from ablate.data.groups import number_groups
from ablate.data.images.preparation import Preparation
from ablate.data.images.scan import ImageScan, with_channels
from ablate.data.sources.opening import open_source
from ablate.data.sources.source import LabelledImages, Notify, Source, require_room, silent
from ablate.data.sources.torch_datasets import UserDatasets, held_in_memory
from ablate.data.splits import choose_pool, choose_test, choose_train_and_val, thinned
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.data import DataSpec
from ablate.study.values import Size

MAX_ENLARGEMENT = 16  # of the side of an array's images, once they no longer fit the cache


def open_dataset(
    spec: DataSpec, notify: Notify = silent, *, datasets: UserDatasets | None = None, cropped: bool = False
) -> Dataset:
    """`datasets` holds PyTorch `Dataset`s by split, which take the place of `spec.source`.

    `cropped` says that some trial has `crop: resized`, for which the originals may have to be kept.
    """
    with open_source(spec, notify, datasets) as source:
        return dataset_of(source, spec, notify, cropped)[0]


def open_test(
    spec: DataSpec, dataset: Dataset, notify: Notify = silent, *, datasets: UserDatasets | None = None
) -> Split | None:
    """The test split, prepared as `dataset` was and without the images and groups that it shares with it."""
    with open_source(spec, notify, datasets) as source:
        return scored_test_of(source, spec, dataset, notify)[0]


def dataset_of(source: Source, spec: DataSpec, notify: Notify, cropped: bool) -> tuple[Dataset, Counter[Size], bool]:
    """Also the original sizes, and whether the validation split was held out from the training images."""
    if spec.folds:
        return *_open_folds(source, spec, notify, cropped), True
    chosen = choose_train_and_val(source, spec, notify)
    train, val, group = chosen.train, chosen.val, chosen.group
    room = _room(spec, train, len(train) + len(val), spec.channels)
    train_scan, val_scan = _scan_both(train, val, spec, room, notify)
    channels = spec.channels or (3 if train_scan.records["colour"].any() or val_scan.records["colour"].any() else 1)
    preparation = val_scan.preparation.changed(channels=channels)
    mean, std = _moments(train_scan.records, preparation)

    numbers: dict[str | int, int] = {}
    training = _split(train, train_scan, channels, group, numbers).unnamed()
    all_val = _split(val, val_scan, channels, group, numbers)
    kept = rows_to_score(val, all_val, [(training, preparation.changed(eval_crop=1.0))], spec, notify, train)
    validation = all_val.take(kept)
    if absent := sorted(set(range(len(train.classes))) - set(validation.labels.tolist())):
        notify(f"No validation images of: {listed(train.classes[label] for label in absent)}.")

    sizes = np.concatenate([train_scan.records["size"], val_scan.records["size"][kept]])
    trained_on = sizes if spec.train_on_val else sizes[: len(train)]
    crops_originals = spec.crop_from == "original" and not preparation.keeps_whole(trained_on)
    originals = _originals(training, train, train_scan, spec) if cropped and crops_originals else None

    if spec.train_on_val:
        added = validation
        if spec.eval_crop != 1 and not added.streamed:  # as training images, they keep their edges
            scan = _scan(val, "val", spec, spec.channels, room, train_scan.preparation, notify)
            added = _split(val, scan, channels, group, numbers).take(kept)
        training = training.followed_by(added)
        if originals and not training.streamed:
            originals = originals.followed_by(_originals(all_val, val, val_scan, spec).take(kept))
    if originals and training.streamed:
        originals = training

    dataset = Dataset(
        classes=train.classes,
        preparation=preparation,
        mean=mean,
        std=std,
        fingerprint=_fingerprint(train.classes, preparation, sizes, training, validation),
        train=training,
        val=validation,
        group=group,
        group_numbers=numbers,
        original_sizes=trained_on if crops_originals else None,
        originals=originals,
    )
    return dataset, train_scan.sizes + val_scan.sizes, chosen.val_held_out


def _open_folds(source: Source, spec: DataSpec, notify: Notify, cropped: bool) -> tuple[Dataset, Counter[Size]]:
    part, group = choose_pool(source, spec, notify)
    twice = spec.eval_crop != 1  # as training images, they keep their edges
    room = _room(spec, part, len(part) * (2 if twice else 1), spec.channels)
    scan = _scan(part, "train", spec, spec.channels, room, _first_preparation(spec), notify)
    _refuse_unreadable(scan)
    channels = spec.channels or (3 if scan.records["colour"].any() else 1)
    preparation = scan.preparation.changed(channels=channels, eval_crop=spec.eval_crop)

    numbers: dict[str | int, int] = {}
    whole = _split(part, scan, channels, group, numbers)
    kept = rows_with_one_label(part, whole, spec, notify)
    validation, records = whole.take(kept), scan.records[kept]
    training = validation.unnamed()
    if twice and not training.streamed:
        centres = _scan(part, "val", spec, spec.channels, room, preparation, notify)
        validation = _split(part, centres, channels, group, numbers).take(kept)
    crops_originals = spec.crop_from == "original" and not preparation.keeps_whole(records["size"])
    originals = None
    if cropped and crops_originals:
        originals = training if training.streamed else _originals(whole.unnamed(), part, scan, spec).take(kept)

    fold_of = assign_folds(training, part.classes, group, preparation.changed(eval_crop=1.0), spec, notify)
    pooled = _fingerprint(part.classes, preparation, records["size"], training, validation).encode()
    folds = []
    for held_out in (fold_of == index for index in range(spec.folds or 0)):
        trained = ~held_out
        trained[~held_out] = thinned(training.labels[~held_out], spec)
        fingerprint = _short_hash(pooled + held_out.tobytes() + trained.tobytes())
        folds.append(FoldRows(fingerprint, trained, held_out, *_moments(records[trained], preparation)))
    dataset = Dataset(
        part.classes,
        preparation,
        *_moments(records, preparation),
        fingerprint=_short_hash("".join(fold.fingerprint for fold in folds).encode()),
        train=training,
        val=validation,
        group=group,
        group_numbers=numbers,
        original_sizes=records["size"].copy() if crops_originals else None,
        originals=originals,
        folds=folds,
    )
    return dataset, scan.sizes


def scored_test_of(
    source: Source, spec: DataSpec, dataset: Dataset, notify: Notify
) -> tuple[Split | None, Counter[Size]]:
    test = choose_test(source, spec, dataset, notify)
    return decoded_test(test, spec, dataset, notify) if test else (None, Counter())


def decoded_test(test: LabelledImages, spec: DataSpec, dataset: Dataset, notify: Notify) -> tuple[Split, Counter[Size]]:
    """Prepared as `dataset` was and without copies of its images; and the original sizes."""
    room = 0 if dataset.streamed else _room(spec, test, len(test), dataset.channels)
    scan = _scan(test, "test", spec, dataset.channels, room, dataset.preparation, notify)
    _refuse_unreadable(scan)
    split = _split(test, scan, dataset.channels, dataset.group, dict(dataset.group_numbers))
    seen = [dataset.train] if dataset.folds else [dataset.train, dataset.val]
    earlier = [(each, dataset.preparation_of(each)) for each in seen]
    kept = rows_to_score(test, split, earlier, spec, notify)
    return replace(split.take(kept), fit_matters=_fit_matters(scan.records["size"][kept], spec.size)), scan.sizes


def decoded(part: LabelledImages, spec: DataSpec, preparation: Preparation, group: str | None, notify: Notify) -> Split:
    """All of it, for a trained model whose data is not at hand."""
    spec, channels = spec.model_copy(update={"image_size": preparation.image_size}), preparation.channels
    scan = _scan(part, "test", spec, channels, _room(spec, part, len(part), channels), preparation, notify)
    _refuse_unreadable(scan)
    return _split(part, scan, channels, group, {})


def _first_preparation(spec: DataSpec) -> Preparation:
    """Before the training images have shown their channels and their range."""
    fixed_range = None if isinstance(spec.pixel_range, str) else spec.pixel_range
    return Preparation.model_validate(
        {"image_size": spec.size, "channels": spec.channels or 3, "fit": spec.fit, "pixel_range": fixed_range}
    )


def _scan_both(
    train: LabelledImages, val: LabelledImages, spec: DataSpec, room: int, notify: Notify
) -> tuple[ImageScan, ImageScan]:
    """The training images set the range of both. Either both are cached, or both are streamed."""
    train_scan = _scan(train, "train", spec, spec.channels, room, _first_preparation(spec), notify)
    preparation = train_scan.preparation.changed(eval_crop=spec.eval_crop)
    val_scan = _scan(val, "val", spec, spec.channels, 0 if train_scan.pixels is None else room, preparation, notify)
    _refuse_unreadable(train_scan, val_scan)
    if val_scan.pixels is None:
        train_scan.pixels = None
    return train_scan, val_scan


def _scan(
    part: LabelledImages, split: str, spec: DataSpec, channels: int | None, room: int, how: Preparation, notify: Notify
) -> ImageScan:
    images = part.images
    if images.dtype == object and room < (channels or 3):  # it may be streamed, where the user's code is absent
        images = held_in_memory(images, spec)
    find_range = split == "train" and spec.pixel_range == "auto"
    return ImageScan(images, channels, room, how).run((spec.origin, split), find_range, notify)


def _split(
    part: LabelledImages, scan: ImageScan, channels: int, group: str | None, numbers: dict[str | int, int]
) -> Split:
    pixels = with_channels(scan.pixels, channels)
    groups = number_groups(part, group, numbers) if group else None
    digests, checksums, sketches = (scan.records[key].copy() for key in ("digest", "checksum", "sketch"))
    images = scan.images if pixels is None else pixels
    ids = np.char.encode(part.columns.get(group, np.full(len(part), "")), errors="replace") if group else None
    return Split(
        images, part.labels, digests, pixels is None, groups, checksums, sketches, names=part.names, group_names=ids
    )


def _originals(split: Split, part: LabelledImages, scan: ImageScan, spec: DataSpec) -> Split:
    """The split as it would be if it were streamed."""
    needs_user_code = scan.images is part.images and part.images.dtype == object
    images = held_in_memory(part.images, spec, to_crop=True) if needs_user_code else scan.images
    return replace(split, images=images, streamed=True)


def _fit_matters(sizes: np.ndarray, size: Size) -> bool:
    return bool((sizes[:, 0] * size[1] != sizes[:, 1] * size[0]).any())


def _fingerprint(classes: list[str], preparation: Preparation, sizes: np.ndarray, train: Split, val: Split) -> str:
    """The digests are of 8-bit pixels, so they hold the range. The fit counts only where it changes an image."""
    settings: list[Any] = [classes, preparation.channels, preparation.image_size, len(train)]
    if preparation.fit != "crop" and _fit_matters(sizes, preparation.image_size):
        settings.append(preparation.fit)  # crop adds nothing, which keeps the fingerprints of format 1
    if preparation.eval_crop != 1:
        settings.append(preparation.eval_crop)
    return _short_hash(json.dumps(settings).encode() + train.content() + val.content())


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _room(spec: DataSpec, part: LabelledImages, count: int, channels: int | None) -> int:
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


def _refuse_unreadable(*scans: ImageScan) -> None:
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
