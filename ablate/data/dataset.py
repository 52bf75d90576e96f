"""From the `data` section to checked splits. Every fault in the data is found here, before training."""

import hashlib
import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ablate.data.fashion_mnist_sample import SAMPLE
from ablate.data.folder import Folder
from ablate.data.images import fit_in_words
from ablate.data.memory import require_room
from ablate.data.named import ShippedImages, Torchvision
from ablate.data.npz import Npz
from ablate.data.scan import Scan, name_of, scan, with_channels
from ablate.data.source import Labelled, Notify, Source, are_files, silent, some
from ablate.data.splits import Split, stratified
from ablate.data.table import LabelFile
from ablate.errors import InputError, suggest
from ablate.study.data import NAMED_SOURCES, DataSpec
from ablate.study.values import Size

MAX_ENLARGEMENT = 16  # of the side of an array's images, once they no longer fit the cache
FILES_PROBED = 100
SIZES_LISTED = 5


@dataclass(frozen=True, eq=False)
class Dataset:
    """The training and validation splits. It holds nothing of the test split."""

    classes: list[str]
    channels: int
    image_size: Size
    mean: list[float]  # per channel, of the training split's pixels scaled to 0..1
    std: list[float]
    fingerprint: str
    train: Split
    val: Split

    @property
    def resize(self) -> str:
        return fit_in_words(self.image_size, self.channels)

    @property
    def streamed(self) -> bool:
        return self.train.streamed

    @property
    def nbytes(self) -> int:
        """Of the pixels held in memory."""
        return sum(split.images.nbytes for split in (self.train, self.val) if not are_files(split.images))

    def missing_files(self) -> list[str]:
        """Which of an evenly spread sample of the streamed files this machine cannot read."""
        paths = [
            os.fsdecode(path)
            for split in (self.train, self.val)
            if are_files(split.images)
            for path in split.images[:: -(-len(split) // FILES_PROBED)]
        ]
        return [path for path in paths if not os.access(path, os.R_OK)]


def open_dataset(spec: DataSpec, notify: Notify = silent) -> Dataset:
    return _open(_source(spec, notify), spec, notify)[0]


def open_test(spec: DataSpec, dataset: Dataset, notify: Notify = silent) -> Split | None:
    """The test split, prepared as `dataset` was and without the images that it shares with it."""
    part = _source(spec, notify).read("test")
    if part is None:
        return None
    part = _relabel(part, dataset.classes, "test")
    scanned = _scan_test(part, spec, dataset, notify, keep=not dataset.streamed)
    _refuse_unreadable(scanned)
    return _unseen(part, scanned, dataset.channels, [dataset.train, dataset.val], "test", notify)


def describe(spec: DataSpec, notify: Notify = silent) -> tuple[Dataset, dict[str, Any]]:
    """The data set, and what `ablate check` shows. Faults of the test split are reported and do not stop a search."""
    source = _source(spec, notify)
    dataset, sizes, carved = _open(source, spec, notify)
    splits = {"train": dataset.train, "val": dataset.val}
    problems = []
    try:
        if part := source.read("test"):
            part = _relabel(part, dataset.classes, "test")
            scanned = _scan_test(part, spec, dataset, notify, keep=False)
            _refuse_unreadable(scanned)
            sizes += scanned.sizes
            splits["test"] = _unseen(part, scanned, dataset.channels, [dataset.train, dataset.val], "test", notify)
    except InputError as error:
        problems.append(str(error))
        notify(f"The test split cannot be scored. {error}")
    return dataset, {
        "classes": dataset.classes,
        "channels": dataset.channels,
        "image_size": list(dataset.image_size),
        "streamed": dataset.streamed,
        "val_held_out": carved,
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
    return {"images": len(split), "per_class": dict(zip(classes, counts, strict=True))}


def _source(spec: DataSpec, notify: Notify) -> Source:
    # A small cache asks for streaming; it should not turn an ordinary array away.
    array_limit = max(spec.cache_bytes, DataSpec().cache_bytes)
    if spec.source == "fashion_mnist_sample":
        return ShippedImages(SAMPLE, array_limit)
    if spec.source in NAMED_SOURCES:
        return Torchvision(spec.source, Path(spec.root).expanduser(), notify)
    path = Path(spec.source).absolute()
    if path.is_dir():
        return Folder(path, notify)
    if not path.is_file():
        raise InputError(f"data.source: there is no {path}. As a name: {suggest(path.name, NAMED_SOURCES)}")
    if path.suffix.lower() == ".npz":
        return Npz(path, array_limit)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return LabelFile(path, notify)
    raise InputError(
        f"data.source: {path} is not a folder, an .npz or a .csv; unpack an archive, or save a sheet as 'CSV UTF-8'"
    )


def _open(source: Source, spec: DataSpec, notify: Notify) -> tuple[Dataset, Counter[Size], bool]:
    """Also the original sizes, and whether the validation split was held out from the training images."""
    train, val, carved = _choose_rows(source, spec, notify)
    room = _room(spec, train, len(train) + len(val), spec.channels)
    train_scan = scan(train.images, spec.size, spec.channels, room, notify)
    val_scan = scan(val.images, spec.size, spec.channels, room if train_scan.pixels is not None else 0, notify)
    _refuse_unreadable(train_scan, val_scan)
    if val_scan.pixels is None:
        train_scan.pixels = None

    channels = spec.channels or (3 if train_scan.colour or val_scan.colour else 1)
    mean, std = _moments(train_scan.histogram[:channels], notify)
    training = _split(train, train_scan, channels)
    validation = _unseen(val, val_scan, channels, [training], "validation", notify)
    if absent := sorted(set(range(len(train.classes))) - set(validation.labels.tolist())):
        notify(f"No validation images of: {some([train.classes[label] for label in absent])}.")

    fingerprint = hashlib.sha256(json.dumps([train.classes, channels, spec.size, len(training)]).encode())
    for split in (training, validation):
        fingerprint.update(split.digests.astype("<u8").tobytes() + split.labels.astype("<i8").tobytes())
    dataset = Dataset(train.classes, channels, spec.size, mean, std, fingerprint.hexdigest()[:16], training, validation)
    return dataset, train_scan.sizes + val_scan.sizes, carved


def _choose_rows(source: Source, spec: DataSpec, notify: Notify) -> tuple[Labelled, Labelled, bool]:
    """By labels alone, so that images outside `fraction` are never decoded."""
    train, val = source.read("train"), source.read("val")
    if train is None or len(train.classes) < 2:
        raise InputError(f"{spec.source} needs two classes or more; it has only {some(train.classes if train else [])}")
    if lone := [train.classes[label] for label in np.flatnonzero(np.bincount(train.labels) == 1)]:
        notify(f"Classes with one training image, which may be misspelt: {some([repr(name) for name in lone])}.")
    if carved := val is None:
        held = stratified(train.labels, spec.val_fraction, np.random.default_rng([spec.seed, 0]), least=1, spare=1)
        if not held.any():
            raise InputError(f"{spec.source} has one image of each class, which leaves none for validation")
        train, val = train.take(np.flatnonzero(~held)), train.take(np.flatnonzero(held))
    assert val is not None
    val = _without_files(_relabel(val, train.classes, "validation"), source.test_files(), notify)
    kept = stratified(train.labels, spec.fraction, np.random.default_rng([spec.seed, 1]), least=1, spare=0)
    return train.take(np.flatnonzero(kept)), val, carved


def _relabel(part: Labelled, classes: list[str], split: str) -> Labelled:
    """Match classes by name, so that one missing from this split shifts no label."""
    index = {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in part.classes if name not in index]:
        raise InputError(
            f"the {split} split has classes with no training images: {some([repr(name) for name in unknown])}; "
            f"the training classes are {some([repr(name) for name in classes], 10)}"
        )
    return Labelled(part.images, np.array([index[name] for name in part.classes], np.int64)[part.labels], classes)


def _without_files(val: Labelled, test_files: list[str], notify: Notify) -> Labelled:
    """Keep a search from validating on test files. Copies under other names are left to `open_test`."""
    if not test_files:
        return val
    reserved = {os.path.realpath(path) for path in test_files}
    shared = np.array([os.path.realpath(os.fsdecode(path)) in reserved for path in val.images])
    return val.take(_rows_left(val, shared, "validation", "test", notify))


def _unseen(part: Labelled, scanned: Scan, channels: int, seen: list[Split], name: str, notify: Notify) -> Split:
    shared = np.isin(scanned.digests, np.concatenate([split.digests for split in seen]))
    rows = _rows_left(part, shared, name, "training" if len(seen) == 1 else "training or validation", notify)
    split = _split(part, scanned, channels)
    return Split(split.images[rows], split.labels[rows], split.digests[rows], split.streamed) if shared.any() else split


def _rows_left(part: Labelled, shared: np.ndarray, name: str, other: str, notify: Notify) -> np.ndarray:
    if shared.all():
        raise InputError(
            f"every {name} image is also in the {other} split; give the {name} split its own, or remove it"
        )
    if shared.any():
        names = some([name_of(part.images, row) for row in np.flatnonzero(shared).tolist()])
        notify(f"Dropped {shared.sum():,} of {len(part):,} {name} images that are also in the {other} split: {names}.")
    return np.flatnonzero(~shared)


def _split(part: Labelled, scanned: Scan, channels: int) -> Split:
    pixels = with_channels(scanned.pixels, channels)
    return Split(part.images if pixels is None else pixels, part.labels, scanned.digests, streamed=pixels is None)


def _scan_test(part: Labelled, spec: DataSpec, dataset: Dataset, notify: Notify, keep: bool) -> Scan:
    room = _room(spec, part, len(part), dataset.channels) if keep else 0
    return scan(part.images, dataset.image_size, dataset.channels, room, notify)


def _room(spec: DataSpec, part: Labelled, count: int, channels: int | None) -> int:
    """How many channels of `count` images like these fit the cache: 0, 1 or 3."""
    plane_bytes = count * spec.size[0] * spec.size[1]
    most = channels or (1 if part.images.ndim == 3 else 3)
    room = next((each for each in (most, channels or 1) if each * plane_bytes <= spec.cache_bytes), 0)
    require_room(room * plane_bytes, "The decoded images", "lower data.cache_bytes to stream them")
    if not room and not are_files(part.images) and max(spec.size) > MAX_ENLARGEMENT * max(part.images.shape[1:3]):
        raise InputError(
            f"data.image_size enlarges these {part.images.shape[1]} × {part.images.shape[2]} images more than "
            f"{MAX_ENLARGEMENT} times, to {most * plane_bytes / 1e9:,.1f} GB in all; lower it"
        )
    return room


def _refuse_unreadable(*scans: Scan) -> None:
    if files := [line for scanned in scans for line in scanned.unreadable.values()]:
        raise InputError("\n  ".join([f"{len(files):,} of the images cannot be read; replace or remove:", *files]))


def _moments(histogram: np.ndarray, notify: Notify) -> tuple[list[float], list[float]]:
    levels = np.arange(256) / 255
    shares = histogram / histogram.sum(axis=1, keepdims=True)
    mean = (shares * levels).sum(axis=1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1))
    if not std.any():
        raise InputError("every training image is the same flat colour; 16-bit images are read with 65,535 as white")
    if not histogram[:, 24:].any():
        notify("The training images are all nearly black. If they hold 12 bits in 16, scale them to 0..65,535.")
    return mean.round(6).tolist(), np.where(std > 0, std, 1).round(6).clip(1e-6).tolist()  # a channel may be constant
