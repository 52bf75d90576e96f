"""Decode every image once before training: to name bad files, find copies, measure pixels and fill the cache."""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ablate.data.images.decoding import decode, decoding_threads, eight_bits, read_file
from ablate.data.images.depth import DEPTH, EIGHT_BIT, depth_of, range_of
from ablate.data.images.file_index import FileIndex
from ablate.data.images.preparation import Preparation, why_unreadable
from ablate.data.near_copies import SKETCH, sketch_of
from ablate.data.sources.source import Notify, are_files, name_of
from ablate.study.values import Size

CHUNK_BYTES = 64_000_000  # of resized pixels that wait to be stored
NOTICE_SECONDS = 15
RECORD = np.dtype(
    [
        ("digest", "u8"),  # of the full-size 8-bit pixels
        ("size", "i8", 2),  # the original height and width
        ("colour", "?"),
        ("sums", "i8", 3),  # per channel, of the resized pixels
        ("squares", "i8", 3),
        ("depth", DEPTH),
        ("scaled_by", "f8", 2),  # the range behind all of the above, in a deep image
        ("sketch", SKETCH),
        ("checksum", "u8"),  # of the file, if it is one
    ]
)
FULL, UNSCALED = (0.0, 0.0), (np.nan, np.nan)  # as `scaled_by`
Inspection = tuple[tuple[Any, ...], np.ndarray | None] | str  # a record and pixels, or why there are none


class ImageScan:
    """A RECORD of each image of a split, and its uint8 pixels [N, C, H, W] if they fit."""

    def __init__(self, images: np.ndarray, channels: int | None, room: int, preparation: Preparation) -> None:
        """`room` is how many channels of these images the cache can hold: 0, 1 or 3."""
        self.images, self.room, self.preparation = images, room, preparation
        self.least_channels = channels or 1
        self.records = np.zeros(len(images), RECORD)
        self.pixels: np.ndarray | None = None
        self.unreadable: dict[int, str] = {}  # by row: the path and the cause

    @property
    def sizes(self) -> Counter[Size]:
        return Counter(zip(*self.records["size"].T.tolist(), strict=True))

    def run(self, place: object, find_range: bool, notify: Notify) -> "ImageScan":
        """`place` names the split for its index. With `find_range`, these images set the preparation's range."""
        how = self.preparation
        settings = how.image_size, how.fit, how.eval_crop, how.channels == 1
        index = FileIndex(self.images, place, *settings) if are_files(self.images) else None
        unknown = self._load(index)
        self._decode(np.flatnonzero(unknown), find_range, notify)
        if find_range and not self.unreadable:
            found = range_of(self.records["depth"], notify, transformed=self.images.dtype == object)
            self.preparation = self.preparation.changed(pixel_range=found)
        rescaled = (self.records["scaled_by"] != (self.preparation.pixel_range or FULL)).any(axis=1)
        rescaled &= (self.records["depth"]["white"] > 0) & (not self.unreadable)
        self._decode(np.flatnonzero(rescaled), False, notify)
        if index and (unknown | rescaled).any():
            readable = ~np.isin(np.arange(len(self.images)), list(self.unreadable))
            index.save(readable, self.records, self.pixels, notify)
        return self

    def _load(self, index: FileIndex | None) -> np.ndarray:
        """Fill in what the index knows, and give a mask of the other rows."""
        unknown = np.ones(len(self.images), bool)
        nothing = np.zeros(0, np.int64), self.records[:0], None
        rows, records, pixels = index.load(RECORD, self.room > 0) if index else nothing
        channels = 3 if records["colour"].any() else self.least_channels
        if channels <= self.room:
            shape = (len(self.images), channels, *self.preparation.image_size)
            self.pixels = pixels if pixels is not None and pixels.shape == shape else np.empty(shape, np.uint8)
            if pixels is None:
                return unknown
            if self.pixels is not pixels:
                self.pixels[rows] = pixels[:, :channels]
        self.records[rows], unknown[rows] = records, False
        return unknown

    def _decode(self, rows: np.ndarray, find_range: bool, notify: Notify) -> None:
        noticed = time.monotonic()
        for done, (row, found) in enumerate(zip(rows.tolist(), self._inspections(rows, find_range), strict=True)):
            if time.monotonic() - noticed > NOTICE_SECONDS:
                noticed = time.monotonic()
                notify(f"Checked {done:,} of {len(rows):,} images")
            if isinstance(found, str):
                self.unreadable[row] = f"{name_of(self.images, row)}: {found}"
                continue
            self.records[row], pixels = found
            if pixels is not None and self.pixels is not None and len(pixels) > self.pixels.shape[1]:
                self.pixels = with_channels(self.pixels, 3) if self.room == 3 else None
            if pixels is not None and self.pixels is not None:
                self.pixels[row] = pixels

    def _inspections(self, rows: np.ndarray, find_range: bool) -> Iterator[Inspection]:
        def inspect(chunk: np.ndarray) -> list[Inspection]:
            return [_inspect(self.images[row], self.preparation, find_range) for row in chunk]

        # Pillow releases the interpreter lock while it decodes a file; small arrays would only contend for it,
        # and a user's Dataset may not be safe in threads.
        threads = decoding_threads() if are_files(self.images) else 1
        height, width = self.preparation.image_size
        step = max(1, min(64, CHUNK_BYTES // (3 * height * width * threads)))
        chunks = [rows[start : start + step] for start in range(0, len(rows), step)]
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(chunks), threads):  # `map` over all of them would queue results without bound
                for inspections in (pool.map if threads > 1 else map)(inspect, chunks[start : start + threads]):
                    yield from inspections


def with_channels(pixels: np.ndarray | None, channels: int) -> np.ndarray | None:
    return pixels if pixels is None or pixels.shape[1] == channels else pixels[:, :1].repeat(channels, axis=1)


def _inspect(stored: Any, preparation: Preparation, find_range: bool) -> Inspection:
    try:
        if isinstance(stored, bytes) and not Path(os.fsdecode(stored)).is_file():  # opening a pipe would never return
            return "not a file, or a link to one that is gone"
        content, checksum = read_file(stored) if isinstance(stored, bytes) else (stored, 0)
        decoded = decode(content)
        depth = depth_of(decoded) if isinstance(decoded, np.ndarray) else EIGHT_BIT
        if find_range and depth is not EIGHT_BIT and not depth["widened"]:
            return (0, 0, False, 0, 0, depth, UNSCALED, (0, 0), checksum), None  # it waits for the range
        image = eight_bits(decoded, preparation.pixel_range)
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        return why_unreadable(error)
    digest = hashlib.sha256(f"{image.mode}{image.size}".encode())
    digest.update(image.tobytes())
    pixels = preparation.fitted(image)
    planes = pixels.astype(np.int64, order="C").reshape(len(pixels), -1)
    moments = planes.sum(axis=1), np.vecdot(planes, planes)
    number = int.from_bytes(digest.digest()[:8])
    size, colour, scaled_by = (image.height, image.width), len(pixels) == 3, preparation.pixel_range or FULL
    return (number, size, colour, *moments, depth, scaled_by, sketch_of(image), checksum), pixels
