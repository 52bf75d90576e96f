"""A table as Markdown, CSV or LaTeX, with users' text kept as text."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ablate.analysis.formatting import one_line
from ablate.analysis.latex import to_latex
from ablate.analysis.table import Table
from ablate.analysis.trials import hashable
from ablate.errors import InputError, suggest

NUMBER = re.compile(r" *[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?%? *")


def _markdown_text(text: str) -> str:
    # An underscore inside a word and brackets that make no link are harmless, and common in settings.
    markup = r"[\\`*|~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]|^[-+]\s"
    text = re.sub(markup, lambda match: "\\" + match[0], one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _markdown(table: Table) -> str:
    header, *rows = ([_markdown_text(cell) for cell in row] for row in (table.columns, *table.rows))
    rule = ["---:" if index in table.numeric else "---" for index in range(len(header))]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    notes = "\n".join(f"- {_markdown_text(note)}" for note in table.notes)
    return f"**{_markdown_text(table.title.strip())}**\n\n{grid}\n\n{notes}\n"


def _csv_cell(value: Any) -> Any:
    if isinstance(value, tuple):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) and not NUMBER.fullmatch(value):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return None if isinstance(value, float) and math.isnan(value) else value


def to_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in (columns, *rows):
        # A bare carriage return is not quoted by every Python, and would start a row of its own.
        writer.writerow(cell.replace("\r", "\n") if isinstance(cell, str) else cell for cell in map(_csv_cell, row))
    return text.getvalue()


def _csv(table: Table) -> str:
    return to_csv(table.fields, ([hashable(row.get(name)) for name in table.fields] for row in table.values))


FORMATS: dict[str, Callable[[Table], str]] = {"markdown": _markdown, "csv": _csv, "latex": to_latex}


def render(table: Table, format: str) -> str:
    if format not in FORMATS:
        raise InputError(f"unknown table format {format!r}; {suggest(format, FORMATS)}")
    return FORMATS[format](table)
