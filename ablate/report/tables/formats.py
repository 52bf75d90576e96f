"""A table as Markdown or CSV, with users' text kept as text."""

import re
from collections.abc import Sequence

from ablate.analysis.trials import hashable
from ablate.formatting import one_line, to_csv
from ablate.report.tables.table import Table, position_of


def _markdown_text(text: str) -> str:
    # An underscore inside a word and brackets that make no link are harmless, and common in settings.
    markup = r"[\\`*|~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]|^[-+]\s"
    text = re.sub(markup, lambda match: "\\" + match[0], one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def table_markdown(table: Table) -> str:
    header, *rows = ([_markdown_text(cell) for cell in row] for row in (table.headings, *table.rows))
    rule = ["---:" if column.numeric else "---" for column in table.columns]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    notes = "\n".join(f"- {_markdown_text(note)}" for note in table.notes)
    return f"**{_markdown_text(table.title.strip())}**\n\n{grid}\n\n{notes}\n"


def table_csv(table: Table, names: Sequence[str] = ()) -> str:
    """The unrounded values, or only those `names`. They are not the table's headings, unless it has no row."""
    fields = list(dict.fromkeys(name for row in table.values for name in row)) or list(map(str.lower, table.headings))
    fields = [fields[position_of(name, fields)] for name in names] or fields
    return to_csv(fields, ([hashable(row.get(name)) for name in fields] for row in table.values))
