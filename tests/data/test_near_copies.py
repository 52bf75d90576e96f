import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from sklearn.datasets import load_digits, load_sample_image

from ablate.data import near_copies
from ablate.data.description import describe
from ablate.data.loading import open_dataset, open_test
from ablate.errors import InputError
from ablate.study.data import DataSpec
from tests.data.made_up import opened, save, spec


def tiles():
    """Parts of a photograph that do not overlap."""
    photo = Image.fromarray(load_sample_image("china.jpg"))
    return [photo.crop((x, y, x + 64, y + 48)) for y in range(180, 372, 48) for x in range(0, 640, 64)]


@pytest.fixture
def root(tmp_path):
    """Validation and test have five images of their own, and three copies."""
    images = tiles()
    for at, image in enumerate(images):
        save(tmp_path / ("train" if at < 30 else "val" if at < 35 else "test") / "ab"[at % 2] / f"{at}.png", image)
    save(tmp_path / "val/a/copy0.jpg", images[0], quality=50)
    save(tmp_path / "val/b/copy1.png", images[1].resize((32, 24)))
    save(tmp_path / "val/a/copy3.jpg", images[3].resize((160, 120)), quality=80)  # under the other label
    save(tmp_path / "test/a/copy4.webp", images[4], quality=80)
    save(tmp_path / "test/b/copy5.png", images[5].resize((48, 48), Image.Resampling.LANCZOS))
    save(tmp_path / "test/a/copy30.jpg", images[30], quality=70)  # of a validation image
    return tmp_path


@pytest.mark.parametrize("how", [{}, {"cache_bytes": 1}, {"image_size": 96, "eval_crop": 0.8}, {"channels": 1}])
def test_copies_leave_validation_and_test(root, how):
    notices, how = [], {"image_size": 32} | how
    data, found = describe(spec(root, **how), notices.append)
    assert [split["images"] for split in found["splits"].values()] == [30, 5, 5]
    assert all(f"copy{at}." in "".join(notices) for at in (0, 1, 3, 4, 5, 30))
    for copy in root.glob("*/*/copy*"):
        copy.unlink()
    assert opened(root, **how).fingerprint == data.fingerprint


def test_with_exact_duplicates_they_are_scored(root):
    data = opened(root, duplicates="exact")
    assert (len(data.val), len(open_test(spec(root, duplicates="exact"), data))) == (8, 8)


def test_a_later_launch_searches_only_if_an_image_has_changed(root, monkeypatch):
    first = opened(root).fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(near_copies, "candidates", None)
        assert opened(root).fingerprint == first
    save(root / "train/a/0.png", tiles()[0].rotate(180))
    assert len(opened(root).val) == 6


def test_several_copies_in_training_hide_none_and_a_split_of_copies_is_refused(tmp_path):
    for at, image in enumerate(tiles()[:10]):
        for split, quality in (("train", 95), ("train", 85), ("train", 75), ("val", 65)):
            save(tmp_path / split / "ab"[at % 2] / f"{at}-{quality}.jpg", image, quality=quality)
    with pytest.raises(InputError, match=r"every validation image is a near copy.*`duplicates: exact`"):
        opened(tmp_path, image_size=32)


def test_classes_that_differ_only_in_sharpness_keep_their_images():
    train, val = [], []
    for at, image in enumerate(tiles()):
        pair = [(image, "sharp"), (image.filter(ImageFilter.GaussianBlur(0.6)), "blurred")]
        train.append(pair[at % 2]), val.append(pair[1 - at % 2])
    assert len(open_dataset(DataSpec(), datasets={"train": train, "val": val}).val) == 40


def alike(kind, at, rng):
    y, x = np.mgrid[:48, :48] / 48 + rng.normal(0, 0.004, (2, 1, 1))
    grain = rng.normal(0, 4, (48, 48))
    if kind == "flat":
        return np.full((48, 48, 3), rng.integers(256, size=3))
    if kind == "stripes":
        return 128 + 100 * np.sin(12 * (x, y)[at % 2] + rng.uniform(0, 6.3)) + grain
    if kind == "shots":  # four of each scene
        return (
            np.asarray(Image.fromarray(np.random.default_rng(at % 50).uniform(40, 210, (6, 6))).resize((48, 48)))
            + grain
        )
    return rng.normal(60, 4) + 120 * np.exp(-((abs(x - 0.5) - 0.2) ** 2 / 0.02 + (y - 0.5) ** 2 / 0.1)) + grain


@pytest.mark.parametrize("kind", ["x-rays", "flat", "stripes", "shots", "digits"])
def test_different_images_that_look_alike_when_small_are_all_scored(kind):
    rng = np.random.default_rng(0)
    images = load_digits().images[:200] * 15 if kind == "digits" else [alike(kind, at, rng) for at in range(200)]
    items = [(image.clip(0, 255).astype(np.uint8), at % 2) for at, image in enumerate(images)]
    assert len(open_dataset(DataSpec(), datasets={"train": items[:100], "val": items[100:]}).val) == 100


def test_copies_of_smooth_images_are_found(tmp_path):
    rng = np.random.default_rng(0)
    for at in range(24):
        image = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((64, 64))
        save(tmp_path / ("train" if at < 20 else "val") / "ab"[at % 2] / f"{at}.png", image)
        if at < 12:
            copy = image.resize((48, 48)) if at < 4 else image
            save(tmp_path / "val" / "ab"[at % 2] / f"{at}.jpg", copy, quality=(90, 60)[at % 2])
    assert len(opened(tmp_path, image_size=32).val) == 4


@pytest.mark.parametrize("kind", ["ramps", "marks"])
def test_images_without_noise_are_scored(kind):
    rng, (y, x), items = np.random.default_rng(0), np.mgrid[:32, :32] / 32, []
    for at in range(200):
        if kind == "ramps":
            pixels = rng.uniform(0, 100) + rng.uniform(60, 150) * (x, y)[at % 2]
        else:  # one background, with a scratch that is a little brighter in validation
            pixels = np.asarray(tiles()[25].convert("L").resize((32, 32))) * 0.5 if at == 0 else items[0][0] * 1.0
            pixels[3 * (at % 10), 3 * (at % 100 // 10) :][:4] += 0 if at == 0 else 90 + 20 * (at // 100)
        items.append((pixels.astype(np.uint8), at % 2))
    assert len(open_dataset(DataSpec(), datasets={"train": items[:100], "val": items[101:]}).val) >= 98


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(7, 400))
def test_the_tree_finds_what_comparing_every_pair_finds(seed, count):
    rng, sketches = np.random.default_rng(seed), np.zeros(count + 20, near_copies.SKETCH)
    thumbnails = rng.integers(2, 254, size=(count + 20, 64))
    thumbnails[count::2] = thumbnails[rng.integers(count, size=10)] + rng.integers(-2, 3, size=(10, 64))
    sketches["thumbnail"], sketches["side"] = thumbnails, 500
    distances = np.abs(thumbnails[count:, None] - thumbnails[:count]).max(axis=2)
    expected = np.where(distances.min(axis=1) <= 2, distances.argmin(axis=1), -1)
    assert near_copies.candidates(sketches[count:], sketches[:count])[0].tolist() == expected.tolist()
