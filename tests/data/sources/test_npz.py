import zipfile

import numpy as np
import pytest

from ablate.errors import InputError
from tests.data.made_up import noise, npz, opened

IMAGES, LABELS = noise(0, (23, 8, 8, 3)), np.arange(23) % 3


@pytest.mark.parametrize(
    "changes",
    [
        {"train_labels": LABELS.astype(np.uint8)[:, None]},
        {"train_labels": LABELS.astype(float)},
        {"train_labels": LABELS.astype(str)},
        {"train_images": IMAGES.transpose(0, 3, 1, 2)},
        {"train_images": np.asfortranarray(IMAGES)},
        {"train_images": IMAGES / np.float32(255)},
        {"train_images": IMAGES.astype(float)},
        {"train_images": IMAGES.astype(np.int64)},
        {"train_images": IMAGES.astype(np.uint16) * 257},
    ],
)
def test_the_usual_ways_to_save_arrays_give_the_same_data(tmp_path, changes):
    data = opened(npz(tmp_path / "a.npz", **changes))
    assert np.array_equal(data.train.images, IMAGES.transpose(0, 3, 1, 2))
    assert np.array_equal(data.train.labels, LABELS)


def test_labels_with_gaps_are_matched_by_value(tmp_path):
    data = opened(npz(tmp_path / "a.npz", train_labels=LABELS * 5 + 1, val_labels=[11] * 7))
    assert data.classes == ["1", "6", "11"]
    assert data.val.labels.tolist() == [2] * 7


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train_labels": np.ones((23, 14), np.uint8)}, "Multi-label"),
        ({"train_labels": LABELS + 0.5}, "whole numbers"),
        ({"train_labels": LABELS - 1}, "no label"),
        ({"train_labels": LABELS[1:]}, "23 images and 22 labels"),
        ({"train_labels": LABELS.astype(object)}, "pickled"),
        ({"val_labels": None}, "both val_images and val_labels"),
        ({"train_images": None, "train_labels": None, "x_train": IMAGES}, "it holds .*x_train"),
        ({"train_images": noise(0, (23, 8, 8, 8))}, "expected 2D images"),
        ({"train_images": IMAGES / 128 - 1}, "not yet normalised"),
        ({"train_images": IMAGES * np.nan}, "from nan"),
        ({"train_images": IMAGES * 0}, "flat colour"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        opened(npz(tmp_path / "a.npz", **changes))


def test_a_cut_file_is_refused(tmp_path):
    path = npz(tmp_path / "a.npz")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="damaged"):
        opened(path)


@pytest.mark.parametrize(("cache_bytes", "cause"), [(10**9, "unpacks to 10,000.0 GB"), (10**14, "free memory")])
def test_a_bomb_is_refused_from_its_header(tmp_path, cache_bytes, cause):
    path = npz(tmp_path / "a.npz", train_images=None)
    with zipfile.ZipFile(path, "a") as archive, archive.open("train_images.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (10**9, 100, 100)})
    with pytest.raises(InputError, match=cause):
        opened(path, cache_bytes=cache_bytes)


def test_arrays_enlarged_past_the_cache_stay_at_their_own_size(tmp_path):
    data = opened(npz(tmp_path / "a.npz"), image_size=64, cache_bytes=100_000)
    assert data.streamed
    assert data.train.images.nbytes + data.val.images.nbytes == 30 * 8 * 8 * 3
    with pytest.raises(InputError, match="enlarges these 28 × 28 images"):
        opened("fashion_mnist_sample", image_size=4096)
