"""Whether a user's `Dataset` changes its images, in steps that an export could not repeat."""

import os
import sys
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from ablate.data.images.decoding import decode, eight_bits
from ablate.data.sources.torch_datasets import TorchDatasets, UserDatasets, open_torch_datasets, probed_rows
from ablate.study.data import DataSpec

_opened: ContextVar[list[str] | None] = ContextVar("opened", default=None)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (files := _opened.get()) is not None and not isinstance(arguments[0], int):
        files.append(os.fsdecode(arguments[0]))


@cache
def _listen() -> None:
    sys.addaudithook(_note)  # which cannot be removed


def gives_plain_images(datasets: UserDatasets | None, spec: DataSpec) -> bool:
    """True only if that is seen: each item probed is a path, or has the pixels of a file that was opened for it."""
    if datasets is None:
        return True
    with open_torch_datasets(datasets, spec) as source:
        return all(
            _is_plain(source, dataset, row, spec)
            for split, dataset in source.datasets.items()
            if split != "test" and not _only_decodes(dataset)
            for row in set(probed_rows(len(dataset)))
        )


def _only_decodes(dataset: Any) -> bool:
    """Some of torchvision's keep their images in an archive, so no file shows what they were."""
    from torch.utils.data import Subset

    while type(dataset) is Subset:
        dataset = dataset.dataset
    if not type(dataset).__module__.startswith("torchvision.datasets.") or hasattr(dataset, "loader"):
        return False
    transform = getattr(dataset, "transform", None)
    steps = getattr(transform, "transforms", [transform] if transform else [])
    return all(type(step).__name__ in ("ToTensor", "PILToTensor", "ToImage") for step in steps)


def _is_plain(source: TorchDatasets, dataset: Any, row: int, spec: DataSpec) -> bool:
    _listen()
    files: list[str] = []
    context = copy_context()  # so that only this read is noted
    context.run(_opened.set, files)
    image = context.run(source.image_at, dataset, row)
    if isinstance(image, str | os.PathLike):
        return True
    files += [getattr(image, "filename", "")]
    found = decode(image)
    for file in filter(None, files):
        with suppress(Exception):  # no image, or of another range
            stored = decode(file)
            if isinstance(stored, np.ndarray):  # of more than 8 bits, whose scale is part of the export
                is_same = isinstance(found, np.ndarray) and np.array_equal(found, stored)
            else:
                is_same = _same_pixels(eight_bits(found, None), eight_bits(stored, None), spec)
            if is_same:
                return True
    return False


def _same_pixels(found: Image.Image, stored: Image.Image, spec: DataSpec) -> bool:
    """A model that only saw grey images is given grey ones, unless it has three channels."""
    is_greyed = found.mode == "L" and spec.channels != 3
    return np.array_equal(np.asarray(found), np.asarray(stored.convert("L") if is_greyed else stored))
