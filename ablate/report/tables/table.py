"""A table, before it has a format."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from typing import Any

from ablate.errors import InputError, suggest
from ablate.formatting import one_line


@dataclass(frozen=True)
class Note:
    text: str
    advice: str  # its end, which says what to do next and so has no place in a paper
    columns: tuple[str, ...]  # the headings of those that it explains; none if it is about the rows

    def __str__(self) -> str:
        return "; ".join(filter(None, [self.text, self.advice])) + "."


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[str]
    numeric: bool  # so that it is aligned right


@dataclass
class Table:
    title: str
    columns: list[Column] = field(default_factory=list)
    remarks: list[Note] = field(default_factory=list)
    values: list[dict[str, Any]] = field(default_factory=list)  # unrounded, as the CSV has them; summaries are columns
    models: list[int | None] = field(default_factory=list)  # the id of each row's result, where it has one
    naming: int = 1  # how many of the first columns tell the rows apart
    breaks: list[int] = field(default_factory=list)  # the columns at which the page starts another block

    def __post_init__(self) -> None:
        self.title = one_line(self.title)

    def add_column(self, heading: str, cells: Iterable[str], numeric: bool = True) -> None:
        self.columns.append(Column(one_line(heading), list(map(one_line, cells)), numeric))

    def add_row(self, cells: Mapping[str, str]) -> None:
        """By heading. It stands for no model, and its other cells are empty."""
        for column in self.columns:
            column.cells.append(one_line(cells.get(column.heading, "")))
        self.models.append(None)

    def add_note(self, text: str = "", advice: str = "", column: str | tuple[str, ...] = ()) -> None:
        columns = (column,) if isinstance(column, str) else column
        self.remarks.append(Note(one_line(text).removesuffix("."), one_line(advice), columns))

    def start_block(self) -> None:
        self.breaks.append(len(self.columns))

    def blocks(self) -> list["Table"]:
        """For a narrow screen: each has the names, and then its verdict. The last has the notes."""
        found = []
        for start, end in pairwise([self.naming, *self.breaks, len(self.columns)]):
            own = sorted(self.columns[start:end], key=lambda column: not column.heading.lower().endswith("verdict"))
            remarks = self.remarks if end == len(self.columns) else []
            found.append(replace(self, columns=self.columns[: self.naming] + own, remarks=remarks, breaks=[]))
        return found

    @property
    def headings(self) -> list[str]:
        return [column.heading for column in self.columns]

    @property
    def rows(self) -> list[list[str]]:
        return list(map(list, zip(*(column.cells for column in self.columns), strict=True)))

    @property
    def numeric(self) -> set[int]:
        return {at for at, column in enumerate(self.columns) if column.numeric}

    @property
    def notes(self) -> list[str]:
        return list(map(str, self.remarks))


def position_of(name: str, known: Sequence[str]) -> int:
    """Of a column, as a user has typed its name."""

    def spelt(text: str) -> str:
        return text.strip().lower().replace(" ", "_").replace("-", "_")

    names = list(map(spelt, known))
    for form in (spelt(name), spelt(name).partition(".")[2]):  # a factor's heading has no section
        if form in names:
            return names.index(form)
    if spelt(name) in (bare := [each.partition("_(")[0] for each in names]):  # a latency's heading has its runtime
        return bare.index(spelt(name))
    raise InputError(f"the table has no column {name.strip()!r}; {suggest(spelt(name), names)}")


def with_columns(table: Table, names: Sequence[str]) -> Table:
    """Only these, in this order, and without the notes on the others."""
    columns = [table.columns[position_of(name, table.headings)] for name in names]
    headings = [column.heading for column in columns]
    naming = len(list(takewhile(table.headings[: table.naming].__contains__, headings))) or 1
    remarks = [note for note in table.remarks if not note.columns or set(note.columns) & set(headings)]
    return replace(table, columns=columns, remarks=remarks, naming=naming, breaks=[])
