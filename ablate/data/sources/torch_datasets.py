"""The user's own PyTorch `Dataset`s, from `data.factory` or a notebook. Their code runs in this process alone."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ablate.data.groups import IF_ASKED, groups_in_paths, may_group
from ablate.data.images.decoding import Decoded, decode, eight_bits
from ablate.data.images.depth import refuse_normalised
from ablate.data.names import SPLIT_NAMES, name_key, tidy, unique_names
from ablate.data.sources.factory import FactoryResult
from ablate.data.sources.source import LabelledImages, Source, array_limit, as_files, require_room
from ablate.data.sources.tables.text_table import LABEL_HEADERS, PATH_HEADERS
from ablate.errors import InputError, suggest
from ablate.formatting import listed
from ablate.study.data import DataSpec

UserDatasets = Mapping[str, Any] | FactoryResult  # map-style data sets by split
ITEMS_PROBED = 24  # each is read twice; a random flip passes once in 17 million


@dataclass(frozen=True)
class _LazyImage:
    """An image that is fetched when it is needed, so that only its resized pixels are held."""

    dataset: Any
    row: int
    key: Any
    name: str

    def __call__(self) -> Any:
        return as_image(self.dataset[self.row][self.key])


class TorchDatasets(Source):
    def __init__(self, datasets: Mapping[str, Any], spec: DataSpec) -> None:
        self.spec, self.origin = spec, spec.origin
        self.datasets: dict[str, Any] = {}
        if not isinstance(datasets, Mapping):
            raise InputError(f'{self.origin}: expected {{"train": dataset, ...}}, not a {type(datasets).__name__}')
        for name, dataset in datasets.items():
            if (split := SPLIT_NAMES.get(str(name).lower())) is None or split in self.datasets:
                raise InputError(f"{self.origin}: unexpected split {name!r}; {suggest(name, ['train', 'val', 'test'])}")
            if dataset is None:
                continue
            if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, str):
                raise InputError(
                    f"{self.origin}: {name} is a {type(dataset).__name__}; expected a Dataset with a length and "
                    "items by number (of a DataLoader, give its .dataset)"
                )
            self.datasets[split] = dataset
        if "train" not in self.datasets:
            raise InputError(f'{self.origin}: there is no "train" data set')

    def read(self, split: str) -> LabelledImages | None:
        if (dataset := self.datasets.get(split)) is None:
            return None
        row = 0
        try:
            if not (count := len(dataset)):
                return None
            image_key, label_key, group_keys = self._keys(dataset[0])
            for row in probed_rows(count):
                self._probe(dataset, row, image_key)
            classes = self._classes(dataset, label_key)
            names, paths, groups = [], [], []
            for row in range(count):
                item = dataset[row]
                names.append(_class_name(item[label_key], classes))
                paths.append(item[image_key] if isinstance(item[image_key], str | os.PathLike) else None)
                groups.append([tidy(str(_plain_value(item[key]))) for key in group_keys])
        except Exception as error:  # the user's code may raise anything
            cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            raise InputError(f"{self.origin}: {split}[{row}]: {cause}") from error
        order = sorted(range(count), key=names.__getitem__)  # of the images, as in class folders; not of the classes
        labels = [names[row] for row in order]
        columns = {key: [groups[row][at] for row in order] for at, key in enumerate(group_keys)}
        if all(paths):
            files = [Path(str(paths[row])) for row in order]
            images = as_files([file.absolute() for file in files])
            # An item has keys to give its group by, so a name in its path is only mentioned.
            in_paths = groups_in_paths([file.as_posix() for file in files], labels, self.spec, split)
            columns |= {name.replace("_id", IF_ASKED): cells for name, cells in in_paths.items() if name not in columns}
        else:
            images = np.fromiter((_LazyImage(dataset, row, image_key, f"{split}[{row}]") for row in order), object)
        return LabelledImages.named(images, labels, columns)

    def image_at(self, dataset: Any, row: int) -> Any:
        item = dataset[row]
        return as_image(item[self._keys(item)[0]])

    def _keys(self, item: Any) -> tuple[Any, Any, list[str]]:
        """Where an item holds its image, its label and what may be its group."""
        if isinstance(item, tuple | list) and len(item) >= 2:
            return 0, 1, []
        if not isinstance(item, Mapping):
            raise InputError(f"expected (image, label), or a dict of them, not a {type(item).__name__}")
        image = _find_key(item, self.spec.columns.path, ("image", "img", "pixelvalues", *PATH_HEADERS))
        label = _find_key(item, self.spec.columns.label, (*LABEL_HEADERS, "labels"))
        if image is None or label is None:
            raise InputError(
                f"which of {listed(item, 12)} are the image and the label? "
                "Say so under `data`, as in `columns: {path: KEY, label: KEY}`"
            )
        return image, label, [key for key in item if key not in (image, label) and may_group(str(key), self.spec.group)]

    def _probe(self, dataset: Any, row: int, key: Any) -> None:
        first, second = (np.array(decode(as_image(dataset[row][key]))) for _ in range(2))
        if not np.array_equal(first, second, equal_nan=True):
            raise InputError(
                "the image differs each time it is read. Remove the random transforms, and augment with the keys "
                "of `train`, such as crop and flip"
            )
        if self.spec.pixel_range == "auto":
            refuse_normalised(first, "the image")

    def _classes(self, dataset: Any, key: Any) -> list[str] | None:
        """A split's own names if it has them, as one that lacks a class may number the others differently."""
        training = _declared_classes(self.datasets["train"], key)
        return training and (_declared_classes(dataset, key) or training)


