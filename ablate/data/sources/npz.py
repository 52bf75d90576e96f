"""An `.npz` in the MedMNIST layout: `train_images`, `train_labels`, and optionally the same for `val` and `test`."""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np

from ablate.data.groups import may_group
from ablate.data.images.depth import refuse_normalised
from ablate.data.names import SPLIT_NAMES
from ablate.data.sources.source import LabelledImages, Notify, Source, array_limit, require_room
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.data import DataSpec


class NpzFile(Source):
    def __init__(self, path: Path, spec: DataSpec, notify: Notify) -> None:
        self.path, self.spec, self.notify = path, spec, notify

    def read(self, split: str) -> LabelledImages | None:
        try:
            with zipfile.ZipFile(self.path) as archive:
                if (prefix := self._prefix(archive, split)) is None:
                    return None
                images, labels = (self._array(archive, f"{prefix}_{kind}") for kind in ("images", "labels"))
                columns = self._identifiers(archive, prefix, labels.shape[:1])
            if images.shape[:1] == (0,) and split != "train":
                return None
            images, labels = _pixels(images, f"{prefix}_images", self.spec), _labels(labels, f"{prefix}_labels")
            if len(images) != len(labels):
                raise InputError(f"{split} has {len(images):,} images and {len(labels):,} labels")
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{self.path} is damaged or is not an .npz file: {error}") from error
        values, indices = np.unique(labels, return_inverse=True)
        return LabelledImages(images, indices.astype(np.int64), [str(value) for value in values], columns)

    def _identifiers(self, archive: zipfile.ZipFile, prefix: str, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Arrays such as `train_patient_id`, under their names without the split's."""
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.startswith(f"{prefix}_")]
        names = [name for key in keys if (name := key.removeprefix(f"{prefix}_")) not in ("images", "labels")]
        wanted = [name for name in names if may_group(name, self.spec.group)]
        arrays = {name: self._array(archive, f"{prefix}_{name}").ravel() for name in wanted}
        columns = {name: array.astype(str) for name, array in arrays.items() if array.shape == shape}
        if self.spec.group.lower() == "auto" and (unused := [name for name in names if name not in columns]):
            self.notify(
                f"Not using these arrays of {self.path}: {listed(f'{prefix}_{name}' for name in unused)}. If one "
                f"gives each image's group, name it under `data`, as in `group: {unused[0]}`."
            )
        return columns

    def _prefix(self, archive: zipfile.ZipFile, split: str) -> str | None:
        held = [name.removesuffix(".npy") for name in archive.namelist()]
        for prefix in (name for name, meaning in SPLIT_NAMES.items() if meaning == split):
            found = [f"{prefix}_{kind}" in held for kind in ("images", "labels")]
            if all(found):
                return prefix
            if any(found):
                raise InputError(f"expected both {prefix}_images and {prefix}_labels; it holds {listed(held)}")
        if split == "train":
            raise InputError(f"expected arrays named train_images and train_labels; it holds {listed(held)}")
        return None

    def _array(self, archive: zipfile.ZipFile, key: str) -> np.ndarray:
        """Read the header first: a small file can unpack to any size."""
        npy = np.lib.format
        with archive.open(f"{key}.npy") as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
            if dtype.hasobject:
                raise InputError(f"{key} holds pickled objects, which could run code; save it as a plain array")
            nbytes = math.prod(shape) * max(dtype.itemsize, 1)
            advice = "save the images as files in class folders, which can be streamed"
            if nbytes > array_limit(self.spec):
                raise InputError(f"{key} unpacks to {nbytes / 1e9:,.1f} GB; raise data.cache_bytes, or {advice}")
            require_room(nbytes, key, advice)
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)


def _pixels(images: np.ndarray, key: str, spec: DataSpec) -> np.ndarray:
    """As [N, H, W] or [N, H, W, 3 or 4]."""
    if images.ndim == 4 and images.shape[3] not in (1, 3, 4) and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    if not images.size or not (images.ndim == 3 or (images.ndim == 4 and images.shape[3] in (3, 4))):
        raise InputError(
            f"{key} has shape {list(images.shape)}; expected 2D images as [N, H, W], [N, H, W, 3] or [N, 3, H, W]"
        )
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "buif":
        raise InputError(f"{key} holds {images.dtype}; expected uint8 pixels")
    if spec.pixel_range == "full":
        return _by_type(images, key)
    if not np.isfinite([low := images.min(), high := images.max()]).all():
        raise InputError(f"{key} runs from {low:g} to {high:g}; replace the values that are not finite")
    if spec.pixel_range == "auto":
        refuse_normalised(images, key)
    return images


def _by_type(images: np.ndarray, key: str) -> np.ndarray:
    """As uint8, where white is 1, 255 or 65,535."""
    low, high = images.min(), images.max()
    if low >= 0 and high <= 1 and images.dtype.kind in "bf":
        white = 1
    elif low >= 0 and high <= 255 and all(np.array_equal(image, np.rint(image)) for image in images):
        white = 255
    elif images.dtype == np.uint16:
        white = 65535
    else:
        raise InputError(
            f"{key} holds {images.dtype} from {low:g} to {high:g}; expected whole numbers from 0 to 255, "
            "uint16, or floats from 0 to 1; or set data.pixel_range"
        )
    pixels = np.empty(images.shape, np.uint8)
    for row, image in enumerate(images):  # one at a time, to make no floating-point copy of the whole array
        pixels[row] = np.rint(image * (255 / white))
    return pixels


def _labels(labels: np.ndarray, key: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise InputError(
            f"{key} has shape {list(labels.shape)}; expected one class per image, as [N] or [N, 1]. "
            "Multi-label data is not supported; for one-hot labels, save their argmax"
        )
    if labels.dtype.kind in "SU":
        return labels.astype(str)
    if labels.dtype.kind not in "buif" or not (np.isfinite(labels) & (labels == np.rint(labels))).all():
        raise InputError(f"{key} must hold whole numbers or class names")
    if (labels < 0).any() and len(np.unique(labels)) > 2:  # -1 and 1 are a usual pair of classes
        raise InputError(f"{key} holds {labels.min():g}, which usually marks an image with no label; remove those")
    return labels.astype(np.int64)
