"""Fingerprints and pixels that stored runs rest on. The literals were printed by release 0.1.0: never update them."""

import hashlib
import shutil

import numpy as np
import pytest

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
    "square": ("6831c0c187ec3b6a", "df9569ba0216e7b1"),
    "square csv": ("f0227c6f8ad895e0", "7fae9e271f99704a"),
    "square floats": ("b0842d4ed714787d", "b52c83d3094bf0cc"),
    "square integers": ("8e47dd13409b444e", "146365dc5b78f1af"),
    "tall": ("addf57bae9a90516", "8446c49aec2ccaf0"),
    "16 bits": ("04c7dd299d9f7143", "c798f0c5250f60c6"),
    "16-bit colour": ("9bc00b1728fdbc72", "3bae28a37f84707e"),
    "floats": ("7924943659edef2c", "e5e136217bbd2b60"),
    "16-bit arrays": ("68a1ac644147913e", "a9645ebb6005709c"),
    "groups": ("f0227c6f8ad895e0", "7fae9e271f99704a"),
    "flag": ("f0227c6f8ad895e0", "7fae9e271f99704a"),
    "holdout": ("f0227c6f8ad895e0", "7fae9e271f99704a"),
    "table beside classes": ("6831c0c187ec3b6a", "df9569ba0216e7b1"),
    "nested": ("61c48e583c8e72e7", "1a10ffcac053b730"),
    "masks": ("6833d9b69c36db41", "88fe8b66cbfbf1ff"),
    "two labels": ("dde9a52e630bd5c7", "afe2496f75d0e778"),
}


def summary(source, **settings):
    """The fingerprint, and a hash of the normalisation and the cached pixels."""
    data = opened(source, val_fraction=0.4, **settings)
    digest = hashlib.sha256(
        repr((data.mean, data.std)).encode() + data.train.images.tobytes() + data.val.images.tobytes()
    )
    return data.fingerprint, digest.hexdigest()[:16]


@pytest.mark.parametrize("case", CASES)
def test_four_settings_give_what_format_1_gave(tmp_path, case):
    assert summary(CASES[case](tmp_path / "data"), **AS_FORMAT_1) == PINNED[case]


@pytest.mark.parametrize("fit", ["stretch", "pad"])
@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("square")])
def test_the_defaults_change_nothing_for_square_images_of_8_bits(tmp_path, case, fit):
    assert summary(CASES[case](tmp_path / "data"), fit=fit) == PINNED[case]
