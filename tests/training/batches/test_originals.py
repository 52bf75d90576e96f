"""`crop: resized` of images that are larger than `image_size`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

from ablate.data.dataset import Split
from ablate.data.images.boxes import BOX_DRAWS, crop_boxes
from ablate.data.images.decoding import decode
from ablate.data.images.preparation import Preparation
from ablate.data.loading import open_dataset
from ablate.data.sources import torch_datasets as given_module
from ablate.errors import InputError
from ablate.study.data import DataSpec
from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches
from ablate.training.batches.streaming import stream
from tests.data.made_up import deep_png, folder, noise, opened, save, spec

DRAWS = np.random.default_rng(0).random((12, BOX_DRAWS))


@pytest.fixture(scope="module")
def photo():
    return Image.fromarray(load_sample_image("flower.jpg")).crop((128, 16, 512, 272))


def crops(path, upright, size, channels=3, fit="crop", **settings):
    preparation = Preparation(image_size=size, channels=channels, fit=fit, **settings)
    drawn = preparation.random_crops(np.tile(upright.size[::-1], (len(DRAWS), 1)), DRAWS)
    paths, request = np.array([bytes(path)] * len(DRAWS)), (np.arange(len(DRAWS)), drawn)
    return next(
        stream(Split(paths, request[0], request[0], True), [request], preparation, batch_size=len(DRAWS), workers=0)
    ).astype(int)


def pillows(upright, size):
    boxes = crop_boxes(DRAWS, upright.height, upright.width)
    return np.stack([np.atleast_3d(upright.crop(box).resize(size[::-1])).transpose(2, 0, 1) for box in boxes.tolist()])


def pixels_of(data):
    batches = Batches(replace(data, mean=[0.0], std=[1 / 255]), "cpu")
    return next(batches.train(TrainSpec(batch_size=64, crop="resized"), 0, 0)).images


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize(("stored", "channels"), [("RGB", 3), ("RGB", 1), ("L", 3), ("CMYK", 3)])
def test_a_crop_equals_pillows(photo, tmp_path, orientation, stored, channels):
    (exif := Image.Exif())[0x0112] = orientation
    path = save(tmp_path / "a.jpg", photo.convert(stored), exif=exif, quality=95)
    upright = ImageOps.exif_transpose(Image.open(path)).convert("RGB" if channels == 3 else "L")
    errors = np.abs(crops(path, upright, (140, 150), channels) - pillows(upright, (140, 150)))
    assert errors.mean() < 0.2 and errors.max() <= 8  # each rounds and clips between its two passes
    # These are decoded at a smaller scale, which moves a box by up to half a pixel of the crop.
    assert np.abs(crops(path, upright, (24, 28), channels) - pillows(upright, (24, 28))).mean() < 4


def test_a_jpeg_is_decoded_smaller_but_never_below_the_crops_size(photo, tmp_path):
    path, preparation = save(tmp_path / "a.jpg", photo), Preparation(image_size=(24, 24), channels=3, fit="stretch")
    assert [decode(path, spare).width for spare in (1.9, 2, 3.9, 4, 50)] == [384, 192, 192, 96, 48]
    for crop in preparation.random_crops(np.tile([256, 384], (len(DRAWS), 1)), DRAWS):
        assert 23 <= min(preparation.region(path, crop).shape[:2]) <= 49


def test_a_crop_of_sixteen_bits_takes_the_range(photo, tmp_path):
    path = deep_png(tmp_path / "a.png", 1000 + 4 * np.asarray(photo).astype(np.uint16))
    assert np.abs(crops(path, photo, (40, 40), pixel_range=(1000, 2020)) - pillows(photo, (40, 40))).max() <= 2


def test_under_pad_the_black_margins_are_cropped_too(photo, tmp_path):
    found = crops(save(tmp_path / "a.png", photo), photo, (40, 40), fit="pad")
    assert np.abs(found - pillows(ImageOps.pad(photo, (384, 384)), (40, 40))).max() <= 2


@pytest.mark.parametrize("cache_bytes", [1, 10**6])
@pytest.mark.parametrize(("crop_from", "seen"), [("original", True), ("copy", False)])
def test_crops_show_what_the_copy_has_lost(tmp_path, cache_bytes, crop_from, seen):
    for index in range(20):
        wide = np.full((30, 90), index, np.uint8)
        wide[:, :25] = wide[:, 65:] = 255  # outside the central square
        save(tmp_path / "ab"[index % 2] / f"{index}.png", wide)
    for side in (8, 96):
        settings = {"fit": "crop", "image_size": side, "cache_bytes": cache_bytes, "crop_from": crop_from}
        assert (pixels_of(open_dataset(spec(tmp_path, **settings), cropped=True)).max() > 128) == seen


def test_originals_are_kept_only_where_they_are_needed(tmp_path):
    root = folder(tmp_path, {"a": 4, "b": 4}, shape=(12, 16))
    for settings, needed in (({}, True), ({"image_size": 16}, False), ({"crop_from": "copy"}, False)):
        assert open_dataset(spec(root, **settings), cropped=True).needs_loaders == needed
    assert not opened(root).needs_loaders
    with pytest.raises(ValueError, match="cropped=True"):
        pixels_of(opened(root))
    data = open_dataset(spec(root), cropped=True)
    (root / "a").rename(root / "gone")
    assert data.missing_files()


def test_a_users_dataset_is_cropped_at_full_size_or_refused_with_a_way_out(monkeypatch):
    given = {"train": [(Image.fromarray(noise(index, (20, 20 + index))), index % 2) for index in range(20)]}
    cached, streamed = (DataSpec(image_size=8, cache_bytes=room) for room in (10**6, 1))
    assert torch.equal(*(pixels_of(open_dataset(each, datasets=given, cropped=True)) for each in (cached, streamed)))
    monkeypatch.setattr(given_module, "array_limit", lambda spec: 1000)
    with pytest.raises(InputError, match="crop_from: copy"):
        open_dataset(cached, datasets=given, cropped=True)
