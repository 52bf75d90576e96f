"""From an image to an exported model's input, by the code that prepared validation's. It needs no torch."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from ablate.data.images.decoding import FORMATS, decode, decoding_threads
from ablate.data.images.preparation import Preparation, prepare
from ablate.data.sources.torch_datasets import as_image
from ablate.errors import InputError, cause_of
from ablate.models.export.config import NEEDS_TRANSFORM, Preprocessing

Transform = Callable[[Image.Image], Any] | Literal["none"]


def model_input(image: str | Path | Image.Image, steps: Preprocessing, transform: Transform | None) -> np.ndarray:
    """The float32 [C, H, W] that validation would have given, bit for bit."""
    if callable(transform):
        image = _transformed(image, transform)
    elif steps.needs_transform and transform != "none":
        raise InputError(NEEDS_TRANSFORM.format("pass it to load_model as transform=", 'pass transform="none"'))
    pixels = prepare(image, Preparation(**steps.model_dump(include=set(Preparation.model_fields))))
    mean, std = (np.array([[[255 * value]] for value in each], np.float32) for each in (steps.mean, steps.std))
    return (pixels.astype(np.float32, order="C") - mean) / std


def _transformed(image: str | Path | Image.Image, transform: Callable[[Image.Image], Any]) -> Any:
    name = "the image" if isinstance(image, Image.Image) else image
    try:
        with nullcontext(image) if isinstance(image, Image.Image) else Image.open(image, formats=FORMATS) as opened:
            return decode(as_image(transform(opened)))
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"cannot transform {name}: {cause_of(error)}") from error


def logits_of(
    files: Sequence[str],
    steps: Preprocessing,
    transform: Transform | None,
    forward: Callable[[np.ndarray], np.ndarray],
    batch_size: int,
) -> Iterator[np.ndarray | InputError]:
    """Each file's logits, or why it cannot be read."""

    def read(file: str) -> np.ndarray | InputError:
        try:
            return model_input(file, steps, transform)
        except InputError as error:
            return error

    def start_reading(start: int) -> Iterator[list[np.ndarray | InputError]]:
        """A share for each thread, since handing a small file over costs more than decoding it."""
        batch, share = files[start : start + batch_size], math.ceil(batch_size / threads)
        return readers.map(lambda at: list(map(read, batch[at : at + share])), range(0, len(batch), share))

    with ThreadPoolExecutor(threads := decoding_threads()) as readers:
        ahead = start_reading(0)
        for start in range(0, len(files), batch_size):
            batch, ahead = list(chain.from_iterable(ahead)), start_reading(start + batch_size)
            images = [image for image in batch if isinstance(image, np.ndarray)]
            logits = iter(forward(np.stack(images)) if images else ())
            yield from (next(logits) if isinstance(image, np.ndarray) else image for image in batch)
