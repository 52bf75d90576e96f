"""One image, from a file or an array, as upright 8-bit greyscale or RGB of a given size."""

import os

import numpy as np
from PIL import Image, ImageOps

from ablate.data.source import are_files
from ablate.study.values import Size

# Pillow goes by content, so a PNG named .jpg is read; naming the formats keeps it from starting Ghostscript on an EPS.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif"),
)


def load(images: np.ndarray, row: int) -> Image.Image:
    """A full-size image, in mode L if it holds no colour, however it was stored, and otherwise RGB."""
    if not are_files(images):
        return _grey_or_rgb(Image.fromarray(images[row]))
    with Image.open(os.fsdecode(images[row]), formats=FORMATS) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _grey_or_rgb(image)


def _grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion clips these at 255
        return _eight_bits(np.asarray(image), white=1 if image.mode == "F" else 65535)
    if image.has_transparency_data:  # the colour under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode == "L":
        return image
    image = image.convert("RGB")
    red, green, blue = image.split()
    return red if red.tobytes() == green.tobytes() == blue.tobytes() else image


def _eight_bits(values: np.ndarray, white: int) -> Image.Image:
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}; scale them to 0..{white}")
    return Image.fromarray(np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8))


def fit(image: Image.Image, size: Size, box: tuple[float, float, float, float] | None = None) -> np.ndarray:
    """uint8 [C, H, W] of `box` (left, top, right, bottom); by default of the largest central box of that shape."""
    height, width = size
    if box is None:
        scale = min(image.width / width, image.height / height)
        left, top = max(image.width - scale * width, 0) / 2, max(image.height - scale * height, 0) / 2
        box = (left, top, image.width - left, image.height - top)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC, box))
    return pixels.reshape(height, width, -1).transpose(2, 0, 1)


def fit_in_words(size: Size, channels: int) -> str:
    return (
        f"Turn the image upright by its EXIF tag, lay it on white if it is transparent, convert it to 8-bit "
        f"{'greyscale' if channels == 1 else 'RGB'}, and resize its largest central region of the target's shape to "
        f"{size[0]} high by {size[1]} wide with Pillow's bicubic filter (PIL.ImageOps.fit)."
    )
