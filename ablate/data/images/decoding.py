"""One image, from a file, an array or Pillow, as upright 8-bit greyscale or RGB."""

import io
import math
import os
import re
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ablate.batch_job import cpu_grants
from ablate.data.images.depth import PixelRange, scaled

# Pillow goes by content, so a PNG named .jpg is read; naming the formats keeps it from starting Ghostscript on an EPS.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif"),
)
DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")  # Pillow's raw modes: big-endian, little-endian or native
MAX_THREADS = 16
Decoded = Image.Image | np.ndarray  # an array [H, W(, C)] where there are more than 8 bits


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def decoding_threads() -> int:
    return min(os.cpu_count() or 1, MAX_THREADS, *cpu_grants())


def read_file(path: bytes) -> tuple[io.BytesIO, int]:
    """Its content and a checksum of that. What is decoded is then what was checked, even if the file changes."""
    content = Path(os.fsdecode(path)).read_bytes()
    return io.BytesIO(content), len(content) % 2**32 << 32 | zlib.crc32(content)


def decode(image: Any, spare: float = 1) -> Decoded:
    """Upright and at its own depth, from a file, an array, a Pillow image or a call that gives one of those.

    A JPEG file is decoded up to `spare` times smaller, which is faster.
    """
    if callable(image):
        image = image()
    if isinstance(image, np.ndarray):
        return Image.fromarray(image) if image.dtype == np.uint8 else image
    if isinstance(image, Image.Image):
        # Until it is loaded, a 16-bit colour file can still be read in full.
        if _is_deep_colour(image) and (path := getattr(image, "filename", None)):
            return decode(path)
        return _at_own_depth(ImageOps.exif_transpose(image))
    file = image if isinstance(image, io.BytesIO) else os.fsdecode(image)
    with Image.open(file, formats=FORMATS) as opened:
        if spare >= 2:
            opened.draft(None, (math.ceil(opened.width / spare), math.ceil(opened.height / spare)))
        deep_colour = _is_deep_colour(opened)
        ImageOps.exif_transpose(opened, in_place=True)
        if deep_colour:
            return np.asarray(opened).astype(np.uint16) << 8 | _low_bytes(file)
        return _at_own_depth(opened)


def eight_bits(image: Decoded, pixel_range: PixelRange | None) -> Image.Image:
    """In mode L if it holds no colour, however it was stored, and otherwise RGB."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(scaled(image, pixel_range))
    if image.has_transparency_data:  # the colour under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode == "L":
        return image
    image = image if image.mode == "RGB" else image.convert("RGB")
    centre: Any = image.getpixel((image.width // 2, image.height // 2))
    if len(set(centre)) > 1:  # which settles it for most photographs
        return image
    red, green, blue = image.split()
    return red if red.tobytes() == green.tobytes() == blue.tobytes() else image


def _at_own_depth(image: Image.Image) -> Decoded:
    # Pillow's own conversion clips these at 255.
    return np.asarray(image) if image.mode == "F" or image.mode.startswith("I") else image


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _is_deep_colour(image: Image.Image) -> bool:
    if image.format not in ("PNG", "TIFF") or "transparency" in image.info:
        return False
    tiles = getattr(image, "tile", ())
    return bool(tiles) and all(DEEP_COLOUR.fullmatch(_raw_mode(tile)) for tile in tiles)


def _low_bytes(file: str | io.BytesIO) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one."""
    with Image.open(file, formats=FORMATS) as image:
        for at, tile in enumerate(image.tile):
            mode = _raw_mode(tile)
            big = mode[-1] == "B" or (mode[-1] == "N" and sys.byteorder == "big")
            swapped = mode[:-1] + ("L" if big else "B")
            image.tile[at] = tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image)
