"""From a label file's path, bare name or id to the image file."""

import math
import os
import re
import unicodedata
from collections import defaultdict
from functools import cache, cached_property
from itertools import takewhile
from operator import eq
from pathlib import Path
from urllib.parse import unquote

from ablate.data.images.decoding import is_image
from ablate.data.names import plain_cell, split_in, tidy
from ablate.data.sources.listing import entries, files_under
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.data import DataSpec

FOLDER_DEPTH = 3  # of the folders searched below the label file
# Label Studio writes the address at which it serves a file. It gives each upload a name of its own.
LABEL_STUDIO_URL = re.compile(r"(?:https?://[^/]+)?/data/(?:upload/\d+/|local-files/\?d=)(.+)")


def _without_zeros(number: str) -> str:
    return number.lstrip("0") or "0"


class ImageFinder:
    """Cells lead from one folder, `base`; or else, if none does, they are looked for in the folders below it."""

    def __init__(self, folder: Path, spec: DataSpec) -> None:
        self.base, self.exclude = folder / os.path.expanduser(spec.images or ""), spec.exclude  # noqa: PTH111
        if not self.base.is_dir():
            raise InputError(f"data.images: there is no folder {self.base}")
        self._by_stem = cache(self._list_stems)
        self._splits_in = cache(lambda folder: {split_in(part) for part in folder.parts} - {None})

    def names_a_file(self, cell: str) -> bool:
        return bool(cell and (self._direct(cell) or self._below(cell)))

    def locate(self, cells: list[str], labels: list[str], split: str) -> list[list[Path]]:
        """For each cell the files that it could mean: one, if all is well."""
        found = self._located(cells, labels, split)
        if not all(found) and (names := self._file_names(cells, found)) != cells:
            return self._located(names, labels, split)
        return found

    def _file_names(self, cells: list[str], found: list[list[Path]]) -> list[str]:
        """The cells that name no file as they stand, with what Label Studio or a spreadsheet did to them undone."""
        missing = [cell for cell, files in zip(cells, found, strict=True) if not files]
        names = {cell: unquote(url[1]) for cell in missing if (url := LABEL_STUDIO_URL.fullmatch(cell))}
        names |= self._with_lost_zeros(cells, missing)
        return [names.get(cell, cell) for cell in cells]

    def _with_lost_zeros(self, cells: list[str], missing: list[str]) -> dict[str, str]:
        """A spreadsheet reads 00001 as the number 1. It does so in all rows, so one that has its zeros rules it out."""
        numbers = {cell: number for cell in cells if (number := plain_cell(cell)).isdecimal()}
        if not numbers or any(number != _without_zeros(number) for number in numbers.values()):
            return {}
        padded = defaultdict(list)
        for name in self._by_name:
            if name.isdecimal() and name != _without_zeros(name):
                padded[_without_zeros(name)].append(name)
        names = {cell: padded[numbers[cell]] for cell in missing if numbers.get(cell) in padded}
        for cell, spellings in names.items():
            if len(spellings) > 1:
                raise InputError(
                    f"the id {cell} has lost its leading zeros, and could be {listed(spellings)} in {self.base}. "
                    "Save that column as text, or choose one folder with `images: FOLDER` under `data`"
                )
        # Where 2 names 2.jpg, the files have no zeros to lose, and 01.jpg is another image than the missing 1.jpg.
        shortest = min((len(numbers[cell]) for cell in numbers.keys() - set(missing)), default=math.inf)
        return {cell: name for cell, (name,) in names.items() if len(name) <= shortest}

    def _located(self, cells: list[str], labels: list[str], split: str) -> list[list[Path]]:
        found = list(map(self._direct, cells))
        # All or none: else a missing image would silently be replaced by its namesake in another folder.
        if any(found):
            return found
        # Contests number train/ and test/ alike. A split without a folder of its own was cut from train/.
        own = split if split in self._splits_below else "train"
        for at, (cell, label) in enumerate(zip(cells, labels, strict=True)):
            files = [file for file in self._below(cell) if self._splits_in(file.parent) <= {own}]
            in_class = [file for file in files if tidy(file.parent.name) == label]
            found[at] = [self.base / file for file in in_class or files]
        return found

    def _direct(self, cell: str) -> list[Path]:
        for path in (cell.replace("\\", "/"), cell):
            for form in ("NFC", "NFD"):  # files copied from macOS have decomposed names
                file = self.base / unicodedata.normalize(form, path)
                try:
                    if file.is_file():
                        return [file]
                except OSError:  # too long for a path, or in a folder that may not be entered
                    return []
        file = self.base / cell.replace("\\", "/")
        stems = self._by_stem(file.parent)
        return stems.get(file.name) or stems.get(plain_cell(file.name), [])

    def _list_stems(self, folder: Path) -> dict[str, list[Path]]:
        stems = defaultdict(list)
        for entry in entries(folder, self.exclude) if os.path.isdir(folder) else ():  # noqa: PTH112 - never raises
            if is_image(entry.name):
                stems[tidy(entry.name).rpartition(".")[0]].append(Path(entry))
        return stems

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """Paths from `base`, by file name with its extension and without."""
        names = defaultdict(list)
        for file in filter(is_image, files_under(self.base, self.exclude, FOLDER_DEPTH)):
            path = Path(file).relative_to(self.base)
            for name in (path.name, path.stem):
                names[tidy(name)].append(path)
        return names

    @cached_property
    def _splits_below(self) -> set[str | None]:
        return set().union(*(self._splits_in(file.parent) for files in self._by_name.values() for file in files))

    def _below(self, cell: str) -> list[Path]:
        *folders, name = [part for part in cell.replace("\\", "/").split("/") if part != "."] or [""]
        files = self._by_name.get(name) or self._by_name.get(plain_cell(name), [])
        return [file for file in files if self._fits(list(map(tidy, file.parent.parts)), folders)]

    def _fits(self, found: list[str], written: list[str]) -> bool:
        """A cell may leave out leading folders, or have more of them: those of the machine that it was written on."""
        # How many folders the two paths have in common, counted from the file upwards.
        shared = sum(takewhile(bool, map(eq, reversed(written), reversed([*self.base.parts, *found]))))
        return shared >= min(len(written), len(found)) and not any(map(split_in, written[: len(written) - shared]))
