"""No picture is destroyed, and `prepare` repeats what validation had."""

import numpy as np
import pytest
import torchvision.transforms.v2.functional as tv
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from timm.data.transforms_factory import transforms_imagenet_eval

from ablate.data.images.boxes import BOX_DRAWS
from ablate.data.images.preparation import Preparation, prepare
from ablate.data.loading import open_test
from ablate.errors import InputError
from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches
from tests.data.made_up import accuracy, folder, noise, opened, save, spec, steps

ORACLES = {
    "stretch": lambda image, size: tv.resize(image, size, tv.InterpolationMode.BICUBIC),
    "pad": lambda image, size: ImageOps.pad(image, size[::-1]),
    "crop": lambda image, size: ImageOps.fit(image, size[::-1]),
}
SIDES = st.tuples(st.integers(6, 24), st.integers(6, 24))


@settings(max_examples=90)
@given(st.sampled_from(list(ORACLES)), SIDES, SIDES)
def test_each_fit_is_what_the_usual_libraries_give(fit, shape, size):
    image = Image.fromarray(noise(0, (*shape, 3)))
    found = prepare(image, Preparation(image_size=size, channels=3, fit=fit))
    assert np.abs(found.transpose(1, 2, 0).astype(int) - ORACLES[fit](image, size)).max() <= (fit == "crop")


@settings(max_examples=90)
@given(st.sampled_from(["crop", "stretch"]), SIDES, st.integers(9, 24), st.sampled_from([0.875, 0.9, 0.5]))
def test_eval_crop_is_timms_evaluation(fit, shape, side, share):
    image, mode = Image.fromarray(noise(0, (*shape, 3))), {"crop": "center", "stretch": "squash"}[fit]
    oracle = transforms_imagenet_eval(side, share, mode, interpolation="bicubic", use_prefetcher=True)
    found = prepare(image, Preparation(image_size=(side, side), channels=3, fit=fit, eval_crop=share))
    assert np.array_equal(found, oracle(image))


@pytest.mark.parametrize("fit", ORACLES)
def test_eval_crop_cuts_scored_images_alone_and_is_told_apart(tmp_path, fit):
    root = folder(tmp_path, {f"{split}/{name}": 2 for split in ("train", "val", "test") for name in "ab"}, (20, 13, 3))
    whole, cut, streamed = (
        opened(root, fit=fit, **more) for more in ({}, {"eval_crop": 0.8}, {"eval_crop": 0.8, "cache_bytes": 1})
    )
    assert np.array_equal(cut.train.images, whole.train.images) and cut.mean == whole.mean
    assert whole.fingerprint != cut.fingerprint == streamed.fingerprint
    assert "10 high by 10 wide" in cut.resize and "central 8 by 8" in cut.resize
    for name, split in (("val", cut.val), ("test", open_test(spec(root), cut))):
        paths = sorted(root.glob(f"{name}/*/*"))
        assert np.array_equal([prepare(path, cut.preparation) for path in paths], split.images)
        larger = [prepare(path, Preparation(image_size=(10, 10), channels=3, fit=fit)) for path in paths]
        assert fit == "crop" or np.array_equal(np.array(larger)[..., 1:9, 1:9], split.images)
    for batch in (lambda of: steps(of.train(TrainSpec(batch_size=4), 0, 0)), lambda of: of.evaluate(of.dataset.val, 4)):
        assert np.array_equal(*(next(iter(batch(Batches(data, "cpu"))))[0] for data in (streamed, cut)))


def test_a_sliver_is_padded_and_not_lost():
    assert prepare(Image.new("L", (1, 500), 255), Preparation(image_size=(8, 8), channels=1, fit="pad")).max() == 255


@pytest.mark.parametrize(("fit", "learnt"), [("stretch", True), ("pad", True), ("crop", False)])
def test_a_subject_at_the_top_is_kept(tmp_path, fit, learnt):
    for index in range(120):
        person = 110 + noise(index, (30 + index % 9, 8)) // 16
        person[:6] = 255 * (index % 2)
        save(tmp_path / "ab"[index % 2] / f"{index}.png", person)
    assert (accuracy(opened(tmp_path, fit=fit, val_fraction=0.3))[0] > 0.9) == learnt


def test_the_fingerprint_follows_the_fit_where_it_changes_an_image(tmp_path):
    root = folder(tmp_path, {"a": 3, "b": 3}, (10, 20, 3))
    for size, distinct in ((8, 3), ([4, 8], 1)):
        assert len({opened(root, fit=fit, image_size=size).fingerprint for fit in ORACLES}) == distinct


@pytest.mark.parametrize(("fit", "ratio"), [("stretch", 4), ("pad", 1), ("crop", 1)])
def test_crops_of_originals_keep_the_proportions_that_validation_has(fit, ratio):
    checks = Image.fromarray((np.indices((320, 80)) // 8 % 2).sum(axis=0).astype(np.uint8) % 2 * 255)
    preparation, rng = Preparation(image_size=(160, 160), channels=1, fit=fit), np.random.default_rng(0)
    drawn = preparation.random_crops(np.tile([320, 80], (20, 1)), rng.random((20, BOX_DRAWS)))
    crops = np.stack([Image.fromarray(preparation.region(checks, crop)[..., 0]).resize((160, 160)) for crop in drawn])
    assert np.diff(crops > 127, axis=1).sum() / np.diff(crops > 127, axis=2).sum() == pytest.approx(ratio, rel=0.25)


@given(st.sampled_from(["stretch", "crop"]), st.integers(1, 60), st.integers(1, 60), SIDES, st.integers(0, 99))
def test_a_crop_of_an_original_is_never_empty_or_outside_it(fit, rows, columns, size, seed):
    preparation = Preparation(image_size=size, channels=1, fit=fit)
    draws = np.random.default_rng(seed).random((8, BOX_DRAWS))
    for crop in preparation.random_crops(np.tile([rows, columns], (8, 1)), draws):
        assert preparation.region(Image.new("L", (columns, rows), 255), crop).min() == 255


def test_prepare_names_a_file_that_it_cannot_read(tmp_path):
    with pytest.raises(InputError, match=r"gone\.png: No such file"):
        prepare(tmp_path / "gone.png", Preparation(image_size=(8, 8), channels=3, fit="pad"))
