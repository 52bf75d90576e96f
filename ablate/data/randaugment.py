"""RandAugment on a batch, with the operations and strengths of timm's `rand-m9-mstd0.5-inc1` at any magnitude.

timm's operations take one Pillow image, and torchvision's one strength for a whole batch. Here each takes float images
[b, C, H, W] in 0..255 and a level [b, 1, 1, 1] from -1 to 1, whose size is the magnitude over 10.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ablate.data.augment import warp
from ablate.data.draws import Purpose, Step
from ablate.data.transfer import send

LAYERS = 2
PROBABILITY = 0.5  # that a layer's operation is applied
MAGNITUDE_STD = 0.5


def _auto_contrast(images: Tensor, level: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high > low, (images - low) * 255 / (high - low), images)


def _equalize(images: Tensor, level: Tensor) -> Tensor:
    from torchvision.transforms.v2.functional import equalize

    return equalize(images.byte()).float()


def _posterize(images: Tensor, level: Tensor) -> Tensor:
    spacing = (4 + (4 * level.abs()).floor()).exp2()
    return (images / spacing).floor() * spacing


def _solarize(images: Tensor, level: Tensor) -> Tensor:
    return torch.where(images < 256 - (256 * level.abs()).floor(), images, 255 - images)


def _solarize_add(images: Tensor, level: Tensor) -> Tensor:
    return torch.where(images < 128, images + (110 * level.abs()).floor(), images)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _smooth(images: Tensor) -> Tensor:
    """Pillow's SMOOTH filter, which leaves the border alone."""
    smooth = images.clone()
    if min(images.shape[2:]) > 2:
        smooth[..., 1:-1, 1:-1] = (9 * F.avg_pool2d(images, 3, stride=1) + 4 * images[..., 1:-1, 1:-1]) / 13
    return smooth


def _enhance(images: Tensor, plain: Tensor | float, level: Tensor) -> Tensor:
    return images + 0.9 * level * (images - plain)


def _moved(images: Tensor, level: Tensor, entries: dict[tuple[int, int], Tensor]) -> Tensor:
    """Warp by the identity with these entries replaced. What comes into view is zero."""
    theta = torch.eye(2, 3, device=images.device).repeat(len(level), 1, 1)
    for (row, column), values in entries.items():
        theta[:, row, column] = values.flatten()
    return warp(images, theta, "zeros")


def _aspect(images: Tensor) -> float:
    return images.shape[2] / images.shape[3]


def _rotate(images: Tensor, level: Tensor) -> Tensor:
    angle = torch.deg2rad(30 * level)
    cos, sin, aspect = angle.cos(), angle.sin(), _aspect(images)
    return _moved(images, level, {(0, 0): cos, (0, 1): -sin * aspect, (1, 0): sin / aspect, (1, 1): cos})


def _shear_x(images: Tensor, level: Tensor) -> Tensor:
    shear = 0.3 * level * _aspect(images)
    return _moved(images, level, {(0, 1): shear, (0, 2): shear})  # the offset holds the top edge still, as timm does


def _shear_y(images: Tensor, level: Tensor) -> Tensor:
    shear = 0.3 * level / _aspect(images)
    return _moved(images, level, {(1, 0): shear, (1, 2): shear})


Operation = Callable[[Tensor, Tensor], Tensor]
GEOMETRIC: dict[str, Operation] = {
    "Rotate": _rotate,
    "ShearX": _shear_x,
    "ShearY": _shear_y,
    "TranslateXRel": lambda images, level: _moved(images, level, {(0, 2): 2 * 0.45 * level}),
    "TranslateYRel": lambda images, level: _moved(images, level, {(1, 2): 2 * 0.45 * level}),
}
OPERATIONS: dict[str, Operation] = {
    "AutoContrast": _auto_contrast,
    "Equalize": _equalize,
    "Invert": lambda images, level: 255 - images,
    "PosterizeIncreasing": _posterize,
    "SolarizeIncreasing": _solarize,
    "SolarizeAdd": _solarize_add,
    "ColorIncreasing": lambda images, level: _enhance(images, _grey(images), level),
    "ContrastIncreasing": lambda images, level: _enhance(images, _grey(images).mean((2, 3), keepdim=True), level),
    "BrightnessIncreasing": lambda images, level: _enhance(images, 0.0, level),
    "SharpnessIncreasing": lambda images, level: _enhance(images, _smooth(images), level),
    **GEOMETRIC,
}


def apply(name: str, pixels: Tensor, level: Tensor, fill: Tensor) -> Tensor:
    """One operation on uint8 images. `fill` [C, 1, 1] is the colour of what a warp brings into view."""
    if name in GEOMETRIC:
        images = GEOMETRIC[name](pixels - fill, level) + fill
    else:
        images = OPERATIONS[name](pixels.float(), level)
    return images.round().clamp_(0, 255).byte()


def randaugment(pixels: Tensor, magnitude: float, fill: Tensor, step: Step) -> Tensor:
    """Each image draws its own operations and levels. Images that drew the same operation get it together."""
    rng, shape = step.generator(Purpose.RANDAUGMENT), (len(step.batch), LAYERS)
    choices = np.where(rng.random(shape) < PROBABILITY, rng.integers(len(OPERATIONS), size=shape), -1)[step.loaded]
    levels = (rng.normal(magnitude, MAGNITUDE_STD, shape).clip(0, 10) / 10 * rng.choice([-1, 1], shape))[step.loaded]
    pixels = pixels.clone()
    for layer in range(LAYERS):
        for choice, name in enumerate(OPERATIONS):
            if len(chosen := np.flatnonzero(choices[:, layer] == choice)):
                rows, level = send(chosen, pixels.device), send(levels[chosen, layer], pixels.device)
                pixels[rows] = apply(name, pixels[rows], level.view(-1, 1, 1, 1), fill)
    return pixels
