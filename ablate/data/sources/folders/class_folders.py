"""One split as a folder for each class."""

import os
from functools import cached_property
from itertools import filterfalse
from pathlib import Path

from ablate.data.groups import groups_in_paths
from ablate.data.images.decoding import EXTENSIONS, is_image
from ablate.data.names import tidy
from ablate.data.sources.folders.ambiguity import refuse_ambiguous
from ablate.data.sources.listing import entries, files_under
from ablate.data.sources.source import LabelledImages, Notify, Source, as_files
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.data import DataSpec


class ClassFolders(Source):
    def __init__(self, folder: Path, split: str, spec: DataSpec, notify: Notify) -> None:
        self.folder, self.split, self.spec, self.notify = folder, split, spec, notify

    @cached_property
    def _contents(self) -> tuple[dict[str, list[str]], list[str], list[str]]:
        """The images in each class folder, the other files there, and the names of images outside any class."""
        found = entries(self.folder, self.spec.exclude)
        loose = [entry.name for entry in found if not entry.is_dir() and is_image(entry.name)]
        classes: dict[str, list[str]] = {}
        skipped: list[str] = []
        for entry in filter(os.DirEntry.is_dir, found):
            place = Path(entry, self.spec.images or "")
            if not place.is_dir() or not place.is_relative_to(entry):
                raise InputError(
                    f"data.images names a folder inside each class folder; {entry.path} has no {self.spec.images}"
                )
            files = files_under(place, self.spec.exclude, parents=frozenset([self.folder.resolve()]))
            classes[entry.name] = list(filter(is_image, files))
            skipped += filterfalse(is_image, files)
        return classes, skipped, loose

    def read(self, split: str) -> LabelledImages | None:
        if split != self.split:
            return None
        classes, skipped, loose = self._contents
        if skipped:
            self.notify(f"Skipped files that are not of a known image type: {listed(skipped, 3)}.")
        if empty := [name for name, images in classes.items() if not images]:
            self.notify(f"Skipped folders with no images in {self.folder}: {listed(empty)}.")
        if not (paths := [path for images in classes.values() for path in images]):
            if split == "train" or (split == "val" and loose):
                raise InputError(
                    f"{self.folder} has no images in class folders, and no label file; "
                    f"expected {', '.join(EXTENSIONS)} files"
                )
            self.notify(f"Not using {self.folder}: it has no images in class folders.")
            return None
        if loose:
            self.notify(f"Not using images that are in no class folder of {self.folder}: {listed(loose)}.")
        start = len(str(self.folder / "x")) - 1  # where the class's name starts in a path
        inside = {name: [path[start + len(name) + 1 :] for path in images] for name, images in classes.items()}
        if self.spec.checks_layout:
            refuse_ambiguous(self.folder, {name: files for name, files in inside.items() if files})
        names = [label for name, images in classes.items() for label in [tidy(name)] * len(images)]
        columns = groups_in_paths([path for files in inside.values() for path in files], names, self.spec, split)
        return LabelledImages.named(as_files(paths), names, columns)

    def test_files(self) -> list[str]:
        return [path for images in self._contents[0].values() for path in images] if self.split == "test" else []

    def classes_by_file(self) -> dict[bytes, str]:
        return {os.fsencode(path): name for name, images in self._contents[0].items() for path in images}