@contextmanager
def open_torch_datasets(datasets: UserDatasets, spec: DataSpec) -> Iterator[TorchDatasets]:
    if isinstance(datasets, FactoryResult):
        with datasets.home.entered():
            yield TorchDatasets(datasets.datasets, spec)
    else:
        yield TorchDatasets(datasets, spec)


def probed_rows(count: int) -> list[int]:
    """Evenly spread. A small data set's rows come several times."""
    return [probe * count // ITEMS_PROBED for probe in range(ITEMS_PROBED)] if count else []


def _find_key(item: Mapping[Any, Any], named: object, usual: Sequence[str]) -> Any:
    keys = {name_key(str(key)): key for key in item}
    return next((keys[name] for name in ([name_key(str(named))] if named else usual) if name in keys), None)


def _declared_classes(dataset: Any, key: Any) -> list[str] | None:
    from torch.utils.data import Subset

    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if getattr(dataset, "target_transform", None) is not None:  # its labels no longer index its classes
        return None
    features = getattr(dataset, "features", None)
    names = getattr(features.get(key), "names", None) if isinstance(features, Mapping) else None
    names = names or getattr(dataset, "classes", None)
    return unique_names(list(names)) if isinstance(names, list | tuple | np.ndarray) else None


def _plain_value(value: Any) -> Any:
    """A tensor or a NumPy value as Python's own, and a list of one as that one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _class_name(label: Any, classes: list[str] | None) -> str:
    label = _plain_value(label)
    if isinstance(label, str) and label.strip():
        return tidy(label)
    if isinstance(label, list) and label.count(1) == 1 and label.count(0) == len(label) - 1:
        label = label.index(1)
    if not isinstance(label, int | float) or label < 0 or not float(label).is_integer():
        raise InputError(f"the label is {label!r:.60}; expected one class, as a name or a whole number from 0")
    if classes and label >= len(classes):
        raise InputError(f"the label is {label}, and the data set's `classes` has only {len(classes)} names")
    return classes[int(label)] if classes else str(int(label))


def as_image(image: Any) -> Any:
    """A path or a Pillow image as it is; a tensor or an array as [H, W] or [H, W, 3 or 4]."""
    if isinstance(image, Image.Image | str | os.PathLike):
        return image
    tensor = hasattr(image, "detach")
    pixels = image.detach().cpu().numpy() if tensor else np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and (tensor or pixels.shape[2] not in (1, 3, 4)):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    image_shaped = pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))
    if pixels.dtype.kind not in "buif" or not pixels.size or not image_shaped:
        raise InputError(
            f"the image is {pixels.dtype} of shape {list(pixels.shape)}; expected a Pillow image, a path, "
            "or pixels as [H, W], [C, H, W] or [H, W, C]"
        )
    return pixels


def held_in_memory(items: np.ndarray, spec: DataSpec, to_crop: bool = False) -> np.ndarray:
    """The images themselves, at their own size, for loaders and workers that lack the user's code."""
    why = "are cropped at full size" if to_crop else "do not fit the cache"
    way_out = "set `crop_from: copy` under `data`" if to_crop else "lower data.image_size"
    advice = f"raise data.cache_bytes, {way_out}, or give paths in place of images, which are streamed"
    held, nbytes = [], 0
    for item in items:
        try:
            image: Decoded = decode(item)
            held.append(np.array(image if isinstance(image, np.ndarray) else eight_bits(image, None)))
        except Exception as error:
            raise InputError(f"{item.name} cannot be read: {error}") from error
        nbytes += held[-1].nbytes
        if len(held) % ITEMS_PROBED and len(held) < len(items):
            continue
        # Judged early, from the images so far, so that the refusal is quick.
        expected, what = nbytes * len(items) // len(held), "The data set's images"
        if expected > array_limit(spec):
            raise InputError(f"{what} {why}, and take {expected / 1e9:,.1f} GB as they are; {advice}")
        if len(held) <= ITEMS_PROBED:
            require_room(expected, what, advice)
    return np.fromiter(held, object)
