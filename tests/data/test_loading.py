import json
import pickle

import numpy as np
import pytest

from ablate.data.description import describe
from ablate.data.loading import open_test
from ablate.data.sources.source import are_files
from ablate.errors import InputError
from tests.data.made_up import folder, noise, npz, opened, save, spec, watch_reading

PETS = {f"{split}/{name}": 3 for split in ("train", "val", "test") for name in ("cat", "dog")}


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
