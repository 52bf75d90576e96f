"""Decode every image once before training: to name bad files, find copies, measure pixels and fill the cache."""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import UnidentifiedImageError

from ablate.data.images import fit, load
from ablate.data.source import Notify, are_files, tidy
from ablate.study.values import Size

MAX_THREADS = 16
CHUNK_BYTES = 64_000_000  # of resized pixels that wait to be stored
NOTICE_SECONDS = 15


@dataclass
class Scan:
    digests: np.ndarray  # uint64 [N]
    pixels: np.ndarray | None  # uint8 [N, C, H, W], if they were kept
    histogram: np.ndarray = field(default_factory=lambda: np.zeros((3, 256), np.int64))  # of the resized pixels
    sizes: Counter[Size] = field(default_factory=Counter)
    colour: bool = False
    unreadable: dict[int, str] = field(default_factory=dict)  # by row: the path and the cause


@dataclass(frozen=True, slots=True)
class _Decoded:
    digest: int
    original_size: Size
    pixels: np.ndarray


def scan(images: np.ndarray, size: Size, channels: int | None, room: int, notify: Notify) -> Scan:
    """`room` is how many channels of these images the cache can hold: 0, 1 or 3."""
    pixels = np.empty((len(images), channels or 1, *size), np.uint8) if room >= (channels or 1) else None
    result = Scan(np.zeros(len(images), np.uint64), pixels)
    noticed = time.monotonic()
    for row, image in enumerate(_decode_all(images, size, grey=channels == 1)):
        if time.monotonic() - noticed > NOTICE_SECONDS:
            noticed = time.monotonic()
            notify(f"Checked {row:,} of {len(images):,} images")
        if isinstance(image, str):
            result.unreadable[row] = f"{name_of(images, row)}: {image}"
            continue
        if len(image.pixels) == 3 and not result.colour:
            result.colour = True
            result.pixels = with_channels(result.pixels, 3) if room == 3 else None
        if result.pixels is not None:
            result.pixels[row] = image.pixels
        result.digests[row] = image.digest
        result.sizes[image.original_size] += 1
        result.histogram += [np.bincount(plane.ravel(), minlength=256) for plane in image.pixels]
    return result


def with_channels(pixels: np.ndarray | None, channels: int) -> np.ndarray | None:
    return pixels if pixels is None or pixels.shape[1] == channels else pixels.repeat(channels, axis=1)


def name_of(images: np.ndarray, row: int) -> str:
    return tidy(os.fsdecode(images[row])) if are_files(images) else f"image {row}"


def _decode_all(images: np.ndarray, size: Size, grey: bool) -> Iterator[_Decoded | str]:
    def decode(rows: range) -> list[_Decoded | str]:
        return [_decode(images, row, size, grey) for row in rows]

    # Pillow releases the interpreter lock while it decodes a file; small arrays would only contend for it.
    threads = min(os.cpu_count() or 1, MAX_THREADS) if are_files(images) else 1
    step = max(1, min(64, CHUNK_BYTES // (3 * size[0] * size[1] * threads)))
    chunks = [range(start, min(start + step, len(images))) for start in range(0, len(images), step)]
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(chunks), threads):  # `map` over all of them would queue results without bound
            for chunk in (pool.map if threads > 1 else map)(decode, chunks[start : start + threads]):
                yield from chunk


def _decode(images: np.ndarray, row: int, size: Size, grey: bool) -> _Decoded | str:
    try:
        if are_files(images) and not Path(os.fsdecode(images[row])).is_file():  # opening a pipe would never return
            return "not a file, or a link to one that is gone"
        image = load(images, row)
    except UnidentifiedImageError:
        return "empty, or not an image"
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        return getattr(error, "strerror", None) or str(error) or type(error).__name__
    digest = hashlib.sha256(f"{image.mode}{image.size}".encode())
    digest.update(image.tobytes())
    pixels = fit(image.convert("L") if grey else image, size)
    return _Decoded(int.from_bytes(digest.digest()[:8]), (image.height, image.width), pixels)
