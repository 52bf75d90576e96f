"""From a label file's path, bare name or id to the image file."""

import math
import os
import re
from collections import defaultdict
from functools import cache, cached_property
from itertools import takewhile
from operator import eq
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

from ablate.data.images.decoding import is_image
from ablate.data.names import plain_cell, split_in, tidy
from ablate.data.sources.listing import entries, files_under
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.data import DataSpec

BASE = "/"  # stands for `ImageFinder.base` in a list of folders, none of which can have this name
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
        # Files are strings, as making a Path costs more than finding its file. Folders are few.
        self._folder = cache(lambda written: str(self.base / written))
        self._parts = cache(lambda folder: tuple(map(tidy, Path(folder).relative_to(self.base).parts)))
        self._splits_in = cache(lambda folders: set(map(split_in, folders)) - {None})
        self._by_stem, self._by_ending = cache(self._list_stems), cache(self._list_endings)

    def names_a_file(self, cell: str) -> bool:
        return bool(cell and (self._direct(cell) or self._below(cell)))

    def locate(self, cells: list[str], labels: list[str], split: str) -> list[list[str]]:
        """For each cell the files that it could mean: one, if all is well."""
        found = self._located(cells, labels, split)
        if not all(found) and (names := self._file_names(cells, found)) != cells:
            return self._located(names, labels, split)
        return found

    def _file_names(self, cells: list[str], found: list[list[str]]) -> list[str]:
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

    def _located(self, cells: list[str], labels: list[str], split: str) -> list[list[str]]:
        found = list(map(self._direct, cells))
        # All or none: else a missing image would silently be replaced by its namesake in another folder.
        if any(found):
            return found
        # Contests number train/ and test/ alike. A split without a folder of its own was cut from train/.
        own = split if split in self._splits_below else "train"
        rows_of = defaultdict(list)  # as a bare 1.jpg may name a file in each of thousands of classes
        for row, cell in enumerate(cells):
            rows_of[cell].append(row)
        for cell, rows in rows_of.items():
            files = [file for file in self._below(cell) if self._splits_in(self._folders_of(file)) <= {own}]
            in_class = defaultdict(list)
            for file in files:
                in_class[("", *self._folders_of(file))[-1]].append(file)
            for row in rows:
                found[row] = in_class.get(labels[row], files)
        return found

    def _direct(self, cell: str) -> list[str]:
        slashed = cell.replace("\\", "/").rstrip("/")
        # Files copied from macOS have decomposed names.
        for path in dict.fromkeys(normalize(form, path) for path in (slashed, cell) for form in ("NFC", "NFD")):
            folder, name = os.path.split(path)
            if os.path.isfile(file := os.path.join(self._folder(folder), name)):  # noqa: PTH113, PTH118
                return [file]
        folder, name = os.path.split(slashed)
        stems = self._by_stem(self._folder(folder))
        return stems.get(name) or stems.get(plain_cell(name), [])

    def _list_stems(self, folder: str) -> dict[str, list[str]]:
        stems = defaultdict(list)
        may_enter = os.path.isdir(f"{folder}/.")  # noqa: PTH112 - never raises
        for entry in entries(Path(folder), self.exclude) if may_enter else ():
            if is_image(entry.name):
                stems[tidy(entry.name).rpartition(".")[0]].append(entry.path)
        return stems

    def _folders_of(self, file: str) -> tuple[str, ...]:
        """From `base` down."""
        return self._parts(os.path.split(file)[0])

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """The images below `base`, by file name with its extension and without."""
        names = defaultdict(list)
        for file in filter(is_image, files_under(self.base, self.exclude, FOLDER_DEPTH)):
            name = os.path.split(file)[1]
            for each in (name, name.rpartition(".")[0]):
                names[tidy(each)].append(file)
        return names

    def _list_endings(self, name: str) -> dict[tuple[str, ...], list[str]]:
        """The files of one name, under each ending of their folders: (BASE, a, b), (a, b), (b,) and ()."""
        endings = defaultdict(list)
        for file in self._by_name[name]:
            folders = BASE, *self._folders_of(file)
            for start in range(len(folders) + 1):
                endings[folders[start:]].append(file)
        return endings

    @cached_property
    def _splits_below(self) -> set[str | None]:
        folders = {self._folders_of(file) for files in self._by_name.values() for file in files}
        return set().union(*map(self._splits_in, folders))

    def _below(self, cell: str) -> list[str]:
        *written, name = [part for part in cell.replace("\\", "/").split("/") if part != "."] or [""]
        name = name if name in self._by_name else plain_cell(name)
        if len(files := self._by_name.get(name, [])) > 1:  # only these can fit, so the others are not tried
            endings = [tuple(written), *((BASE, *written[start + 1 :]) for start in range(len(written)))]
            files = [file for ending in endings for file in self._by_ending(name).get(ending, ())]
        return [file for file in files if self._fits(self._folders_of(file), written)]

    def _fits(self, found: tuple[str, ...], written: list[str]) -> bool:
        """A cell may leave out leading folders, or have more of them: those of the machine that it was written on."""
        # How many folders the two paths have in common, counted from the file upwards.
        shared = sum(takewhile(bool, map(eq, reversed(written), reversed([*self.base.parts, *found]))))
        return shared >= min(len(written), len(found)) and not any(map(split_in, written[: len(written) - shared]))
