"""A table as Markdown, CSV or LaTeX, with users' text kept as text."""

import re
from collections.abc import Callable

from ablate.analysis.trials import hashable
from ablate.errors import InputError, suggest
from ablate.formatting import one_line, to_csv
from ablate.report.tables.latex import to_latex
from ablate.report.tables.table import Table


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


def _csv(table: Table) -> str:
    return to_csv(table.fields, ([hashable(row.get(name)) for name in table.fields] for row in table.values))


FORMATS: dict[str, Callable[[Table], str]] = {"markdown": _markdown, "csv": _csv, "latex": to_latex}


def render(table: Table, format: str) -> str:
    if format not in FORMATS:
        raise InputError(f"unknown table format {format!r}; {suggest(format, FORMATS)}")
    return FORMATS[format](table)
