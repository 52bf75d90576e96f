"""An image folder: class folders alone, or inside `train/`, `val/` and `test/`."""

import os
from collections.abc import Iterator
from pathlib import Path

from ablate.data.images import EXTENSIONS
from ablate.data.source import SPLIT_NAMES, Labelled, Notify, Source, silent, some, tidy
from ablate.errors import InputError

# Left by operating systems, archivers and file servers. So is every name that starts with a dot.
LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "icon\r"}


class Folder(Source):
    def __init__(self, root: Path, notify: Notify) -> None:
        self.notify = notify
        folders = [entry for entry in _entries(root) if entry.is_dir()]
        self.splits: dict[str, Path] = {}
        others = []
        for entry in folders:
            if (split := SPLIT_NAMES.get(tidy(entry.name).lower())) is None:
                others.append(entry.name)
            elif self.splits.setdefault(split, Path(entry)) != Path(entry):
                raise InputError(f"{root} has both {self.splits[split].name}/ and {entry.name}/; keep one of them")

        if "train" in self.splits and _has_folders(self.splits["train"]):
            if others:
                notify(f"Not using {some(others)} in {root}: only train/, val/ and test/ are read.")
        elif set(self.splits) <= {"train"} and others:  # there, "train" is a class: the vehicle
            self.splits = {"train": root}
            # Otherwise seg_train/ and seg_test/, each with class folders of its own, would pass for two classes.
            if nested := [name for name in others if _names_a_split(name) and _has_folders(root / name)]:
                raise InputError(f"{some(nested)} in {root} look like splits; name them train, val and test")
            if len(folders) == 1 and _has_folders(root / others[0]):
                raise InputError(f"{root} holds only the folder {others[0]}; is data.source {root / others[0]}?")
        elif self.splits and "train" not in self.splits:
            raise InputError(f"{root} has {some([f'{path.name}/' for path in self.splits.values()])} but no train/")
        else:
            raise InputError(
                f"{root} needs a folder of images for each class, as in cat/1.jpg or train/cat/1.jpg; "
                "for images in one folder, give a CSV of paths and labels as data.source"
            )

    def read(self, split: str) -> Labelled | None:
        if (folder := self.splits.get(split)) is None:
            return None
        paths, names, loose = _list(folder, self.notify)
        if not paths:
            if split == "train" or (split == "val" and loose):
                raise InputError(f"{folder} has no images in class folders; expected {', '.join(EXTENSIONS)} files")
            self.notify(f"Not using {folder}: it has no images in class folders.")
            return None
        if loose:
            self.notify(f"Not using images that are in no class folder of {folder}: {some(loose)}.")
        return Labelled.of_files(paths, names)

    def test_files(self) -> list[str]:
        return _list(self.splits["test"], silent)[0] if "test" in self.splits else []


def _list(folder: Path, notify: Notify) -> tuple[list[str], list[str], list[str]]:
    """The paths of a split's images, their classes, and the names of images outside any class."""
    paths: list[str] = []
    names: list[str] = []
    loose, skipped, empty = [], [], []
    for entry in _entries(folder):
        if not entry.is_dir():
            if _is_image(entry.name):
                loose.append(entry.name)
            continue
        files = list(_files(Path(entry), frozenset([folder.resolve()])))
        images = [path for path in files if _is_image(path)]
        skipped += [path for path in files if not _is_image(path)]
        paths += images
        names += [tidy(entry.name)] * len(images)
        if not images:
            empty.append(entry.name)
    if skipped:
        notify(f"Skipped files that are not of a known image type: {some(skipped, 3)}.")
    if empty:
        notify(f"Skipped folders with no images in {folder}: {some(empty)}.")
    return paths, names, loose


def _files(folder: Path, parents: frozenset[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in parents:  # a link to a folder above
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(Path(entry), parents | {real})
        else:
            yield entry.path


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """In an order that is the same on every file system."""
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in LITTER]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from error
    return sorted(kept, key=lambda entry: (tidy(entry.name), entry.name))


def _has_folders(folder: Path) -> bool:
    return any(entry.is_dir() for entry in _entries(folder))


def _is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def _names_a_split(name: str) -> bool:
    words = "".join(letter if letter.isalpha() else " " for letter in name.lower()).split()
    return any(word.removesuffix("set") in SPLIT_NAMES for word in words)
