"""Images that are not held at their final size, decoded by loader processes."""

import ctypes
import math
import mmap
import platform
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

from ablate.data.images import decode, eight_bits
from ablate.data.preparation import Preparation
from ablate.data.source import name_of
from ablate.errors import AblateError

TRIM_EVERY = 8  # batches; each can leave a hole of its own size
AHEAD = 2  # batches that each loader may have ready
Request = tuple[np.ndarray, np.ndarray | None]  # rows, and the CROP of each if they are cropped


class _Decoder(Dataset[tuple[int, int]]):
    """It draws no random numbers, so a batch is the same whichever process decodes it."""

    def __init__(self, images: np.ndarray, preparation: Preparation, slots: np.ndarray) -> None:
        self.images, self.preparation, self.slots = images, preparation, slots

    def __getitem__(self, numbered: tuple[int, Request]) -> tuple[int, int]:
        """The slot that now holds the batch, and its number of images."""
        number, (rows, crops) = numbered
        pixels = self.slots[slot := number % len(self.slots)]
        for at, row in enumerate(rows):
            try:
                pixels[at] = self._fitted(row) if crops is None else self._cropped(row, crops[at])
            except (OSError, ValueError) as error:
                name = name_of(self.images, row)
                raise AblateError(f"{name} was readable when the run began and is not now: {error}") from error
        return slot, len(rows)

    def _fitted(self, row: int) -> np.ndarray:
        return self.preparation.fitted(eight_bits(decode(self.images[row]), self.preparation.pixel_range))

    def _cropped(self, row: int, crop: np.void) -> np.ndarray:
        """torch has Pillow's bicubic filter in vector instructions, which is several times faster."""
        region = torch.from_numpy(self.preparation.region(self.images[row], crop))[None].permute(0, 3, 1, 2)
        return F.interpolate(region, self.preparation.image_size, mode="bicubic", antialias=True)[0].numpy()


def stream(
    images: np.ndarray, requests: Iterable[Request], preparation: Preparation, *, batch_size: int, workers: int
) -> Iterator[np.ndarray]:
    """uint8 [b, C, H, W] for each request in order, which is valid until the next one is asked for."""
    # Forked loaders share this memory, which has no name. Tensors would go through /dev/shm, of which a container has
    # only 64 MB. A pipe is slow, and its reader waits for ever if a loader dies in the middle of a batch.
    shape = AHEAD * workers + 1, min(batch_size, len(images)), *preparation.image_size, preparation.channels
    # The channels lie last in memory, as the decoder gives them: a GPU reorders them at no cost.
    slots = np.ndarray(shape, np.uint8, mmap.mmap(-1, math.prod(shape))).transpose(0, 1, 4, 2, 3)
    loader = DataLoader(
        _Decoder(images, preparation, slots),
        batch_size=None,
        sampler=enumerate(requests),
        num_workers=workers,
        prefetch_factor=AHEAD if workers else None,
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),  # or the loader would draw its workers' seed from the global one
    )
    # Freed batches leave holes that glibc keeps, which would grow to hundreds of megabytes over an epoch.
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    for number, (slot, count) in enumerate(loader, 1):
        if libc and number % TRIM_EVERY == 0:
            libc.malloc_trim(0)
        yield slots[slot, :count]
