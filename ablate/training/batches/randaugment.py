"""RandAugment on many images, with the operations and strengths of timm's `rand-m9-mstd0.5-inc1` at any magnitude.

timm's operations take one Pillow image, and torchvision's one strength for a whole batch. Here each image has its own
level, from -1 to 1, whose size is the magnitude over 10. All warps run as one, and so do all operations that are a
table from old pixel values to new: the host turns their levels into the coefficients of one formula.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.training.batches.augment import warp
from ablate.training.batches.transfer import Arrays

LAYERS = 2
PROBABILITY = 0.5  # that a layer's operation is applied
MAGNITUDE_STD = 0.5
ENHANCEMENT = 0.9  # at a level of 1
TABLES = ("Invert", "PosterizeIncreasing", "SolarizeIncreasing", "SolarizeAdd", "BrightnessIncreasing")
WARPS = ("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel")
OTHERS = ("ColorIncreasing", "ContrastIncreasing", "SharpnessIncreasing", "AutoContrast", "Equalize")
OPERATIONS = (*TABLES, *WARPS, *OTHERS)  # a random number picks from these, so their order is part of what a seed means


def arguments(operations: np.ndarray, levels: np.ndarray, aspect: float) -> Arrays:
    """What `layer` takes, from each image's level and place in OPERATIONS. A place past their end leaves it alone.

    `aspect` is the images' height over their width.
    """
    rows = np.argsort(operations.astype(np.uint8), kind="stable")
    ends = np.bincount(operations, minlength=len(OPERATIONS)).cumsum()[: len(OPERATIONS)].tolist()
    levels = levels[rows]
    parts = [levels[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    others = parts[-len(OTHERS) :]
    return {
        "rows": rows[: ends[-1]],
        "tables": _coefficients(*parts[: len(TABLES)]),
        "warps": _matrices(aspect, *parts[len(TABLES) : -len(OTHERS)]),
        **{name: -ENHANCEMENT * part.reshape(-1, 1, 1, 1) for name, part in zip(OTHERS, others, strict=True)},
    }


def layer(pixels: Tensor, fill: Tensor, rows: Tensor, **groups: Tensor) -> Tensor:
    """On uint8 images. Each group takes as many of `rows` as it has arguments.

    `fill` [C, 1, 1] is the colour of what a warp brings into view.
    """
    if not len(rows):
        return pixels
    functions: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "tables": _look_up,
        "warps": lambda part, theta: warp(part - fill, theta, "zeros").add_(fill),
        "ColorIncreasing": lambda part, weights: _blend(part, _grey, weights),
        "ContrastIncreasing": lambda part, weights: _blend(part, _mean_grey, weights),
        "SharpnessIncreasing": lambda part, weights: _blend(part, _smooth, weights),
        "AutoContrast": lambda part, _: _auto_contrast(part),
        "Equalize": lambda part, _: _equalize(part),
    }
    parts = pixels.index_select(0, rows).split_with_sizes([groups[name].shape[0] for name in functions])
    images = [functions[name](part, groups[name]) for name, part in zip(functions, parts, strict=True) if part.numel()]
    return pixels.index_copy(0, rows, torch.cat(images).round_().clamp_(0, 255).byte())


def _filled(neutral: tuple[float, ...], *parts: tuple[np.ndarray, dict[int, np.ndarray | float]]) -> np.ndarray:
    """A row for each level of each part: `neutral`, but for the columns that the part gives."""
    table, start = np.full((sum(len(levels) for levels, _ in parts), len(neutral)), neutral, np.float32), 0
    for levels, columns in parts:
        for column, values in columns.items():
            table[start : start + len(levels), column] = values
        start += len(levels)
    return table


def _coefficients(*levels: np.ndarray) -> np.ndarray:
    """[n, 4, 1] for `_look_up`."""
    invert, posterize, solarize, add, brightness = levels
    return _filled(
        (1, 256, 0, 1),
        (invert, {1: 0}),
        (posterize, {0: 2 ** (4 + np.floor(4 * abs(posterize)))}),
        (solarize, {1: 256 - np.floor(256 * abs(solarize))}),
        (add, {2: np.floor(110 * abs(add))}),
        (brightness, {3: 1 + ENHANCEMENT * brightness}),
    )[..., None]


def _look_up(pixels: Tensor, coefficients: Tensor) -> Tensor:
    spacing, inverted_from, added_to_dark, gain = coefficients.unbind(1)
    values = torch.arange(256.0, device=pixels.device)
    tables = torch.where(values < inverted_from, (values / spacing).floor_().mul_(spacing * gain), 255 - values)
    return tables.addcmul_(added_to_dark, values < 128).gather(1, pixels.flatten(1).long()).view(pixels.shape)


def _matrices(aspect: float, *levels: np.ndarray) -> np.ndarray:
    """[n, 2, 3] for `warp`. A shear's offset holds an edge still, as timm's does."""
    rotate, shear_x, shear_y, move_x, move_y = levels
    cos, sin = np.cos(np.deg2rad(30) * rotate), np.sin(np.deg2rad(30) * rotate)
    return _filled(
        (1, 0, 0, 0, 1, 0),
        (rotate, {0: cos, 1: -aspect * sin, 3: sin / aspect, 4: cos}),
        (shear_x, dict.fromkeys((1, 2), 0.3 * aspect * shear_x)),
        (shear_y, dict.fromkeys((3, 5), 0.3 / aspect * shear_y)),
        (move_x, {2: 2 * 0.45 * move_x}),
        (move_y, {5: 2 * 0.45 * move_y}),
    ).reshape(-1, 2, 3)


def _blend(pixels: Tensor, plain: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
    """Toward the plain version of each image, or away from it at a negative weight."""
    images = pixels.float()
    return images.lerp_(plain(images), weights)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _mean_grey(images: Tensor) -> Tensor:
    return _grey(images.mean((2, 3), keepdim=True))


def _smooth(images: Tensor) -> Tensor:
    """Pillow's SMOOTH filter, which leaves the border alone."""
    smooth = images.clone()
    if min(images.shape[2:]) > 2:
        smooth[..., 1:-1, 1:-1].lerp_(F.avg_pool2d(images, 3, stride=1), 9 / 13)
    return smooth


def _auto_contrast(pixels: Tensor) -> Tensor:
    images = pixels.float()
    low = images.amin((2, 3), keepdim=True)
    spread = images.amax((2, 3), keepdim=True) - low
    varies = spread > 0
    return images.sub_(low * varies).mul_(torch.where(varies, 255 / spread, 1))


def _equalize(pixels: Tensor) -> Tensor:
    """As Pillow does it: the brightest value that occurs is left out of the step."""
    values = pixels.flatten(2).long()
    counts = values.new_zeros(*values.shape[:2], 256).scatter_(2, values, 1, reduce="add")
    darker = counts.cumsum(2).sub_(counts).float()  # for each value, how many pixels are
    step = darker.gather(2, pixels.flatten(2).amax(2, keepdim=True).long()) // 255
    tables = torch.where(step > 0, darker.add_(step // 2).div_(step).floor_(), torch.arange(256.0, device=step.device))
    return tables.gather(2, values).view(pixels.shape)
