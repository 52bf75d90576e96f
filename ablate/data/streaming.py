"""Batches of a split too large for memory, decoded by loader processes."""

import ctypes
import platform
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ablate.data.images import decode, eight_bits
from ablate.data.preparation import Preparation
from ablate.data.source import name_of
from ablate.errors import AblateError

TRIM_EVERY = 8  # batches; each can leave a hole of its own size
Request = tuple[np.ndarray, np.ndarray | None]  # rows, and the draws of their resized crops


class _Decoder(Dataset[np.ndarray]):
    """It draws no random numbers, so a batch is the same whichever process decodes it."""

    def __init__(self, images: np.ndarray, preparation: Preparation) -> None:
        self.images, self.preparation = images, preparation

    def __getitem__(self, request: Request) -> np.ndarray:
        (rows, draws), preparation = request, self.preparation
        pixels = np.empty((len(rows), preparation.channels, *preparation.image_size), np.uint8)
        for at, row in enumerate(rows):
            try:
                image = eight_bits(decode(self.images[row]), preparation.pixel_range)
            except (OSError, ValueError) as error:
                name = name_of(self.images, row)
                raise AblateError(f"{name} was readable when the run began and is not now: {error}") from error
            pixels[at] = preparation.fitted(image) if draws is None else preparation.cropped(image, draws[at])
        return pixels


def stream(
    images: np.ndarray, requests: Iterable[Request], preparation: Preparation, *, workers: int
) -> Iterator[np.ndarray]:
    """uint8 [b, C, H, W] for each request in order, with at most two batches a worker waiting."""
    loader = DataLoader(
        _Decoder(images, preparation),
        batch_size=None,
        sampler=requests,
        num_workers=workers,
        # Arrays travel through a pipe. Tensors would go through /dev/shm, of which a container has only 64 MB.
        collate_fn=np.asarray,
        generator=torch.Generator(),  # or the loader would draw its workers' seed from the global one
    )
    # Freed batches leave holes that glibc keeps, which would grow to hundreds of megabytes over an epoch.
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    for number, pixels in enumerate(loader, 1):
        if libc and number % TRIM_EVERY == 0:
            libc.malloc_trim(0)
        yield pixels
