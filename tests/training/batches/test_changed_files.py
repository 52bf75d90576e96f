import os
import pickle
import shutil

import pytest
import torch

from ablate.data.dataset import open_dataset, open_test
from ablate.errors import StorageError
from ablate.study.train import TrainSpec
from ablate.training.batches import batches
from ablate.training.batches.batches import Batches
from tests.data.made_up import noise, save, spec

CHANGED = r"^\S+{}/b/1\.bmp has changed since the run began"


@pytest.fixture
def root(tmp_path):
    for number, split in enumerate(("train", "val", "test")):
        for at in range(4):
            save(tmp_path / split / "ab"[at % 2] / f"{at}.bmp", noise([number, at], (16, 16, 3)))
    return tmp_path


def overwrite(root, split):
    """With other pixels, and the same size, inode and modification time."""
    before = (path := root / split / "b/1.bmp").stat()
    os.utime(save(path, noise(99, (16, 16, 3))), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)


def epoch(data, crop="none", workers=0):
    chunks = Batches(data, "cpu", workers=workers).train(TrainSpec(crop=crop), 0, 0)
    return torch.cat([chunk.images.flatten() for chunk in chunks])


@pytest.mark.parametrize("train_on_val", [False, True])
@pytest.mark.parametrize(
    ("cache_bytes", "crop", "workers"), [(1, "none", 0), (1, "none", 1), (1, "resized", 0), (10**6, "resized", 0)]
)
def test_a_changed_file_is_not_trained_on(root, cache_bytes, crop, workers, train_on_val):
    data = open_dataset(spec(root, cache_bytes=cache_bytes, train_on_val=train_on_val), cropped=crop == "resized")
    overwrite(root, split := "val" if train_on_val else "train")
    with pytest.raises(StorageError, match=CHANGED.format(split)):
        epoch(data, crop, workers)


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_changed_file_is_not_scored(root, split):
    data = open_dataset(spec(root, cache_bytes=1))
    scored = data.val if split == "val" else open_test(spec(root), data)
    overwrite(root, split)
    with pytest.raises(StorageError, match=CHANGED.format(split)):
        list(Batches(data, "cpu").evaluate(scored, 4))


def test_a_changed_file_is_not_decoded_on_to_a_card(root, monkeypatch):
    monkeypatch.setattr(batches, "_free_bytes", lambda device: 1e9)
    data = open_dataset(spec(root, cache_bytes=1))
    overwrite(root, "train")
    with pytest.raises(StorageError, match=CHANGED.format("train")):
        Batches(data, "cpu")


def test_another_nodes_copy_of_the_files_is_as_good(root):
    data = open_dataset(spec(root, cache_bytes=1))
    expected = epoch(data)
    shutil.copytree((root / "train").rename(root / "old"), root / "train", copy_function=shutil.copyfile)
    assert torch.equal(epoch(pickle.loads(pickle.dumps(data))), expected)
