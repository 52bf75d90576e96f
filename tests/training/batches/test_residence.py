"""Pixels that stay on the device, with a CPU in the card's place."""

import shutil

import pytest
import torch

from ablate.data.dataset import resident_bytes, resident_splits
from ablate.data.loading import open_dataset, open_test
from ablate.study.train import TrainSpec
from ablate.training.batches import batches as module
from ablate.training.batches.batches import Batches
from tests.data.made_up import folder, opened, spec, steps

RECIPE = TrainSpec(batch_size=4, crop="pad", flip=True, randaugment=9, mixup=0.8, erasing=0.5)
PER_IMAGE = 3 * 8 * 8 + 8


@pytest.fixture
def root(tmp_path):
    counts = {"train/a": 6, "train/b": 5, "val/a": 2, "val/b": 2, "test/a": 2, "test/b": 1}
    return folder(tmp_path / "photos", counts, shape=(10, 14, 3))


def everything(batches, test):
    scored = [list(batches.evaluate(split, 3)) for split in (batches.dataset.val, test)]
    return steps(batches.train(RECIPE, 0, 0)), scored


@pytest.mark.parametrize("cache_bytes", [1, 10**6])
def test_resident_pixels_give_the_same_batches_with_no_file_and_in_the_bytes_foreseen(root, cache_bytes, monkeypatch):
    data = opened(root, cache_bytes=cache_bytes, eval_crop=0.8)
    test = open_test(spec(root, cache_bytes=cache_bytes), data)
    expected = everything(Batches(data, "cpu"), test)
    monkeypatch.setattr(module, "_free_bytes", lambda _: 10**6)
    monkeypatch.setattr(module, "COPY_BYTES", 800)
    batches = Batches(data, "cpu", test=test)
    shutil.rmtree(root)
    torch.testing.assert_close(everything(batches, test), expected, rtol=0, atol=0)
    assert sum(each.nbytes for pair in batches._resident.values() for each in pair) == resident_bytes(data, 10**6, test)


@pytest.mark.parametrize(("room", "kept"), [(2, 0), (10, 4 + 3), (11, 11), (17, 11 + 4), (18, 18)])
def test_half_of_a_card_is_left_for_training(root, room, kept):
    data = opened(root)
    assert resident_bytes(data, 2 * room * PER_IMAGE, open_test(spec(root), data)) == kept * PER_IMAGE


@pytest.mark.parametrize("cache_bytes", [1, 10**6])
def test_crops_come_from_the_originals_although_there_is_room(root, cache_bytes, monkeypatch):
    data, recipe = open_dataset(spec(root, cache_bytes=cache_bytes), cropped=True), TrainSpec(crop="resized")
    expected = steps(Batches(data, "cpu").train(recipe, 0, 0))
    monkeypatch.setattr(module, "_free_bytes", lambda _: 10**6)
    torch.testing.assert_close(steps(Batches(data, "cpu").train(recipe, 0, 0)), expected, rtol=0, atol=0)
    assert (data.train in resident_splits(data, 10**6)) != data.streamed


@pytest.mark.cuda
def test_a_gpu_keeps_streamed_images(root):
    data = opened(root, cache_bytes=1)
    expected = next(Batches(data, "cpu").train(TrainSpec(), 0, 0))
    batches = Batches(data, "cuda", workers=1)
    shutil.rmtree(root)
    torch.testing.assert_close(next(batches.train(TrainSpec(), 0, 0)).images.cpu(), expected.images)
