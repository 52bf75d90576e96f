import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from timm.data import auto_augment

from ablate.training.batches import randaugment
from tests.data.made_up import noise
from tests.training.batches.test_augment import copies, draws, photo, planes, sent, span


def operated(pixels, names, levels, fill=None):
    places = np.array([[*randaugment.OPERATIONS, None].index(name) for name in names])
    arguments = randaugment.arguments(places, np.array(levels, float), pixels.shape[2] / pixels.shape[3])
    return randaugment.layer(pixels, fill, **sent(arguments))


def test_randaugment_has_timms_operations():
    assert sorted(randaugment.OPERATIONS) == sorted(auto_augment._RAND_INCREASING_TRANSFORMS)


@pytest.mark.parametrize("name", randaugment.OPERATIONS)
def test_each_operation_equals_timms(name, monkeypatch):
    for mode, magnitude, sign in [("RGB", 9, 1), ("RGB", 4, -1), ("L", 7, 1)]:
        monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value, sign=sign: sign * value)
        image = photo(mode)
        fill = (120, 110, 100) if mode == "RGB" else (120,)
        settings = {"img_mean": fill, "interpolation": Image.Resampling.BILINEAR}
        expected = planes(auto_augment.AugmentOp(name, prob=1, magnitude=magnitude, hparams=settings)(image))
        pixels, colour = copies(planes(image), 1), torch.tensor(fill).float().view(-1, 1, 1)
        found = operated(pixels, [name], [sign * magnitude / 10], colour)
        errors = np.abs(found[0].numpy().astype(int) - expected)
        # Pillow leaves a warped image's edge hard, and here it is blended with the fill.
        assert np.quantile(errors, 0.9 if name in randaugment.WARPS else 1) <= 1


def test_randaugment_draws_per_image_and_leaves_a_quarter_alone():
    pixels = copies(planes(photo("RGB")), 300)
    found = pixels
    for layer in draws(pixels.shape[1:], randaugment=9).layers(span(300)):
        found = randaugment.layer(found, torch.zeros(3, 1, 1), **sent(layer))
    assert 50 < (found == pixels).flatten(1).all(1).sum() < 100
    assert len({image.numpy().tobytes() for image in found}) > 120


def test_an_image_gets_in_a_batch_what_it_would_get_alone():
    pixels, fill = torch.from_numpy(noise(0, (40, 3, 10, 12))), torch.full((3, 1, 1), 99.0)
    names, levels = [None] * 3 + [randaugment.OPERATIONS[row % 15] for row in range(37)], np.linspace(-1, 1, 40)
    alone = torch.cat([operated(pixels[row, None], [names[row]], [levels[row]], fill) for row in range(3, 40)])
    torch.testing.assert_close(operated(pixels, names, levels, fill), torch.cat([pixels[:3], alone]), atol=1, rtol=0)


@given(st.integers(0, 999), st.integers(1, 256), st.integers(1, 40))
def test_equalize_equals_pillows_to_the_bit(seed, levels, side):
    image = Image.fromarray(np.random.default_rng(seed).integers(levels, size=(side, 33, 3), dtype=np.uint8))
    found = operated(copies(planes(image), 1), ["Equalize"], [0])
    assert np.array_equal(found[0], planes(ImageOps.equalize(image)))
