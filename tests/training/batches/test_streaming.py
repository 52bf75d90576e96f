# ruff: noqa: F811 - the fixture is imported
import multiprocessing
import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from ablate.data.loading import open_dataset, open_test
from ablate.errors import AblateError, StorageError
from ablate.study.train import TrainSpec
from ablate.training.batches import batches as module
from ablate.training.batches.batches import Batches
from ablate.training.batches.streaming import stream
from tests.data.made_up import folder, noise, npz, opened, save, spec
from tests.training.batches.test_batches import EVERYTHING, assert_same, epoch, files  # noqa: F401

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


def pixels_of(data, crop="none", workers=0):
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
        pixels_of(data, crop, workers)


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_changed_file_is_not_scored(root, split):
    data = open_dataset(spec(root, cache_bytes=1))
    scored = data.val if split == "val" else open_test(spec(root), data)
    overwrite(root, split)
    with pytest.raises(StorageError, match=CHANGED.format(split)):
        list(Batches(data, "cpu").evaluate(scored, 4))


def test_a_changed_file_is_not_decoded_on_to_a_card(root, monkeypatch):
    monkeypatch.setattr(module, "_free_bytes", lambda device: 1e9)
    data = open_dataset(spec(root, cache_bytes=1))
    overwrite(root, "train")
    with pytest.raises(StorageError, match=CHANGED.format("train")):
        Batches(data, "cpu")


def test_another_nodes_copy_of_the_files_is_as_good(root):
    data = open_dataset(spec(root, cache_bytes=1))
    expected = pixels_of(data)
    shutil.copytree((root / "train").rename(root / "old"), root / "train", copy_function=shutil.copyfile)
    assert torch.equal(pixels_of(pickle.loads(pickle.dumps(data))), expected)


@pytest.mark.parametrize(
    ("crop", "settings"),
    [
        ("pad", {}),
        ("resized", {}),
        ("resized", {"image_size": 12}),
        ("resized", {"image_size": 30}),
        ("resized", {"crop_from": "copy"}),
        ("resized", {"train_on_val": True, "eval_crop": 0.8}),
    ],
)
def test_streaming_gives_the_batches_of_the_cache(files, tmp_path, crop, settings):
    recipe = EVERYTHING | {"crop": crop}
    for source in (files, npz(tmp_path / "a.npz", shape=(12, 12))):
        cached, streamed = (open_dataset(spec(source, cache_bytes=n, **settings), cropped=True) for n in (10**6, 1))
        assert streamed.streamed and not cached.streamed
        assert_same(epoch(streamed, recipe), epoch(cached, recipe))
        assert_same(*(list(Batches(each, "cpu").evaluate(each.val, 3)) for each in (streamed, cached)))


def test_streamed_batches_depend_on_neither_workers_nor_ranks(files):
    data = opened(files, cache_bytes=1)
    alone = epoch(data, EVERYTHING, 4)  # the last batch is one image
    ranks = [epoch(data, EVERYTHING, 4, rank=rank, world_size=2, workers=rank + 1) for rank in range(2)]
    for (images, *_), first, second in zip(alone, *ranks, strict=True):
        assert_same(torch.cat([first[0], second[0]]), images)


def test_loaders_that_run_ahead_overwrite_no_batch_in_use(files):
    data = opened(files, cache_bytes=1)
    selections, preparation = [(np.array([row]), None) for row in range(12)], data.preparation_of(data.train)
    alone = [pixels.copy() for pixels in stream(data.train, selections, preparation, batch_size=1, workers=0)]
    for at, pixels in enumerate(stream(data.train, selections, preparation, batch_size=1, workers=2)):
        time.sleep(0.03)
        np.testing.assert_array_equal(pixels, alone[at])


def test_streamed_pixels_stay_out_of_dev_shm(files):
    def mapped():
        return sum(part.size for part in psutil.Process().memory_maps() if part.path.startswith("/dev/shm/"))

    data, before = opened(files, cache_bytes=1, image_size=256), mapped()
    selections, preparation = [(np.arange(8), None)] * 3, data.preparation_of(data.train)
    for pixels in stream(data.train, selections, preparation, batch_size=8, workers=1):
        assert mapped() - before < pixels.nbytes / 4


def test_a_loader_that_dies_is_an_error_and_no_hang(files, monkeypatch):
    def train():
        batches = Batches(opened(files, cache_bytes=1, image_size=512), "cpu", workers=1)
        for _ in batches.train(TrainSpec(batch_size=2), 0, 0):
            time.sleep(0.2)  # so that the loader is ahead
            for loader in set(multiprocessing.active_children()) - others:
                loader.kill()

    # As in one of Ray's workers, where torch cannot listen for a child's death, as that takes the main thread.
    monkeypatch.setattr("torch.utils.data._utils.signal_handling._set_worker_pids", lambda *_: None)
    monkeypatch.setattr("torch.utils.data._utils.signal_handling._remove_worker_pids", lambda *_: None)
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)
    others = set(multiprocessing.active_children())
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        ThreadPoolExecutor().submit(train).result(60)


def test_a_file_that_goes_during_a_run_is_named(tmp_path):
    data = opened(folder(tmp_path, {"train/a": 2, "train/b": 2, "val/a": 1}), cache_bytes=1)
    (tmp_path / "train/b/1.png").unlink()
    with pytest.raises(AblateError, match=r"b/1\.png was readable"):
        epoch(data, {})
