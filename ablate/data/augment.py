"""Crops, flips, erasing and mixing, on a whole batch [b, C, H, W] at once. No function changes its input."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.data.draws import BOX_DRAWS, Purpose, Step, crop_boxes, random_boxes
from ablate.data.transfer import send


def pad_crop(pixels: Tensor, step: Step) -> Tensor:
    """Move each image by up to an eighth of each side, filling with black."""
    count, _, height, width = pixels.shape
    down, across = height // 8, width // 8
    top, left = (step.uniform(Purpose.CROP, 2) * [2 * down + 1, 2 * across + 1]).astype(np.int64).T
    padded = F.pad(pixels, (across, across, down, down)).contiguous()
    # A view with a window at every byte: one index picks a crop, several times faster than indexing rows and columns.
    per_image, per_channel, per_row, _ = padded.stride()
    starts = np.arange(count) * per_image + top * per_row + left
    windows = padded.as_strided((int(starts[-1]) + 1, *pixels.shape[1:]), (1, per_channel, per_row, 1))
    return windows[send(starts, pixels.device)]


def resized_crop(pixels: Tensor, step: Step) -> Tensor:
    height, width = pixels.shape[2:]
    boxes = crop_boxes(step.uniform(Purpose.CROP, *BOX_DRAWS), height, width)
    left, top, right, bottom = (boxes / [width, height, width, height]).T
    zero = np.zeros_like(left)
    theta = np.stack([right - left, zero, left + right - 1, zero, bottom - top, top + bottom - 1], axis=1)
    return warp(pixels.float(), send(theta.reshape(-1, 2, 3), pixels.device), "border").round_().byte()


def warp(images: Tensor, theta: Tensor, padding: str) -> Tensor:
    """Sample at `theta` [b, 2, 3] times each output position, in coordinates that run from -1 to 1."""
    height, width = images.shape[2:]
    # Sums in place of `affine_grid`'s matrix product, which TF32 and autocast would round by a part of a pixel.
    x, y = ((2 * torch.arange(side, device=images.device) + 1) / side - 1 for side in (width, height))
    per_x, per_y, offset = theta[:, None, None].unbind(-1)  # each [b, 1, 1, 2]
    grid = per_x * x[:, None] + (per_y * y[:, None, None] + offset)
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)


def flip(pixels: Tensor, step: Step) -> Tensor:
    rows = send(np.flatnonzero(step.uniform(Purpose.FLIP) < 0.5), pixels.device)
    return pixels.index_copy(0, rows, pixels.index_select(0, rows).flip(3))


def erase(images: Tensor, probability: float, step: Step) -> Tensor:
    """Fill a box of 2% to a third of a normalised image with standard normal noise."""
    height, width = images.shape[2:]
    rng = step.generator(Purpose.ERASING)
    noise = rng.standard_normal(images.shape[1:], np.float32)  # one field a batch; each image shows its own part
    chosen = rng.random(len(step.batch))[step.loaded] < probability
    draws = rng.random((len(step.batch), *BOX_DRAWS))[step.loaded]
    boxes, found = random_boxes(draws, height, width, area=(0.02, 1 / 3), max_ratio=1 / 0.3)
    return torch.where(_inside(boxes * (chosen & found)[:, None], images), send(noise, images.device), images)


def mix(images: Tensor, labels: Tensor, classes: int, mixup: float, cutmix: float, step: Step) -> tuple[Tensor, Tensor]:
    """Mixup or CutMix with one weight for the batch, and the class probabilities [b, classes] that go with it.

    Neighbours in the shuffled batch are paired, so a rank loads at most two images beyond its own.
    The last image of an odd batch stays as it is.
    """
    count, _, height, width = images.shape
    rng = step.generator(Purpose.MIXING)
    partners = send(np.minimum(np.arange(count) ^ 1, count - 1), images.device)
    if cutmix and (not mixup or rng.random() < 0.5):
        sides = np.array([width, height])
        centre, half = rng.integers(sides), (sides * np.sqrt(1 - rng.beta(cutmix, cutmix))).astype(int) // 2
        low, high = (centre - half).clip(0, sides), (centre + half).clip(0, sides)
        weight = float((high - low).prod() / sides.prod())  # of the box as it is after clipping
        images = torch.where(_inside(np.concatenate([low, high])[None], images), images[partners], images)
    else:
        weight = 1 - rng.beta(mixup, mixup)
        images = images.lerp(images[partners], weight)
    targets = (labels[:, None] == torch.arange(classes, device=labels.device)).float()
    return images, targets.lerp(targets[partners], weight)


def _inside(boxes: np.ndarray, images: Tensor) -> Tensor:
    """A mask [b, 1, H, W] from boxes [b, 4]."""
    left, top, right, bottom = send(boxes, images.device)[:, :, None, None, None].unbind(1)
    y, x = (torch.arange(side, device=images.device) for side in images.shape[2:])
    return ((top <= y[:, None]) & (y[:, None] < bottom)) & ((left <= x) & (x < right))
