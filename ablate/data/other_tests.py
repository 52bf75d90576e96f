"""`data.tests`: more test sets, each a source or a function of the test images."""

import hashlib
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ablate.data.dataset import Dataset, Split
from ablate.data.images.preparation import Preparation, prepare
from ablate.data.loading import decoded_test
from ablate.data.sources.opening import open_source
from ablate.data.sources.source import LabelledImages, Notify, Source, require_room, silent
from ablate.data.sources.torch_datasets import as_image
from ablate.data.splits import as_test_of, read_split, relabelled
from ablate.errors import InputError, blamed_on
from ablate.study.data import ColumnsSpec, DataSpec, names_a_function
from ablate.usercode.local import LocalCode

EXPECTED = (
    "A function of `data.tests` is called with one Pillow image, of the size that the model sees, and returns one: a "
    "Pillow image, a uint8 array, or a tensor (floats from 0 to 1). `numpy.array(image)` and torchvision's `to_tensor` "
    "convert it."
)
IMAGES_REPEATED = 24  # to see that a function gives the same again


def open_other_tests(
    spec: DataSpec, dataset: Dataset, test: Split | None, notify: Notify = silent, folder: Path = Path()
) -> dict[str, Split]:
    """By name. `test` is what `open_test` gave, and functions run in `folder`, the study's."""
    return {name: _open(name, origin, spec, dataset, test, notify, folder) for name, origin in spec.tests.items()}


def _open(
    name: str, origin: str, spec: DataSpec, dataset: Dataset, test: Split | None, notify: Notify, folder: Path
) -> Split:
    try:
        if not names_a_function(origin):
            return _from_source(_other_source(spec, origin), dataset, lambda message: notify(f"{name}: {message}"))
        if test is None:
            raise InputError(f"{spec.origin} has no test images to change; hold some out with data.test_fraction")
        code = LocalCode(origin, (folder if folder.is_dir() else Path()).absolute())
        return _from_function(code, test, dataset.preparation, spec.seed)
    except InputError as error:
        raise InputError(f"data.tests.{name}: {error}") from error


def _other_source(spec: DataSpec, source: str) -> DataSpec:
    """The settings for another source, without those that hold for the layout of the study's own alone."""
    columns = ColumnsSpec(path=spec.columns.path, label=spec.columns.label)
    return spec.model_copy(update={"source": source, "factory": None, "images": None, "columns": columns})


def images_to_score(source: Source, spec: DataSpec) -> LabelledImages:
    """A source's test split, or else all its labelled images."""
    if test := read_split(source, "test", spec):
        return test
    if not (parts := [part for split in ("train", "val") if (part := read_split(source, split, spec))]):
        raise InputError(f"{spec.origin} has no labelled images")
    classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    return reduce(LabelledImages.followed_by, (relabelled(part, classes, "test") for part in parts))


def _from_source(spec: DataSpec, dataset: Dataset, notify: Notify) -> Split:
    with open_source(spec, notify, None) as source:
        part = as_test_of(dataset, images_to_score(source, spec), notify)
        split = decoded_test(part, spec, dataset, notify)[0]
    return replace(split, fitted_by=spec.fit) if split.fit_matters else split


def _from_function(code: LocalCode, test: Split, preparation: Preparation, seed: int) -> Split:
    """Its images are held in memory even if the test split is streamed, as workers lack the function."""
    nbytes = len(test) * preparation.channels * math.prod(preparation.image_size)
    require_room(nbytes, "Its images", "save them as files, and give their folder")
    first = _changed(code, test.take(np.arange(min(len(test), IMAGES_REPEATED))), preparation, seed)
    images = _changed(code, test, preparation, seed)
    if not np.array_equal(first, images[: len(first)]):
        raise InputError(
            "it gives other images each time, so no two models would be scored on the same. Draw from the global "
            "generators of random, numpy.random or torch, which are seeded for it, or give its own generator a seed"
        )
    digests = np.array([int.from_bytes(hashlib.sha256(image).digest()[:8]) for image in images], np.uint64)
    return replace(
        test, images=images, digests=digests, made_from=test.digests, streamed=False, checksums=None, sketches=None
    )


def _changed(code: LocalCode, test: Split, preparation: Preparation, seed: int) -> np.ndarray:
    """uint8 [N, C, H, W]. The function's file is run anew, so its own generators start again."""
    changed = np.empty((len(test), preparation.channels, *preparation.image_size), np.uint8)
    back = Preparation(image_size=preparation.image_size, channels=preparation.channels, fit=preparation.fit)
    with code.entered(), _seeded(seed):
        with blamed_on(code.reference):
            function = code.load()
        for row, stored in enumerate(test.images):
            pixels = prepare(stored, preparation) if test.streamed else stored
            image = Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0]).copy()
            try:
                with blamed_on(code.reference):
                    changed[row] = prepare(_as_pillow(function(image)), back)
            except InputError as error:
                raise InputError(f"{error}\n{EXPECTED}") from error
    return changed


def _as_pillow(result: Any) -> Image.Image:
    if isinstance(result, Image.Image):
        return result
    if not hasattr(result, "shape"):
        raise InputError(f"it returned {result!r:.60}")
    pixels = as_image(result)
    # Noise takes a tensor a little past its range. An array of floats may as well run to 255, so it is not guessed at.
    if hasattr(result, "detach") and pixels.dtype.kind == "f" and np.isfinite(pixels).all() and pixels.mean() < 2:
        pixels = np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise InputError(f"it returned {pixels.dtype} from {pixels.min():g} to {pixels.max():g}")
    return Image.fromarray(pixels)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The global generators, which are put back afterwards."""
    import torch

    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
