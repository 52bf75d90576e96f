"""A CSV of image paths and labels, with an optional split column."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ablate.data.source import SPLIT_NAMES, Labelled, Source, tidy
from ablate.errors import InputError, suggest

MAX_BYTES = 1_000_000_000
HEADER_LINES = 20  # a title and notes may stand above the header
# Headers in lower case, without spaces or punctuation. Of several in one file, the one listed first is used.
COLUMNS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile", "imagename", "image", "img"),
    "label": ("label", "class", "classname", "category", "target"),
    "split": ("split", "subset", "set", "partition", "dataset"),
}
NO_LABEL = {"", "na", "n/a", "nan", "null", "-", "?"}


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    path: str
    label: str


class Table(Source):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: dict[str, list[Row]] = defaultdict(list)
        lines = io.StringIO(self._text(), newline=None).readlines()
        start, delimiter, header = self._header(lines)
        columns = self._columns(header, start)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        problems = []
        try:
            for untidy in reader:
                line, cells = start + reader.line_num, [tidy(cell) for cell in untidy]
                if not any(cells) or [_key(cell) for cell in cells] == header:
                    continue
                if any(cells[len(header) :]):
                    problems.append(f"line {line}: more cells than the header; quote any that hold {delimiter!r}")
                    continue
                if any("\n" in cells[at] for at in columns.values() if at < len(cells)):
                    problems.append(f"line {line}: a cell runs over several lines; is a quotation mark left open?")
                    continue
                row = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
                if not row["path"]:
                    problems.append(f"line {line}: no path")
                elif split := SPLIT_NAMES.get(row.get("split", "train").lower()):
                    self.rows[split].append(Row(line, row["path"], row["label"]))
                else:
                    hint = suggest(row["split"], ["train", "val", "test"])
                    problems.append(f"line {line}: unknown split {row['split']!r}; {hint}")
        except csv.Error as error:
            problems.append(f"line {start + reader.line_num}: {error}")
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
        for row in rows:
            label = _class_name(row.label)
            if label.lower() in NO_LABEL or re.fullmatch(r"#[A-Z/0]+[!?]?", label):  # or a spreadsheet's #N/A, #REF!
                problems.append(f"line {row.line}: no label ({row.label!r})")
            elif not (file := self._locate(row.path)):
                problems.append(f"line {row.line}: no file {row.path!r} (paths are relative to {self.path.parent})")
            elif _class_name((first := labelled.setdefault(file, row)).label) != label:
                problems.append(
                    f"line {row.line}: {row.path} is {label!r} here and {first.label!r} on line {first.line}; "
                    "multi-label data is not supported"
                )
            # Single letters are exempt: a and A are two classes of handwriting.
            elif len(label) > 1 and _class_name((first := spellings.setdefault(label.casefold(), row)).label) != label:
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

    def _columns(self, header: list[str], line: int) -> dict[str, int]:
        columns = {}
        for column, names in COLUMNS.items():
            if name := next((name for name in names if name in header), None):
                if header.count(name) > 1:
                    self._refuse([f"line {line}: two columns are named {name}"])
                columns[column] = header.index(name)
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
    return match[1] if (match := re.fullmatch(r"(\d+)[.,]0{1,2}", label)) else label
