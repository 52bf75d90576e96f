import struct

import numpy as np
import pytest
from PIL import Image

from ablate.data.images.decoding import decode
from ablate.data.images.preparation import Preparation, prepare
from ablate.data.loading import open_test
from ablate.errors import InputError
from ablate.training.batches.batches import Batches
from tests.data.made_up import accuracy, deep_png, noise, npz, opened, save, spec


def frame(index):
    values = np.random.default_rng(index).normal(0, 15, (8, 8))
    values[3:6, 3:6] += 100 * (index % 2)
    return np.rint(values)


def faulty(values):
    values = (values + 51_660).astype(np.uint16)
    values[0], values[7, 7] = 0, 65_535  # a row with no data, and a hot pixel
    return values


DEEP = {
    "narrow": lambda path, values: save(path.with_suffix(".png"), (values + 51_660).astype(np.uint16)),
    "12 bits": lambda path, values: save(path.with_suffix(".tif"), (values * 10 + 1000).astype(np.uint16)),
    "signed": lambda path, values: save(path.with_suffix(".tif"), (values - 900).astype(np.int32)),
    "kelvin": lambda path, values: save(path.with_suffix(".tif"), (values / 100 + 300).astype(np.float32)),
    "faint": lambda path, values: save(path.with_suffix(".tif"), ((values + 100) / 1e8).astype(np.float32)),
    "colour": lambda path, values: deep_png(path.with_suffix(".png"), np.dstack([values, -values, values]) + 3900),
    "faulty pixels": lambda path, values: save(path.with_suffix(".png"), faulty(values)),
}


@pytest.mark.parametrize("form", DEEP)
def test_a_warm_spot_in_deep_images_is_learnt_and_prepared_alike_everywhere(tmp_path, form):
    paths = {
        split: [
            DEEP[form](tmp_path / split / str(at % 2) / f"{at:03}", frame(at)) for at in sorted(rows, key=(2).__rmod__)
        ]
        for split, rows in (("train", range(60)), ("val", range(60, 80)), ("test", range(80, 84)))
    }
    data, streamed = opened(tmp_path), opened(tmp_path, cache_bytes=1)
    assert len(np.unique(data.train.images)) > 80
    assert accuracy(data)[0] == 1
    assert accuracy(streamed) == accuracy(data)
    carried = Preparation.model_validate_json(data.preparation.model_dump_json())
    for split, found in (("val", data.val), ("test", open_test(spec(tmp_path), data))):
        assert np.array_equal([prepare(path, carried) for path in paths[split]], found.images)
    with Image.open(paths["val"][0]) as image:
        assert np.array_equal(prepare(image, carried), data.val.images[0])


def test_the_range_is_the_training_splits_alone(tmp_path):
    train, val = noise(0, (23, 8, 8)).astype(np.uint16) * 3 + 500, noise(1, (7, 8, 8)).astype(np.uint16) * 8
    path = npz(tmp_path / "a.npz", train_images=train, val_images=val)
    data, fixed = opened(path), opened(path, pixel_range=[0, 4095])
    assert data.preparation.pixel_range == (500, 1265)
    assert np.array_equal(data.val.images[:, 0], np.rint((val.astype(int) - 500) / 3).clip(0, 255))
    assert np.array_equal(fixed.val.images[:, 0], np.rint(val / 4095 * 255))
    assert len({data.fingerprint, fixed.fingerprint, opened(path, pixel_range="full").fingerprint}) == 3
    assert "500 is black and 1265 white" in data.resize
    assert next(Batches(opened(path, cache_bytes=1), "cpu").evaluate(data.val, 7))[0].shape == (7, 1, 8, 8)


@pytest.mark.parametrize("order", "<>")
def test_all_bits_of_a_colour_tiff_are_read(tmp_path, order):
    values = np.random.default_rng(0).integers(65_536, size=(3, 5, 3))
    tags = {256: 5, 257: 3, 258: 16, 259: 1, 262: 2, 273: 8, 277: 3, 278: 3, 279: 90}
    directory = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 98)
    content = start + values.astype(f"{order}u2").tobytes() + struct.pack(f"{order}H", len(tags)) + directory + bytes(4)
    (tmp_path / "a.tif").write_bytes(content)
    assert np.array_equal(decode(tmp_path / "a.tif"), values)


def test_no_one_range_suits_floats_and_16_bits(tmp_path):
    for index in range(8):
        DEEP["faint" if index < 4 else "narrow"](tmp_path / str(index % 2) / str(index), frame(index))
    with pytest.raises(InputError, match="pixel_range: full"):
        opened(tmp_path)


@pytest.mark.parametrize("value", ["wide", [5, 5], [0, 1, 2], 4095, [0, "x"]])
def test_a_range_is_a_word_or_two_rising_numbers(value):
    with pytest.raises(ValueError, match="pixel_range"):
        spec("a", pixel_range=value)
