"""Images that are not held at their final size, decoded by loader processes."""

import ctypes
import math
import mmap
import os
import platform
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

from ablate.data.dataset import Split
from ablate.data.images.decoding import decode, eight_bits, read_file
from ablate.data.images.preparation import Preparation
from ablate.errors import StorageError

TRIM_EVERY = 8  # batches; each can leave a hole of its own size
AHEAD = 2  # batches that each loader may have ready
Selection = tuple[np.ndarray, np.ndarray | None]  # rows, and the CROP of each if they are cropped


class _Decoder(Dataset[tuple[int, int] | str]):
    """It draws no random numbers, so a batch is the same whichever process decodes it."""

    def __init__(self, split: Split, preparation: Preparation, slots: np.ndarray) -> None:
        self.split, self.preparation, self.slots = split, preparation, slots

    def __getitem__(self, numbered: tuple[int, Selection]) -> tuple[int, int] | str:
        """The slot that now holds the batch, and its number of images; or what has become of one of its files.

        An error would come out of a loader process wrapped in its traceback.
        """
        number, (rows, crops) = numbered
        pixels = self.slots[slot := number % len(self.slots)]
        for at, row in enumerate(rows):
            if isinstance(image := self.split.images[row], bytes):
                name = os.fsdecode(image)
                try:
                    image, checksum = read_file(image)
                except OSError as error:
                    return f"{name} was readable when the run began and is not now ({error.strerror})"
                if self.split.checksums is not None and checksum != int(self.split.checksums[row]):
                    return f"{name} has changed since the run began"
            pixels[at] = self._fitted(image) if crops is None else self._cropped(image, crops[at])
        return slot, len(rows)

    def _fitted(self, image: Any) -> np.ndarray:
        return self.preparation.fitted(eight_bits(decode(image), self.preparation.pixel_range))

    def _cropped(self, image: Any, crop: np.void) -> np.ndarray:
        """torch has Pillow's bicubic filter in vector instructions, which is several times faster."""
        region = torch.from_numpy(self.preparation.region(image, crop))[None].permute(0, 3, 1, 2)
        return F.interpolate(region, self.preparation.image_size, mode="bicubic", antialias=True)[0].numpy()


def stream(
    split: Split, selections: Iterable[Selection], preparation: Preparation, *, batch_size: int, workers: int
) -> Iterator[np.ndarray]:
    """uint8 [b, C, H, W] for each selection in order, which is valid until the next one is asked for."""
    # Forked loaders share this memory, which has no name. Tensors would go through /dev/shm, of which a container has
    # only 64 MB. A pipe is slow, and its reader waits for ever if a loader dies in the middle of a batch.
    shape = AHEAD * workers + 1, min(batch_size, len(split)), *preparation.image_size, preparation.channels
    # The channels lie last in memory, as the decoder gives them: a GPU reorders them at no cost.
    slots = np.ndarray(shape, np.uint8, mmap.mmap(-1, math.prod(shape))).transpose(0, 1, 4, 2, 3)
    loader = DataLoader(
        _Decoder(split, preparation, slots),
        batch_size=None,
        sampler=enumerate(selections),
        num_workers=workers,
        prefetch_factor=AHEAD if workers else None,
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),  # or the loader would draw its workers' seed from the global one
    )
    # Freed batches leave holes that glibc keeps, which would grow to hundreds of megabytes over an epoch.
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    for number, loaded in enumerate(loader, 1):
        if isinstance(loaded, str):  # no trial is to blame, and none could go on
            raise StorageError(f"{loaded}. No trial has used it since; put it back, or start a new run.")
        slot, count = loaded
        if libc and number % TRIM_EVERY == 0:
            libc.malloc_trim(0)
        yield slots[slot, :count]
