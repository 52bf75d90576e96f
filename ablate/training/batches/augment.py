"""Crops, flips, erasing and mixing, on a whole batch [b, C, H, W] at once.

Each makes its random draws on the host and adds them to the batch's parcel. The transform that it returns runs on the
device once that is sent, and leaves its input as it is.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.data.draws import BOX_DRAWS, Purpose, Step, crop_boxes, random_boxes
from ablate.training.batches.transfer import Parcel

Transform = Callable[[Tensor], Tensor]
Shape = tuple[int, int, int]  # of one image: C, H, W


def pad_crop(shape: Shape, step: Step, parcel: Parcel) -> Transform:
    """Move each image by up to an eighth of each side, filling with black."""
    channels, height, width = shape
    down, across = height // 8, width // 8
    top, left = (step.uniform(Purpose.CROP, 2) * [2 * down + 1, 2 * across + 1]).astype(np.int64).T
    per_row = width + 2 * across
    per_channel = per_row * (height + 2 * down)
    offsets = np.arange(len(top)) * channels * per_channel + top * per_row + left
    starts = parcel.add(offsets)

    def crop(pixels: Tensor) -> Tensor:
        padded = F.pad(pixels, (across, across, down, down)).contiguous()
        # A view with a window at every byte: one index picks a crop, several times faster than rows and columns do.
        return padded.as_strided((int(offsets[-1]) + 1, *shape), (1, per_channel, per_row, 1))[starts()]

    return crop


def resized_crop(shape: Shape, step: Step, parcel: Parcel) -> Transform:
    _, height, width = shape
    boxes = crop_boxes(step.uniform(Purpose.CROP, *BOX_DRAWS), height, width)
    left, top, right, bottom = (boxes / [width, height, width, height]).T
    zero = np.zeros_like(left)
    theta = np.stack([right - left, zero, left + right - 1, zero, bottom - top, top + bottom - 1], axis=1)
    resample = warp(theta.reshape(-1, 2, 3), shape, "border", parcel)
    return lambda pixels: resample(pixels.float()).round_().byte()


def warp(theta: np.ndarray, shape: Shape, padding: str, parcel: Parcel) -> Transform:
    """Sample at `theta` [b, 2, 3] times each output position, in coordinates that run from -1 to 1."""
    y, x = ((2 * np.arange(side, dtype=np.float32)[:, None] + 1) / side - 1 for side in shape[1:])
    per_x, per_y, offset = theta.astype(np.float32).transpose(2, 0, 1)[:, :, None]  # each [b, 1, 2]
    # A sum in place of `affine_grid`'s matrix product, which TF32 and autocast would round by a part of a pixel.
    columns, rows = parcel.add((per_x * x)[:, None]), parcel.add((per_y * y + offset)[:, :, None])
    return lambda images: F.grid_sample(images, columns() + rows(), padding_mode=padding, align_corners=False)


def flip(step: Step, parcel: Parcel) -> Transform:
    rows = parcel.add(np.flatnonzero(step.uniform(Purpose.FLIP) < 0.5))
    return lambda pixels: pixels.index_copy(0, rows(), pixels.index_select(0, rows()).flip(3))


def erase(probability: float, shape: Shape, step: Step, parcel: Parcel) -> Transform:
    """Fill a box of 2% to a third of a normalised image with standard normal noise."""
    rng = step.generator(Purpose.ERASING)
    noise = parcel.add(rng.standard_normal(shape, np.float32))  # one field a batch; each image shows its own part
    chosen = rng.random(len(step.batch))[step.loaded] < probability
    draws = rng.random((len(step.batch), *BOX_DRAWS))[step.loaded]
    boxes, found = random_boxes(draws, *shape[1:], area=(0.02, 1 / 3), max_ratio=1 / 0.3)
    inside = _inside(boxes * (chosen & found)[:, None], shape, parcel)
    return lambda images: torch.where(inside(), noise(), images)


def mix(
    mixup: float, cutmix: float, classes: int, shape: Shape, step: Step, parcel: Parcel
) -> tuple[Transform, Transform]:
    """Mixup or CutMix with one weight for the batch: for the images, and from labels to probabilities [b, classes].

    Neighbours in the shuffled batch are paired, so a rank loads at most two images beyond its own.
    The last image of an odd batch stays as it is.
    """
    count, rng = len(step.rows), step.generator(Purpose.MIXING)
    partners, every_class = parcel.add(np.minimum(np.arange(count) ^ 1, count - 1)), parcel.add(np.arange(classes))
    if cuts := cutmix and (not mixup or rng.random() < 0.5):
        sides = np.array([shape[2], shape[1]])
        centre, half = rng.integers(sides), (sides * np.sqrt(1 - rng.beta(cutmix, cutmix))).astype(int) // 2
        low, high = (centre - half).clip(0, sides), (centre + half).clip(0, sides)
        weight = float((high - low).prod() / sides.prod())  # of the box as it is after clipping
        inside = _inside(np.concatenate([low, high])[None], shape, parcel)
    else:
        weight = 1 - rng.beta(mixup, mixup)

    def mixed(images: Tensor) -> Tensor:
        return torch.where(inside(), images[partners()], images) if cuts else images.lerp(images[partners()], weight)

    def probabilities(labels: Tensor) -> Tensor:
        targets = (labels[:, None] == every_class()).float()
        return targets.lerp(targets[partners()], weight)

    return mixed, probabilities


def _inside(boxes: np.ndarray, shape: Shape, parcel: Parcel) -> Callable[[], Tensor]:
    """A mask [b, 1, H, W] from boxes [b, 4]."""
    left, top, right, bottom = boxes.T[:, :, None, None, None]
    y, x = np.arange(shape[1])[:, None], np.arange(shape[2])
    rows, columns = parcel.add((top <= y) & (y < bottom)), parcel.add((left <= x) & (x < right))
    return lambda: rows() & columns()
