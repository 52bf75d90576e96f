"""RandAugment on a batch, with the operations and strengths of timm's `rand-m9-mstd0.5-inc1` at any magnitude.

timm's operations take one Pillow image, and torchvision's one strength for a whole batch. Here each image has its own
level, from -1 to 1, whose size is the magnitude over 10. All warps run as one, and so do all operations that are a
table from old pixel values to new: their matrices and tables are made on the host.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.data.draws import Purpose, Step
from ablate.training.batches.augment import Shape, Transform, warp
from ablate.training.batches.transfer import Parcel

LAYERS = 2
PROBABILITY = 0.5  # that a layer's operation is applied
MAGNITUDE_STD = 0.5
ENHANCEMENT = 0.9  # at a level of 1
VALUES = np.arange(256, dtype=np.float32)


def _posterize(level: float) -> np.ndarray:
    spacing = 2 ** (4 + int(4 * abs(level)))
    return VALUES // spacing * spacing


def _rotate(level: float, aspect: float) -> list[list[float]]:
    cos, sin = np.cos(np.deg2rad(30 * level)), np.sin(np.deg2rad(30 * level))
    return [[cos, -sin * aspect, 0], [sin / aspect, cos, 0]]


def _auto_contrast(pixels: Tensor) -> Tensor:
    images = pixels.float()
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high > low, (images - low) * 255 / (high - low), images)


def _equalize(pixels: Tensor) -> Tensor:
    """As Pillow does it: the brightest value that occurs is left out of the step."""
    values = pixels.flatten(2).long()
    counts = values.new_zeros(*values.shape[:2], 256).scatter_(2, values, 1, reduce="add")
    darker = (counts.cumsum(2) - counts).gather(2, values)  # for each pixel, how many are
    step = darker.amax(2, keepdim=True) // 255
    return torch.where(step > 0, (darker + step // 2) / step, values).floor_().view(pixels.shape)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _smooth(images: Tensor) -> Tensor:
    """Pillow's SMOOTH filter, which leaves the border alone."""
    smooth = images.clone()
    if min(images.shape[2:]) > 2:
        smooth[..., 1:-1, 1:-1].lerp_(F.avg_pool2d(images, 3, stride=1), 9 / 13)
    return smooth


# From a level, the new value of each old one.
TABLES: dict[str, Callable[[float], np.ndarray]] = {
    "Invert": lambda level: 255 - VALUES,
    "PosterizeIncreasing": _posterize,
    "SolarizeIncreasing": lambda level: np.where(256 - int(256 * abs(level)) > VALUES, VALUES, 255 - VALUES),
    "SolarizeAdd": lambda level: np.where(VALUES < 128, VALUES + int(110 * abs(level)), VALUES),
    "BrightnessIncreasing": lambda level: VALUES + ENHANCEMENT * level * VALUES,
}
# From a level and the height over the width, `warp`'s matrix. A shear's offset holds an edge still, as timm's does.
WARPS: dict[str, Callable[[float, float], list[list[float]]]] = {
    "Rotate": _rotate,
    "ShearX": lambda level, aspect: [[1, 0.3 * level * aspect, 0.3 * level * aspect], [0, 1, 0]],
    "ShearY": lambda level, aspect: [[1, 0, 0], [0.3 * level / aspect, 1, 0.3 * level / aspect]],
    "TranslateXRel": lambda level, aspect: [[1, 0, 2 * 0.45 * level], [0, 1, 0]],
    "TranslateYRel": lambda level, aspect: [[1, 0, 0], [0, 1, 2 * 0.45 * level]],
}
# The plain version of an image, which a positive level moves it away from.
BLENDS: dict[str, Transform] = {
    "ColorIncreasing": _grey,
    "ContrastIncreasing": lambda images: _grey(images.mean((2, 3), keepdim=True)),
    "SharpnessIncreasing": _smooth,
}
WITHOUT_LEVEL: dict[str, Transform] = {"AutoContrast": _auto_contrast, "Equalize": _equalize}
# A random number picks from these, so their order is part of what a seed means.
OPERATIONS = (
    *("AutoContrast", "Equalize", "Invert", "PosterizeIncreasing", "SolarizeIncreasing", "SolarizeAdd"),
    *("ColorIncreasing", "ContrastIncreasing", "BrightnessIncreasing", "SharpnessIncreasing", *WARPS),
)
Drawn = list[tuple[str, float]]  # an operation and a level for each image


def _together(drawn: Drawn, shape: Shape, fill: Tensor, parcel: Parcel) -> Transform:
    """From uint8 to float images, for operations that run as one."""
    first = drawn[0][0]
    if first in TABLES:
        tables = parcel.add(np.array([TABLES[name](level) for name, level in drawn], np.float32))
        return lambda pixels: tables().gather(1, pixels.flatten(1).long()).view(pixels.shape)
    if first in WARPS:
        theta = np.array([WARPS[name](level, shape[1] / shape[2]) for name, level in drawn])
        move = warp(theta, shape, "zeros", parcel)
        return lambda pixels: move(pixels - fill).add_(fill)
    if first in BLENDS:
        weights = parcel.add(np.array([-ENHANCEMENT * level for _, level in drawn]).reshape(-1, 1, 1, 1))
        return lambda pixels: (images := pixels.float()).lerp_(BLENDS[first](images), weights())
    return WITHOUT_LEVEL[first]


def layer(drawn: dict[int, tuple[str, float]], shape: Shape, fill: Tensor, parcel: Parcel) -> Transform:
    """On uint8 images, the operation and level that each of these rows drew.

    `fill` [C, 1, 1] is the colour of what a warp brings into view.
    """
    groups: dict[str, list[int]] = {}
    for row, (name, _) in drawn.items():
        groups.setdefault("tables" if name in TABLES else "warps" if name in WARPS else name, []).append(row)
    rows = parcel.add(np.concatenate(list(groups.values())))
    transforms = [_together([drawn[row] for row in group], shape, fill, parcel) for group in groups.values()]

    def apply(pixels: Tensor) -> Tensor:
        parts = pixels.index_select(0, rows()).split([len(group) for group in groups.values()])
        images = torch.cat([transform(part) for transform, part in zip(transforms, parts, strict=True)])
        return pixels.index_copy(0, rows(), images.round_().clamp_(0, 255).byte())

    return apply


def randaugment(magnitude: float, shape: Shape, fill: Tensor, step: Step, parcel: Parcel) -> list[Transform]:
    """One transform for each layer that any image takes."""
    rng, size = step.generator(Purpose.RANDAUGMENT), (len(step.batch), LAYERS)
    choices = np.where(rng.random(size) < PROBABILITY, rng.integers(len(OPERATIONS), size=size), -1)[step.loaded]
    levels = (rng.normal(magnitude, MAGNITUDE_STD, size).clip(0, 10) / 10 * rng.choice([-1, 1], size))[step.loaded]
    layers = (
        {row: (OPERATIONS[choice], strengths[row]) for row, choice in enumerate(chosen) if choice >= 0}
        for chosen, strengths in zip(choices.T.tolist(), levels.T.tolist(), strict=True)
    )
    return [layer(drawn, shape, fill, parcel) for drawn in layers if drawn]
