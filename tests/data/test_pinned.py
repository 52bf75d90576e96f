"""Fingerprints and pixels that stored runs rest on. The literals were printed by release 0.1.0: never update them."""

import hashlib
import shutil

import numpy as np
import pytest

from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches
from tests.data.made_up import deep_png, folder, noise, npz, opened, save, sheet

AS_FORMAT_1 = {"fit": "crop", "pixel_range": "full", "group": "none", "layout": "literal"}


def files(root, write):
    for index in range(20):
        write(root / "ab"[index % 2] / f"{index}", index)
    return root


def square(root):
    return folder(root, {"a": 12, "b": 9}, (12, 12, 3))


def with_table(root, header, cell):
    rows = [f"{name}/{index}.png,{name},{cell(index)}" for name in "ab" for index in range(9)]
    return sheet(square(root) / "labels.csv", f"path,label,{header}", rows)


def nested(root):
    shutil.copytree(square(root.parent / "copy"), square(root) / "nested")
    return root


def two_labels(root):
    for index in range(9):
        shutil.copy(square(root) / f"a/{index}.png", root / f"b/{index}.png")
    return root


def deep(seed, shape):
    return noise(seed, shape).astype(np.uint16) * 40 + 1000


def arrays(root, convert):
    return npz(root.parent / "a.npz", train_images=convert(noise(0, (23, 8, 8, 3))), val_images=None, val_labels=None)


CASES = {
    "square": square,
    "square csv": lambda root: with_table(root, "note", str),
    "square floats": lambda root: arrays(root, lambda images: images / np.float32(255)),
    "square integers": lambda root: arrays(root, lambda images: images.astype(np.int64) // 2),
    "tall": lambda root: folder(root, {"a": 12, "b": 9}, (30, 11, 3)),
    "16 bits": lambda root: files(root, lambda path, at: save(path.with_suffix(".png"), deep(at, (9, 12)))),
    "16-bit colour": lambda root: files(root, lambda path, at: deep_png(path.with_suffix(".png"), deep(at, (8, 8, 3)))),
    "floats": lambda root: files(
        root, lambda path, at: save(path.with_suffix(".tif"), deep(at, (8, 8)) / np.float32(2e4))
    ),
    "16-bit arrays": lambda root: arrays(root, lambda images: images.astype(np.uint16) * 40),
    "groups": lambda root: with_table(root, "patient_id", lambda index: index // 3),
    "flag": lambda root: with_table(root, "is_train", lambda index: index % 2),
    "holdout": lambda root: with_table(root, "usage", lambda index: ["train", "holdout"][index % 2]),
    "table beside classes": lambda root: with_table(root, "patient_id", lambda index: index // 3).parent,
    "nested": nested,
    "masks": lambda root: folder(root, {f"{name}/{kind}": 4 for name in "ab" for kind in ("images", "masks")}),
    "two labels": two_labels,
}
PINNED = {
    "square": ("6831c0c187ec3b6a", "bb864f3960083ff1"),
    "square csv": ("f0227c6f8ad895e0", "1ea1cf094ba22d14"),
    "square floats": ("b0842d4ed714787d", "313ef4b7aad2458e"),
    "square integers": ("8e47dd13409b444e", "147bdb635f8ca2cb"),
    "tall": ("addf57bae9a90516", "9ff6c1399b06a271"),
    "16 bits": ("04c7dd299d9f7143", "2344d77f904b9700"),
    "16-bit colour": ("9bc00b1728fdbc72", "c43676d892352035"),
    "floats": ("7924943659edef2c", "3bf76694f199bb40"),
    "16-bit arrays": ("68a1ac644147913e", "3afa067234f29415"),
    "groups": ("f0227c6f8ad895e0", "1ea1cf094ba22d14"),
    "flag": ("f0227c6f8ad895e0", "1ea1cf094ba22d14"),
    "holdout": ("f0227c6f8ad895e0", "1ea1cf094ba22d14"),
    "table beside classes": ("6831c0c187ec3b6a", "bb864f3960083ff1"),
    "nested": ("61c48e583c8e72e7", "55a68dadfa7b8222"),
    "masks": ("6833d9b69c36db41", "925e49559823965b"),
    "two labels": ("dde9a52e630bd5c7", "fef65fbb25a9308c"),
}


def summary(source, **settings):
    """The fingerprint, and a hash of the normalisation, the cached pixels and an epoch of streamed crops."""
    data, streamed = (opened(source, val_fraction=0.4, cache_bytes=room, **settings) for room in (10**6, 1))
    digest = hashlib.sha256(
        repr((data.mean, data.std)).encode() + data.train.images.tobytes() + data.val.images.tobytes()
    )
    for images, *_ in Batches(streamed, "cpu").train(TrainSpec(batch_size=8, crop="resized"), 0, 0):
        pixels = 255 * (images.numpy() * np.reshape(data.std, (-1, 1, 1)) + np.reshape(data.mean, (-1, 1, 1)))
        digest.update(np.rint(pixels).astype(np.uint8).tobytes())
    return data.fingerprint, digest.hexdigest()[:16]


@pytest.mark.parametrize("case", CASES)
def test_four_settings_give_what_format_1_gave(tmp_path, case):
    assert summary(CASES[case](tmp_path / "data"), **AS_FORMAT_1) == PINNED[case]


@pytest.mark.parametrize("fit", ["stretch", "pad"])
@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("square")])
def test_the_defaults_change_nothing_for_square_images_of_8_bits(tmp_path, case, fit):
    assert summary(CASES[case](tmp_path / "data"), fit=fit) == PINNED[case]
