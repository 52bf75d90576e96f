"""A table, before it has a format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ablate.errors import InputError, suggest
from ablate.formatting import one_line


@dataclass(frozen=True)
class Note:
    text: str
    advice: str = ""  # its end, which says what to do next and so has no place in a paper
    column: str | None = None  # the heading of the one that it explains

    def __str__(self) -> str:
        return "; ".join(filter(None, [self.text, self.advice])) + "."


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    remarks: list[Note] = field(default_factory=list)
    numeric: frozenset[int] = frozenset()  # the positions of the columns to align right
    fields: list[str] = field(default_factory=list)  # the CSV's columns
    values: list[dict[str, Any]] = field(default_factory=list)  # the rows again, unrounded, by field
    models: list[int | None] = field(default_factory=list)  # the id of each row's result, where it has one

    @property
    def notes(self) -> list[str]:
        return list(map(str, self.remarks))


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[str]
    numeric: bool = True


def _note(note: Note | str) -> Note:
    note = note if isinstance(note, Note) else Note(note)
    return replace(note, text=one_line(note.text).removesuffix("."), advice=one_line(note.advice))


def make_table(
    title: str, columns: list[Column], notes: Iterable[Note | str], values: Iterable[dict[str, Any]] = ()
) -> Table:
    rows = list(values)
    return Table(
        one_line(title),
        [one_line(column.heading) for column in columns],
        [list(map(one_line, row)) for row in zip(*(column.cells for column in columns), strict=True)],
        list(map(_note, notes)),
        frozenset(index for index, column in enumerate(columns) if column.numeric),
        list(dict.fromkeys(name for row in rows for name in row)) or [column.heading.lower() for column in columns],
        rows,
    )


def _position(name: str, known: Sequence[str]) -> int:
    def spelt(text: str) -> str:
        return text.strip().lower().replace(" ", "_").replace("-", "_")

    names = list(map(spelt, known))
    for form in (spelt(name), spelt(name).partition(".")[2]):  # a factor's heading has no section
        if form in names:
            return names.index(form)
    raise InputError(f"the table has no column {name.strip()!r}; {suggest(spelt(name), names)}")


def with_columns(table: Table, names: Sequence[str]) -> Table:
    """Only these, in this order, and without the notes on the others."""
    kept = [_position(name, table.columns) for name in names]
    columns = [table.columns[at] for at in kept]
    return replace(
        table,
        columns=columns,
        rows=[[row[at] for at in kept] for row in table.rows],
        remarks=[note for note in table.remarks if note.column in (None, *columns)],
        numeric=frozenset(place for place, at in enumerate(kept) if at in table.numeric),
    )


def with_fields(table: Table, names: Sequence[str]) -> Table:
    """The same for the CSV, whose columns have other names."""
    return replace(table, fields=[table.fields[_position(name, table.fields)] for name in names])
