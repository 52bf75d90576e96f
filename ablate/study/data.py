"""The `data` section."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from ablate.study.values import Quantity, Section, Seed, Size, of_type, one_or_list, real, whole

MAX_IMAGE_SIZE = 4096
NAMED_SOURCES = {
    "fashion_mnist_sample": "10,000 training, 2,000 validation and 2,000 test images; ships with ablate.",
    "fashion_mnist": "All of Fashion-MNIST, through torchvision.",
    "mnist": "MNIST, through torchvision.",
    "cifar10": "CIFAR-10, through torchvision.",
    "cifar100": "CIFAR-100, through torchvision.",
}


def _sides(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+)\s*[x×]\s*(\d+)", value)):
        if match[1] != match[2]:
            raise ValueError(f"{value!r} could put the height or the width first; write [height, width]")
        return match[1]
    return value


ImageSize = Annotated[int | tuple[int, ...], of_type(one_or_list(whole(1, MAX_IMAGE_SIZE), 2)), BeforeValidator(_sides)]


def as_size(sides: int | tuple[int, ...]) -> Size:
    return (sides, sides) if isinstance(sides, int) else (sides[0], sides[-1])


class DataSpec(Section):
    source: str = Field("fashion_mnist_sample", min_length=1)
    """A named source, an image folder, an `.npz` or a `.csv`. Paths are relative to the study file."""
    root: str = "~/.cache/ablate/data"
    """Where torchvision's data sets are looked for and downloaded to."""
    image_size: ImageSize = 32
    """The side in pixels, or `[height, width]`. At most 4,096."""
    channels: Annotated[int, of_type(whole(1, 3))] | None = None
    """1 or 3. By default 1 if every image is greyscale, and 3 otherwise."""
    val_fraction: Annotated[float, of_type(real(gt=0, lt=1))] = 0.1
    """The share of the training images held out where the source has no validation split."""
    fraction: Annotated[float, of_type(real(gt=0, le=1))] = 1.0
    """Train on this stratified share of the training split."""
    seed: Seed = 0
    """Seeds the held-out split and `fraction`. Trials' seeds never change the split."""
    cache_bytes: Quantity = 2_000_000_000
    """Image files that decode to more bytes than this are streamed from disk."""

    @field_validator("channels")
    @classmethod
    def _grey_or_rgb(cls, channels: int | None) -> int | None:
        if channels == 2:
            raise ValueError("expected 1 (greyscale) or 3 (RGB)")
        return channels

    @property
    def size(self) -> Size:
        return as_size(self.image_size)
