"""Reading a CSV: its encoding, its delimiter, where its table starts and whether it has a header."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ablate.data.images.decoding import is_image
from ablate.data.names import name_key, tidy, words
from ablate.data.sources.listing import entries
from ablate.data.sources.tables.text_table import LABEL_HEADERS, PATH_HEADERS, TextTable
from ablate.errors import InputError
from ablate.study.data import ColumnsSpec

CSV_EXTENSIONS = (".csv", ".tsv", ".txt")
MAX_BYTES = 1_000_000_000
HEADER_LINES = 20  # a title and notes may stand above the header
DELIMITERS = ",;\t|"
NOT_LABEL_FILES = {"submission", "readme", "license", "licence", "requirements"}


def csv_files_in(folder: Path, exclude: Sequence[str] = ()) -> list[Path]:
    """The files in a folder that may be label files."""
    try:
        files = [entry for entry in entries(folder, exclude) if entry.name.lower().endswith(CSV_EXTENSIONS)]
    except InputError:  # a folder can be closed to listing and its files still be read
        return []
    return [Path(file) for file in files if file.is_file() and not NOT_LABEL_FILES & set(words(file.name))]


def read_csv(path: Path, columns: ColumnsSpec) -> TextTable:
    lines = io.StringIO(_text(path), newline=None).readlines()
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} needs a header such as path,label or path,label,split; it is empty")
    given = [columns.label] if isinstance(columns.label, str) else columns.label
    paths = set(map(name_key, [columns.path] if columns.path else PATH_HEADERS))
    labels = set(map(name_key, given or LABEL_HEADERS))
    named = _named_header(lines, paths, labels)
    start, delimiter = named or _first_row(lines, paths | labels)
    (line, header), *records = _records(path, lines, start, delimiter)
    if not named and not _is_header(header, paths | labels, [cells for _, cells in records]):
        records.insert(0, (line, header))
        header = [str(number) for number in range(1, len(header) + 1)]
    else:
        keys = list(map(name_key, header))  # joined files repeat the header
        records = [row for row in records if name_key(row[1][0]) != keys[0] or list(map(name_key, row[1])) != keys]
    rows = [cells + [""] * (len(header) - len(cells)) for _, cells in records]
    return TextTable(path, header, rows, [line for line, _ in records], delimiter)


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES / 1e9:g} GB for a CSV")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; in a spreadsheet, save it as 'CSV UTF-8'") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _cells(line: str, delimiter: str) -> list[str]:
    """Up to the last that holds anything."""
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)]


def _named_header(lines: list[str], paths: set[str], labels: set[str]) -> tuple[int, str] | None:
    """The first line that names a path and a label, and the delimiter under which it does."""
    for at, line in enumerate(lines[:HEADER_LINES]):
        for delimiter in DELIMITERS:
            keys = set(map(name_key, _cells(line, delimiter)))
            if keys & paths and keys & labels and not all(map(str.isdecimal, paths | labels)):
                return at, delimiter
    return None


def _first_row(lines: list[str], known: set[str]) -> tuple[int, str]:
    """Where the table starts, by its shape: under the delimiter that splits most lines, as wide as most lines."""
    top = lines[: 3 * HEADER_LINES]
    tried = {delimiter: [_cells(line, delimiter) for line in top] for delimiter in DELIMITERS + " "}
    split = {delimiter: sum(len(cells) > 1 for cells in rows) for delimiter, rows in tried.items()}
    delimiter = max(split, key=lambda each: split[each] / (2 if each == " " else 1))  # titles and cells hold spaces
    rows = tried[delimiter]
    width = Counter(len(cells) for cells in reversed(rows) if cells).most_common(1) or [(0, 0)]
    wide = [at for at, cells in enumerate(rows) if len(cells) >= width[0][0]]
    first_image = next((at for at, cells in enumerate(rows) if any(is_image(tidy(cell)) for cell in cells)), len(rows))
    above = [at for at in wide if at < min(first_image, HEADER_LINES)]
    known_at = next((at for at in above if _names_a_column(rows[at], known)), None)
    return min(wide[0], first_image) if known_at is None else known_at, delimiter


def _names_a_column(cells: list[str], known: set[str]) -> bool:
    names = [cell for cell in cells if not any(map(str.isdecimal, cell))]  # not id_007, nor a column's number
    return any(name_key(name).removesuffix("s") in known or words(name)[-1:] == ["id"] for name in names)


def _is_header(cells: list[str], known: set[str], rows: list[list[str]]) -> bool:
    """A row of data names an image, or has a label that comes again further down."""
    if any(map(is_image, cells)):
        return False
    again = any(a == b != "" for row in rows if row != cells for a, b in zip(cells, row, strict=False))
    return _names_a_column(cells, known) or not again


def _records(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each row that is not blank. There is at least one."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    line, found = start + 1, False
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                found = True
                yield line, [tidy(cell) for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:\n  line {line}: {error}; is a quotation mark left open?") from error
    if not found:
        raise InputError(f"{path} needs a header such as path,label or path,label,split; its cells are empty")
