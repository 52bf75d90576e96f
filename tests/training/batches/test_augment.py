import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from scipy.stats import ks_2samp
from timm.data import Mixup
from torchvision.transforms import RandomResizedCrop

from ablate.data.images.boxes import BOX_DRAWS, crop_boxes
from ablate.study.train import TrainSpec
from ablate.training.batches import augment
from ablate.training.batches.draws import Draws, Span
from ablate.training.batches.transfer import send_together
from tests.data.made_up import noise


def span(count, steps=1):
    return Span(np.zeros((steps, count), int), slice(0, count), slice(0, count))


def draws(shape, **recipe):
    return Draws(TrainSpec(**recipe), tuple(shape), 0, 0)


def sent(arrays):
    return send_together({0: arrays}, torch.device("cpu"))[0]


def copies(image, count):
    return torch.from_numpy(image).expand(count, *image.shape)


def photo(mode):
    """Smooth, of limited range, and not square."""
    pixels = noise(0, (6, 8, 3)) // 4 * 3 + 30
    return Image.fromarray(pixels).resize((48, 36)).filter(ImageFilter.SMOOTH).convert(mode)


def planes(image):
    return np.atleast_3d(image).transpose(2, 0, 1).copy()


def test_pad_crop_gives_each_image_its_own_shift_of_up_to_an_eighth():
    image = noise(0, (3, 8, 16))
    padded = np.pad(image, [(0, 0), (1, 1), (2, 2)])
    shifts = {padded[:, top : top + 8, left : left + 16].tobytes() for top in range(3) for left in range(5)}
    crops = augment.pad_crop(copies(image, 200), **sent(draws(image.shape).shifts(span(200))))
    assert {crop.numpy().tobytes() for crop in crops} == shifts


def test_flip_mirrors_about_half():
    image = noise(0, (3, 4, 4))
    flipped = augment.flip(copies(image, 400), **sent(draws(image.shape).flips(span(400)))).numpy()
    mirrored, same = ((flipped == each).all(axis=(1, 2, 3)) for each in (image[..., ::-1], image))
    assert (mirrored ^ same).all()
    assert 160 < mirrored.sum() < 240


@pytest.mark.parametrize("size", [(200, 300), (30, 200)])
def test_crop_boxes_are_distributed_as_torchvisions(size):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = [RandomResizedCrop.get_params(torch.empty(size), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(600)]
    left, top, right, bottom = crop_boxes(np.random.default_rng(0).random((600, BOX_DRAWS)), *size).T
    for ours, expected in zip((top, left, bottom - top, right - left), np.transpose(theirs), strict=True):
        assert ks_2samp(ours, expected, method="asymp").pvalue > 0.001


def test_resized_crop_equals_pillows():
    image = photo("RGB")
    boxes = crop_boxes(draws((3, 36, 48)).crops(span(8)), 36, 48)
    crops = augment.resized_crop(copies(planes(image), 8), **sent(draws((3, 36, 48)).zooms(span(8))))
    for crop, box in zip(crops, boxes, strict=True):
        expected = planes(image.resize(image.size, Image.Resampling.BILINEAR, tuple(box)))
        assert np.abs(crop.numpy().astype(int) - expected).max() <= 1


def test_erasing_fills_one_box_of_the_right_size_with_noise():
    drawn = draws((3, 32, 40), erasing=0.25)
    images, strip = torch.full((400, 3, 32, 40), 9.0), torch.from_numpy(drawn.noise())
    erased = augment.erase_(images, strip, **sent(drawn.erasures(span(400))))
    masks = [mask for mask in erased[:, 0] != 9 if mask.any()]
    assert 70 < len(masks) < 130
    for mask in masks:
        assert mask.sum() == mask.any(0).sum() * mask.any(1).sum()
        assert 0.015 < mask.float().mean() < 0.36
    assert erased[erased != 9].std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("mixup", "cutmix", "kinds"), [(0.8, 0, {False}), (0, 1, {True}), (0.8, 1, {False, True})])
def test_mixed_targets_are_the_shares_of_the_pixels(mixup, cutmix, kinds):
    images = torch.eye(5)[:, :, None, None].expand(5, 5, 12, 16)  # image i is white in channel i alone
    drawn = sent(draws((5, 12, 16), mixup=mixup, cutmix=cutmix).mixtures(span(5, steps=60)))
    mixed, targets = augment.mix(images.expand(60, -1, -1, -1, -1), torch.arange(5).expand(60, 5), 5, **drawn)
    torch.testing.assert_close(mixed.mean((3, 4)), targets)
    torch.testing.assert_close(targets.sum(2), torch.ones(60, 5))
    assert set(((mixed == 0) | (mixed == 1)).flatten(1).all(1).tolist()) == kinds
    assert targets[:, 0, 0].std() > 0.1
    assert torch.equal(targets[:, 0, 0], targets[:, 3, 3])  # one weight for a batch


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.8, 0), (0, 1.0), (0.2, 2.0)])
def test_mixing_weights_are_distributed_as_timms(mixup, cutmix):
    np.random.seed(0)
    theirs = [Mixup(mixup, cutmix)._mix_batch(torch.zeros(2, 1, 90, 120)) for _ in range(1500)]
    ours = 1 - draws((1, 90, 120), mixup=mixup, cutmix=cutmix).mixtures(span(2, steps=1500))["shares"]
    assert ks_2samp(ours.round(6), np.round(theirs, 6), method="asymp").pvalue > 0.001
