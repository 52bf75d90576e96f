"""From an image to the pixels that a model sees, in training and after export alike."""

import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict

from ablate.data.images.boxes import crop_boxes
from ablate.data.images.decoding import decode, eight_bits
from ablate.data.images.depth import PixelRange
from ablate.errors import InputError
from ablate.study.values import Size

Box = tuple[float, float, float, float]  # left, top, right, bottom
CROP = np.dtype(
    [
        ("box", "f8", 4),  # in shares of the image's width and height
        ("spare", "f8"),  # how many times larger than `image_size` it is
    ]
)
FIT_IN_WORDS = {
    "stretch": "resize all of it to {} (PIL.Image.Image.resize)",
    "pad": "resize all of it, keeping its shape, to lie centred on black in {} (PIL.ImageOps.pad)",
    "crop": "resize its largest central region of the target's shape to {} (PIL.ImageOps.fit)",
}
COVER_IN_WORDS = "resize all of it, keeping its shape, to just cover {}"
RANGE_IN_WORDS = " (from more bits, {:.9g} is black and {:.9g} white)"
MAX_OVERHANG = 50  # times the target; a sliver that was resized whole could fill the memory


class Preparation(BaseModel):
    """All that decides an image's 8-bit pixels."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    image_size: Size
    channels: int
    fit: Literal["stretch", "pad", "crop"]
    eval_crop: float = 1.0  # the central share of each side that is kept
    pixel_range: PixelRange | None = None  # of images of more than 8 bits; by default 0 to 65,535, or to 1 for floats

    def changed(self, **fields: Any) -> "Preparation":
        return self.model_copy(update=fields)

    @property
    def uncropped_size(self) -> Size:
        """What an image is fitted to before its centre is taken. It is rounded down, as in timm."""
        height, width = self.image_size
        return math.floor(height / self.eval_crop), math.floor(width / self.eval_crop)

    def in_words(self) -> str:
        depth = RANGE_IN_WORDS.format(*self.pixel_range) if self.pixel_range else ""
        size = "{} high by {} wide with Pillow's bicubic filter".format(*self.uncropped_size)
        fit = FIT_IN_WORDS[self.fit].format(size)
        if self.uncropped_size != self.image_size:
            fit = COVER_IN_WORDS.format(size) if self.fit == "crop" else fit
            fit += ", then keep the central {} by {} (torchvision's CenterCrop)".format(*self.image_size)
        return (
            "Turn the image upright by its EXIF tag, lay it on white if it is transparent, convert it to 8-bit "
            f"{'greyscale' if self.channels == 1 else 'RGB'}{depth}, and {fit}."
        )

    def fitted(self, image: Image.Image) -> np.ndarray:
        """uint8 [C, H, W] of an 8-bit image. A grey one has one channel, whatever `channels` is."""
        resize = {"stretch": self._resized, "pad": self._padded, "crop": self._covering}[self.fit]
        (height, width), pixels = self.image_size, resize(image, self.uncropped_size)
        top, left = round((pixels.shape[1] - height) / 2), round((pixels.shape[2] - width) / 2)
        return pixels[:, top : top + height, left : left + width]

    def _covering(self, image: Image.Image, size: Size) -> np.ndarray:
        height, width = size
        rows, columns = (
            max(height, width * image.height // image.width),
            max(width, height * image.width // image.height),
        )
        if size != self.image_size and rows * columns <= MAX_OVERHANG * height * width:
            return self._resized(image, (rows, columns))  # whole, as in the evaluation behind published accuracies
        scale = min(image.width / width, image.height / height)
        left, top = max(image.width - scale * width, 0) / 2, max(image.height - scale * height, 0) / 2
        return self._resized(image, size, (left, top, image.width - left, image.height - top))

    def _padded(self, image: Image.Image, size: Size) -> np.ndarray:
        height, width = size
        rows = max(1, min(height, round(image.height / image.width * width)))
        columns = max(1, min(width, round(image.width / image.height * height)))
        top, left = round((height - rows) / 2), round((width - columns) / 2)
        margins = (0, 0), (top, height - rows - top), (left, width - columns - left)
        return np.pad(self._resized(image, (rows, columns)), margins)

    def random_crops(self, sizes: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """A CROP for each of the heights and widths [n, 2], with the proportions that `fitted` gives its subject."""
        (height, width), (rows, columns) = self.image_size, sizes.T
        frame, margins = sizes, np.zeros_like(sizes)  # what the box is drawn in, and what lies around the image there
        if self.fit == "pad":
            frame = np.maximum(sizes, np.rint(np.stack([columns * height / width, rows * width / height], axis=1)))
            margins = (frame - sizes) // 2
        elif self.fit == "stretch":
            frame = np.stack([rows, np.maximum(np.rint(rows * width / height), 1)], axis=1)
        crops = np.zeros(len(sizes), CROP)
        covered = frame if self.fit == "stretch" else sizes
        crops["box"] = (crop_boxes(draws, *frame.T) - np.tile(margins[:, ::-1], 2)) / np.tile(covered[:, ::-1], 2)
        left, top, right, bottom = crops["box"].T
        crops["spare"] = np.minimum((bottom - top) * rows / height, (right - left) * columns / width)
        return crops

    def region(self, stored: Any, crop: np.void) -> np.ndarray:
        """uint8 [h, w, C] of an original, still to be resized to `image_size`. It is black beyond the image's edge."""
        image = eight_bits(decode(stored, float(crop["spare"])), self.pixel_range)
        left, top, right, bottom = (
            round(x * side) for x, side in zip(crop["box"].tolist(), image.size * 2, strict=True)
        )
        if left == right:  # in a sliver that is stretched
            left, right = (left - 1, right) if left else (0, 1)
        region = image.crop((left, top, right, bottom))
        return np.atleast_3d(np.array(region.convert("L") if self.channels == 1 else region))

    def keeps_whole(self, sizes: np.ndarray) -> bool:
        """Whether images of these heights and widths [n, 2] lose neither detail nor edges in being fitted."""
        height, width = self.image_size
        uncut = self.fit != "crop" or (sizes[:, 0] * width == sizes[:, 1] * height).all()
        return bool(uncut and (sizes <= self.image_size).all())

    def _resized(self, image: Image.Image, size: Size, box: Box | None = None) -> np.ndarray:
        image = image.convert("L") if self.channels == 1 else image
        pixels = np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC, box))
        return pixels.reshape(*size, -1).transpose(2, 0, 1)


def prepare(image: str | Path | Image.Image, preparation: Preparation) -> np.ndarray:
    """The uint8 [C, H, W] that validation would have had for this image."""
    try:
        pixels = preparation.fitted(eight_bits(decode(image), preparation.pixel_range))
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        name = "the image" if isinstance(image, Image.Image) else image
        raise InputError(f"cannot read {name}: {why_unreadable(error)}") from error
    return pixels.repeat(preparation.channels // len(pixels), axis=0)


def why_unreadable(error: Exception) -> str:
    if isinstance(error, Image.UnidentifiedImageError):
        return "empty, or not an image"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
