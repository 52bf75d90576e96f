"""A CSV of image paths and labels, with an optional split column."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ablate.data.source import SPLIT_NAMES, Labelled, Notify, Source, some, tidy
from ablate.errors import InputError, suggest

MAX_BYTES = 1_000_000_000
HEADER_LINES = 20  # a title and notes may stand above the header
# Headers in lower case, without spaces or punctuation. Of several in one file, the one listed first is used.
COLUMNS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile", "imagename", "image", "img"),
    "label": ("label", "class", "classname", "category", "target"),
    "split": ("split", "subset", "set", "partition"),
}
NO_LABEL = {"", "na", "n/a", "nan", "null", "-", "?"}


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    path: str
    label: str


class LabelFile(Source):
    def __init__(self, path: Path, notify: Notify) -> None:
        self.path = path
        self.rows: dict[str, list[Row]] = defaultdict(list)
        lines = io.StringIO(self._text(), newline=None).readlines()
        start, delimiter, header = self._header(lines)
        records = list(self._records(lines, start, delimiter, header))
        columns = self._columns(header, start, [cells for _, cells in records])
        if unused := [name for at, name in enumerate(header) if name and at not in columns.values()]:
            notify(f"Not using these columns of {path}: {some(unused)}.")
        problems = []
        for line, cells in records:
            if any(cells[len(header) :]):
                problems.append(f"line {line}: more cells than the header; quote any that hold {delimiter!r}")
                continue
            row = {name: cells[at] for name, at in columns.items()}
            if any("\n" in cell for cell in row.values()):
                problems.append(f"line {line}: a cell runs over several lines; is a quotation mark left open?")
                continue
            if not row["path"]:
                problems.append(f"line {line}: no path")
            elif split := SPLIT_NAMES.get(row.get("split", "train").lower()):
                self.rows[split].append(Row(line, row["path"], row["label"]))
            else:
                hint = suggest(row["split"], ["train", "val", "test"])
                problems.append(f"line {line}: unknown split {row['split']!r}; {hint}")
        self._refuse(problems)
        if not self.rows["train"]:
            raise InputError(f"{path} has no training rows")

    def read(self, split: str) -> Labelled | None:
        rows = self.rows[split]
        if not rows or (split == "test" and not any(row.label for row in rows)):
            return None
        problems = []
        labelled: dict[Path, Row] = {}
        spellings: dict[str, Row] = {}
        names = {row.label for row in rows}
        for row in rows:
            label = _class_name(row.label)
            if label.lower() in NO_LABEL or re.fullmatch(r"#[A-Z/0]+[!?]?", label):  # or a spreadsheet's #N/A, #REF!
                problems.append(f"line {row.line}: no label ({row.label!r})")
            elif re.search(r"[\x00-\x1f\x7f]", label):
                problems.append(f"line {row.line}: the label {label!r} holds a control character")
            elif len(parts := re.split(r"\s*[,;|]\s*", label)) > 1 and names.issuperset(parts):
                problems.append(f"line {row.line}: {label!r} names several classes; multi-label data is not supported")
            elif not (file := self._locate(row.path)):
                problems.append(f"line {row.line}: no file {row.path!r} (paths are relative to {self.path.parent})")
            elif _class_name((first := labelled.setdefault(file, row)).label) != label:
                problems.append(
                    f"line {row.line}: {row.path} is {label!r} here and {first.label!r} on line {first.line}; "
                    "multi-label data is not supported"
                )
            elif _class_name((first := spellings.setdefault(_loosely(label), row)).label) != label:
                problems.append(f"line {row.line}: {label!r} is spelt {first.label!r} on line {first.line}")
        self._refuse(problems)
        # Sorted, so that sorting the sheet changes neither the held-out split nor the fingerprint.
        files = sorted(labelled, key=lambda file: tidy(str(file)).split("/"))
        return Labelled.of_files([str(file) for file in files], [_class_name(labelled[file].label) for file in files])

    def test_files(self) -> list[str]:
        return [str(file) for row in self.rows["test"] if (file := self._locate(row.path))]

    def _text(self) -> str:
        try:
            if self.path.stat().st_size > MAX_BYTES:
                raise InputError(f"{self.path} is larger than the limit of {MAX_BYTES / 1e9:g} GB for a CSV")
            return self.path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{self.path} is not UTF-8 text; in a spreadsheet, save it as 'CSV UTF-8'") from error
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from error

    def _header(self, lines: list[str]) -> tuple[int, str, list[str]]:
        """The header's line number, the delimiter under which it names a path and a label, and its cells."""
        for number, line in enumerate(lines[:HEADER_LINES], 1):
            for delimiter in ",;\t|":
                cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
                header = [_key(cell) for cell in cells]
                if set(header) & set(COLUMNS["path"]) and set(header) & set(COLUMNS["label"]):
                    return number, delimiter, header
        found = f"it starts with {lines[0].strip()[:80]!r}" if lines else "it is empty"
        raise InputError(f"{self.path} needs a header such as path,label or path,label,split; {found}")

    def _records(
        self, lines: list[str], start: int, delimiter: str, header: list[str]
    ) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line and its cells, filled up to the header's length."""
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        line = start + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)) and list(map(_key, cells)) != header:  # joined files repeat the header
                    yield line, [tidy(cell) for cell in cells] + [""] * (len(header) - len(cells))
                line = start + reader.line_num + 1
        except csv.Error as error:
            self._refuse([f"line {line}: {error}; is a quotation mark left open?"])

    def _columns(self, header: list[str], line: int, rows: list[list[str]]) -> dict[str, int]:
        columns = {}
        for column, names in COLUMNS.items():
            if name := next((name for name in names if name in header), None):
                if header.count(name) > 1:
                    self._refuse([f"line {line}: two columns are named {name}"])
                columns[column] = header.index(name)
        # Under any other header, a column of train, val and test is still the split: ignoring it would train on them.
        for at in range(len(header)):
            if at not in columns.values() and len({SPLIT_NAMES.get(row[at].lower()) for row in rows} - {None}) > 1:
                columns.setdefault("split", at)
        return columns

    def _locate(self, written: str) -> Path | None:
        for path in (written.replace("\\", "/"), written):
            for form in ("NFC", "NFD"):  # files copied from macOS have decomposed names
                file = self.path.parent / unicodedata.normalize(form, path)
                try:
                    if file.is_file():
                        return file
                except OSError:  # too long for a path, or in a folder that may not be entered
                    return None
        return None

    def _refuse(self, problems: list[str]) -> None:
        if problems:
            shown = problems[:50] + ([f"and {len(problems) - 50:,} more"] if len(problems) > 50 else [])
            raise InputError("\n  ".join([f"{self.path}:", *shown]))


def _key(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.lower()))


def _class_name(label: str) -> str:
    """pandas and spreadsheets write the class 3 as 3.0 once its column has had a gap."""
    return match[1] if (match := re.fullmatch(r"(\d+)[.,]0{1,2}", label)) else " ".join(label.split())


def _loosely(label: str) -> str:
    """What two spellings of one class share. A single letter keeps its case: a and A are classes of handwriting."""
    return re.sub(r"[ _]", "", label.casefold()) if len(label) > 1 and not label[0].isdigit() else label
