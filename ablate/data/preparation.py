"""From an image to the pixels that a model sees, in training and after export alike."""

import math
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict

from ablate.data.boxes import crop_boxes
from ablate.data.depth import Range
from ablate.data.images import decode, eight_bits
from ablate.errors import InputError
from ablate.study.values import Size

Box = tuple[float, float, float, float]  # left, top, right, bottom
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
    pixel_range: Range | None = None  # of images of more than 8 bits; by default 0 to 65,535, or to 1 for floats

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

    def cropped(self, image: Image.Image, draws: np.ndarray) -> np.ndarray:
        """A random resized crop from the full-size image, with the proportions that `fitted` gives its subject."""
        height, width = self.image_size
        if self.fit == "pad":
            rows = max(image.height, round(image.width * height / width))
            columns = max(image.width, round(image.height * width / height))
            canvas = Image.new(image.mode, (columns, rows))
            canvas.paste(image, ((columns - image.width) // 2, (rows - image.height) // 2))
            image = canvas
        columns = max(1, round(image.height * width / height)) if self.fit == "stretch" else image.width
        left, top, right, bottom = crop_boxes(draws[None], image.height, columns)[0]
        across = image.width / columns
        return self._resized(image, self.image_size, (left * across, top, min(right * across, image.width), bottom))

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
