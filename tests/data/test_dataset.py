import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ablate.data.dataset import describe, open_test
from ablate.data.rows import stratified
from ablate.data.sources.source import are_files
from ablate.errors import InputError
from tests.data.made_up import folder, noise, npz, opened, save, spec, watch_reading

PETS = {f"{split}/{name}": 3 for split in ("train", "val", "test") for name in ("cat", "dog")}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=80), st.floats(0.01, 0.99))
def test_a_stratified_share_takes_from_each_class_and_leaves_some(labels, share):
    labels = np.array(labels)
    chosen, fewer = (stratified(labels, s, np.random.default_rng(0), least=1, spare=1) for s in (share, share / 2))
    for label, count in Counter(labels.tolist()).items():
        taken = chosen[labels == label].sum()
        assert abs(taken - share * count) <= 1
        assert (count > 1) <= taken < count
    assert not (fewer & ~chosen).any()


def test_the_held_out_split_is_stratified_seeded_and_apart(tmp_path):
    root = folder(tmp_path, {"a": 40, "b": 20})
    data, half = opened(root), opened(root, fraction=0.5)
    assert np.bincount(data.val.labels).tolist() == [4, 2]
    assert len({image.tobytes() for image in [*data.train.images, *data.val.images]}) == 60
    assert np.array_equal(opened(root).val.images, data.val.images)
    assert not np.array_equal(opened(root, seed=1).val.images, data.val.images)
    assert np.bincount(half.train.labels).tolist() == [18, 9]
    assert np.array_equal(half.val.images, data.val.images)


def test_normalisation_comes_from_the_training_split(tmp_path):
    data = opened(npz(tmp_path / "a.npz", val_images=noise(5, (7, 8, 8, 3)) // 4))
    pixels = noise(0, (23, 8, 8, 3)) / 255
    assert data.mean == pytest.approx(pixels.mean((0, 1, 2)), abs=1e-6)
    assert data.std == pytest.approx(pixels.std((0, 1, 2)), abs=1e-6)


def test_the_fingerprint_follows_content_labels_and_preprocessing_but_not_the_path(tmp_path):
    root = folder(tmp_path / "here", PETS)
    first = opened(root).fingerprint
    root = root.rename(tmp_path / "there")
    save(root / "test/cat/0.png", noise(50))
    assert opened(root).fingerprint == first
    prints = [first, *(opened(root, **change).fingerprint for change in ({"image_size": 4}, {"channels": 1}))]
    (root / "train/cat/2.png").rename(root / "train/dog/(2).png")  # the same images in the same order
    prints.append(opened(root).fingerprint)
    save(root / "val/dog/0.png", noise(51))
    prints.append(opened(root).fingerprint)
    assert len(set(prints)) == 5


def test_a_search_opens_no_test_file(tmp_path, monkeypatch):
    root = folder(tmp_path, PETS | {"test/eel": 1})
    paths = watch_reading(monkeypatch)
    data = opened(root)
    assert sorted(paths) == sorted(str(path) for path in root.glob("[tv][ra]*/*/*.png"))
    with pytest.raises(InputError, match="'eel'"):
        open_test(spec(root), data)


@pytest.mark.parametrize("key", ["test_images", "test_labels"])
def test_a_search_reads_no_test_array(tmp_path, key):
    arrays = {"test_images": noise(2, (2, 8, 8, 3)), "test_labels": [0, 1], key: np.array([None, None])}
    data = opened(path := npz(tmp_path / "a.npz", **arrays))
    with pytest.raises(InputError, match=f"{key} holds pickled"):
        open_test(spec(path), data)


@pytest.mark.parametrize("cache_bytes", [1, 10**6])
def test_an_image_in_two_splits_leaves_the_evaluation_split(tmp_path, cache_bytes):
    root = folder(tmp_path, PETS)
    (root / "val/cat/link.png").symlink_to(root / "train/cat/0.png")
    save(root / "val/dog/resaved.bmp", Image.open(root / "train/dog/1.png"))
    shutil.copy(root / "train/cat/1.png", root / "test/cat/trained.png")
    shutil.copy(root / "val/cat/1.png", root / "test/cat/validated.png")
    (root / "val/cat/reserved.png").symlink_to(root / "test/cat/2.png")
    notices = []
    data = opened(root, notices.append, cache_bytes=cache_bytes)
    test = open_test(spec(root, cache_bytes=cache_bytes), data, notices.append)
    for split in (data.train, data.val, test):
        assert split.labels.tolist() == [0, 0, 0, 1, 1, 1]
        assert len(split.images) == 6
    for name in ("link.png", "resaved.bmp", "trained.png", "validated.png", "reserved.png"):
        assert name in " ".join(notices)


@pytest.mark.parametrize(("other", "cause"), [("train", "training"), ("test", "test")])
def test_val_cannot_be_another_split(tmp_path, other, cause):
    root = folder(tmp_path, {name: count for name, count in PETS.items() if "val" not in name})
    (root / "val").symlink_to(root / other)
    with pytest.raises(InputError, match=f"every validation image is also in the {cause} split"):
        opened(root)


def test_an_absent_or_unlabelled_test_split_is_none(tmp_path):
    root = folder(tmp_path, {"train/a": 3, "train/b": 3})
    data = opened(root)
    assert open_test(spec(root), data) is None
    save(root / "test/1.png", noise(9))
    assert open_test(spec(root), data) is None


def test_describe_counts_every_split_and_reports_a_bad_test_file(tmp_path):
    root = folder(tmp_path, PETS)
    save(root / "test/dog/wide.png", noise(9, (10, 30, 3)))
    found = json.loads(json.dumps(describe(spec(root))[1]))
    assert found["splits"]["test"] == {"images": 7, "per_class": {"cat": 3, "dog": 4}}
    assert found["splits"]["train"]["images"] == found["splits"]["val"]["images"] == 6
    assert found["original_sizes"]["commonest"] == [{"size": [8, 8], "images": 18}, {"size": [10, 30], "images": 1}]

    (root / "test/cat/empty.png").touch()
    notices = []
    assert "empty.png" in describe(spec(root), notices.append)[1]["test_problems"][0]
    assert "empty.png" in notices[0]


def test_streamed_data_holds_no_pixels_and_knows_when_its_files_are_gone(tmp_path):
    root = folder(tmp_path, PETS)
    cached, streamed = opened(root), pickle.loads(pickle.dumps(opened(root, cache_bytes=1)))
    assert [are_files(split.images) for split in (*cached.splits, *streamed.splits)] == [False, False, True, True]
    assert streamed.missing_files() == []
    (root / "val/dog/1.png").unlink()
    assert streamed.missing_files() == [str(root / "val/dog/1.png")]
    assert cached.missing_files() == []


def test_a_cache_larger_than_memory_is_refused(tmp_path, limit_memory):
    limit_memory(1_000_000)
    with pytest.raises(InputError, match=r"lower data\.cache_bytes"):
        opened(folder(tmp_path / "pets", PETS), image_size=256)


def test_a_wrong_source_is_named(tmp_path):
    with pytest.raises(InputError, match="did you mean cifar10"):
        opened(tmp_path / "cifar-10")
    (tmp_path / "pets.zip").touch()
    with pytest.raises(InputError, match="unpack an archive"):
        opened(tmp_path / "pets.zip")
