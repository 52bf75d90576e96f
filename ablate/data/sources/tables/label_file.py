"""From a label file to labelled images: each row's file, label, split and group, with every faulty row named."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ablate.data.groups import groups_in_paths, names_a_group
from ablate.data.names import is_blank, name_key, plain_cell, tidy
from ablate.data.sources.label_checks import IF_CLASSES, NUMBER, why_no_classes
from ablate.data.sources.source import LabelledImages, Notify, Source, as_files
from ablate.data.sources.tables.columns import SPLIT_CELLS, ColumnRoles, as_bool
from ablate.data.sources.tables.image_finder import ImageFinder
from ablate.data.sources.tables.text_table import LABEL_HEADERS, PROBLEMS_LISTED, TextTable
from ablate.errors import InputError, suggest
from ablate.formatting import listed
from ablate.study.data import DataSpec

NO_FILE = (
    "Paths lead from {}. If the images lie elsewhere, add `images: FOLDER` under `data`; "
    "if another column names them, add `columns: {{path: NAME}}`."
)


class LabelFile(Source):
    def __init__(
        self, table: TextTable, spec: DataSpec, notify: Notify, split: str = "train", classes: Sequence[str] = ()
    ) -> None:
        """`split` is that of the whole file, though a training file may mark rows of the others."""
        self.table, self.spec = table, spec
        self.finder = ImageFinder(table.path.parent, spec)
        self.columns = columns = ColumnRoles(table, spec, self.finder.names_a_file, classes, splits=split == "train")
        if columns.ignored and table.header[0] != "1":  # without a header, columns are numbered
            notify(f"Not using these columns of {table.path}: {listed(columns.ignored)}.")
        if not spec.columns.label and not {name_key(table.header[at]) for at in columns.label} <= set(LABEL_HEADERS):
            notify(f"Taking the labels of {table.path} from: {listed([table.header[at] for at in columns.label])}.")
        for marked, at in columns.flags.items():
            notify(f"The column {table.header[at]} of {table.path} marks the {marked} split.")
        self.rows: dict[str, list[int]] = defaultdict(list)
        problems = []
        for row in range(len(table.rows)):
            try:
                self._check(table.rows[row])
                self.rows[self._split(table.rows[row], split)].append(row)
            except InputError as error:
                problems.append(f"{table.place(row)}: {error}")
        table.refuse(problems)
        if split == "train" and not self.rows["train"]:
            raise InputError(f"{table.path} has no training rows")

    def _check(self, cells: list[str]) -> None:
        columns = self.columns
        if any(cells[len(self.table.header) :]):
            raise InputError(f"more cells than the header; quote any that hold {self.table.delimiter!r}")
        if any("\n" in cells[at] for at in (columns.path, columns.split, *columns.label) if at is not None):
            raise InputError("a cell runs over several lines; is a quotation mark left open?")
        if not cells[columns.path]:
            raise InputError("no path" if self.table.image_column is None else "no image")

    def _split(self, cells: list[str], default: str) -> str:
        columns, header = self.columns, self.table.header
        if columns.split is not None:
            if split := SPLIT_CELLS.get((cell := cells[columns.split]).lower()):
                return split
            raise InputError(
                f"unknown split {cell!r}; {suggest(cell, ['train', 'val', 'test'])} "
                f"(if {header[columns.split]} is no split, add `columns: {{split: none}}` under `data`)"
            )
        for at in columns.flags.values():
            # A blank is false only in a column that has no other way to say so.
            if as_bool(cells[at]) is None and (cells[at] or False in map(as_bool, columns.values(at))):
                raise InputError(f"{header[at]} is {cells[at]!r}; expected true or false")
        marked = [split for split, at in columns.flags.items() if as_bool(cells[at])]
        if len(marked) > 1:
            raise InputError(f"the row is marked for both {marked[0]} and {marked[1]}")
        unmarked = [split for split in (default, "val", "test") if split not in columns.flags]
        if not marked + unmarked:
            raise InputError("the row is marked for no split")
        return (marked + unmarked)[0]

    def _marked(self, row: int) -> list[str]:
        """The label, or the classes of the one-hot columns that are set."""
        cells, label = self.table.rows[row], self.columns.label
        return [cells[label[0]]] if len(label) == 1 else [self.table.header[at] for at in label if as_bool(cells[at])]

    def _not_one_hot(self, row: int) -> str | None:
        cells, label = self.table.rows[row], self.columns.label
        for at in label:
            if len(label) > 1 and cells[at] and as_bool(cells[at]) is None:
                return f"{self.table.header[at]} is {cells[at]!r}; expected 0 or 1 in a one-hot column"
        return None

    def _files(self, split: str, labels: list[str]) -> list[list[str]]:
        cells = [self.table.rows[row][self.columns.path] for row in self.rows[split]]
        return self.finder.locate(cells, labels, split)

    def read(self, split: str) -> LabelledImages | None:
        rows, table = self.rows[split], self.table
        marked = [self._marked(row) for row in rows]
        if not rows or (split == "test" and not any(map(any, marked))):
            return None
        labels = [plain_cell(names[0]) if names else "" for names in marked]
        if len(self.columns.label) == 1 and (at := self.columns.label[0]) not in table.class_columns:
            self._require_classes(rows, labels, table.header[at], self.spec.labels == "checked" and split == "train")
        first = self._checked_files(split, marked, labels)
        # Sorted, so that sorting the table changes neither the held-out split nor the fingerprint.
        images = [(file, rows[at], labels[at]) for file, at in first.items()]
        images.sort(key=lambda image: self._name_of(*image[:2]).split("/"))
        if self.spec.orders_by_class:  # as the same images would be in class folders
            images.sort(key=lambda image: image[2])
        files, kept, names = zip(*images, strict=True)
        groups = {table.header[at]: [table.rows[row][at] for row in kept] for at in self.columns.groups}
        written = table.column(self.columns.path) if table.image_column is None else table.image_names
        paths = [written[row].replace("\\", "/") for row in kept]
        groups = groups_in_paths(paths, names, self.spec, split, any(map(names_a_group, groups))) | groups
        return LabelledImages.named(as_files(files), names, groups)

    def _name_of(self, file: str, row: int) -> str:
        """An image that Parquet held goes by the name that it had, not by where it was unpacked."""
        return tidy(file) if self.table.image_column is None else self.table.image_names[row]

    def _require_classes(self, rows: list[int], labels: list[str], header: str, in_doubt: bool) -> None:
        """A fault of the whole column is told once, and not for each row."""
        cause, names = why_no_classes(labels, header) if in_doubt else None, set(labels)
        lists = {name for name in names if len(parts := re.split(r"\s*[,;|]\s*", name)) > 1 and names >= set(parts)}
        if cause and (not lists or all(map(NUMBER.fullmatch, lists))):  # 23,5 may be one number
            raise InputError(f"{self.table.path}: the column {header} holds {cause}. {IF_CLASSES}")
        if faulty := [(row, label) for row, label in zip(rows, labels, strict=True) if label in lists]:
            row, label = faulty[0]
            others = f", as do {len(faulty) - 1:,} more rows" if len(faulty) > 1 else ""
            problem = f"{label!r} names several classes{others}; multi-label data is not supported"
            self.table.refuse([f"{self.table.place(row)}: {problem}"])

    def _checked_files(self, split: str, marked: list[list[str]], labels: list[str]) -> dict[str, int]:
        """Each file, and the first of the split's rows that names it. All faulty rows are reported at once."""
        rows, table = self.rows[split], self.table
        faults = self._label_faults(rows, labels)
        problems, missing = list[str](), False
        first: dict[str, int] = {}
        for at, files in enumerate(self._files(split, labels)):
            written, problem = table.rows[rows[at]][self.columns.path], None
            if odd := self._not_one_hot(rows[at]):
                problem = odd
            elif len(marked[at]) > 1:
                problem = f"{listed(marked[at])} are all marked; multi-label data is not supported"
            elif labels[at] in faults:
                problem = faults[labels[at]]
            elif not files:
                problem, missing = f"no file {written!r}", True
            elif len(files) > 1:  # there may be thousands, so they are put in words only for a row that is shown
                problem = self._several(written, list(map(Path, files))) if len(problems) < PROBLEMS_LISTED else written
            elif labels[other := first.setdefault(files[0], at)] != labels[at]:
                problem = (
                    f"{written} is {labels[at]!r} here and {labels[other]!r} on {table.place(rows[other])}; "
                    "multi-label data is not supported"
                )
            if problem:
                problems.append(f"{table.place(rows[at])}: {problem}")
        table.refuse([NO_FILE.format(self.finder.base), *problems] if missing else problems)
        return first

    def _label_faults(self, rows: list[int], labels: list[str]) -> dict[str, str]:
        """What is wrong with each label that is no class."""
        if self.columns.label[0] in self.table.class_columns:  # names that the file declares are meant as they are
            return {"": "no label"}
        faults: dict[str, str] = {}
        spellings: dict[str, tuple[str, int]] = {}  # the first of each, and its row
        first_rows: dict[str, int] = {}
        for label, row in zip(labels, rows, strict=True):
            first_rows.setdefault(label, row)
        for label, row in first_rows.items():
            if is_blank(label):
                faults[label] = f"no label ({label!r})"
            elif re.search(r"[\x00-\x1f\x7f]", label):
                faults[label] = f"the label {label!r} holds a control character"
            elif (first := spellings.setdefault(_spelling_key(label, self.spec), (label, row)))[0] != label:
                faults[label] = f"{label!r} is spelt {first[0]!r} on {self.table.place(first[1])}"
        return faults

    def _several(self, written: str, files: list[Path]) -> str:
        found = f"{written!r} could be {listed([str(file.relative_to(self.finder.base)) for file in files], 3)}"
        if files[0].parent == files[1].parent:
            return f'{found}; leave one kind out with `exclude: "*{files[1].suffix}"` under `data`'
        return f"{found}; choose with `images: {files[0].parent}` under `data`"

    def test_files(self) -> list[str]:
        labels = [""] * len(self.rows["test"])
        return [files[0] for files in self._files("test", labels) if len(files) == 1] if labels else []


def _spelling_key(label: str, spec: DataSpec) -> str:
    """What two spellings of one class share. A single letter keeps its case: a and A are classes of handwriting."""
    if spec.checks_layout and (len(label) > 1 or (label.isdecimal() and spec.labels == "checked")):
        label = unicodedata.normalize("NFKC", label).rstrip(".") or label
    return re.sub(r"[ _]", "", label.casefold()) if len(label) > 1 and not label[0].isdigit() else label
