"""A table as Markdown, CSV or LaTeX, with users' text kept as text."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ablate.analysis.formatting import one_line
from ablate.analysis.trials import hashable
from ablate.errors import InputError, suggest


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    numeric: frozenset[int] = frozenset()  # the positions of the columns to align right
    fields: list[str] = field(default_factory=list)  # the CSV's columns
    values: list[dict[str, Any]] = field(default_factory=list)  # the rows again, unrounded, by field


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
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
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


LATEX = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # a row that began with [ or * would be read as an option of the rule or line break before it
    "]": "{]}",
    "*": "{*}",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
    "−": "$-$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "→": r"$\to$",
    "†": r"\dag{}",
    "’": "'",
}
LATEX |= {c: f"\\{name}{{}}" for c, name in zip("ßøØłŁæÆ", ("ss", "o", "O", "l", "L", "ae", "AE"), strict=True)}
LATEX |= {c: f"$\\{unicodedata.name(c).split()[-1].lower()}$" for c in "αβγδεζηθικμνξπρστυφχψω"} | {"λ": r"$\lambda$"}
LATEX |= {c: f"$\\{unicodedata.name(c).split()[-1].title()}$" for c in "ΓΔΘΞΠΣΦΨΩ"} | {"Λ": r"$\Lambda$"}
ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def _latex_character(character: str) -> str:
    if character in LATEX or character.isascii():
        return LATEX.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"  # pdflatex stops at a character that its fonts lack


def _latex_text(text: str) -> str:
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFKC", one_line(text))))
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would merge into a dash


def _latex(table: Table) -> str:
    header, *rows = (" & ".join(map(_latex_text, row)) + r" \\" for row in (table.columns, *table.rows))
    alignment = "".join("r" if index in table.numeric else "l" for index in range(len(table.columns)))
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{_latex_text(table.title)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\par\smallskip\raggedright",
        *map(_latex_text, table.notes),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


FORMATS = {"markdown": _markdown, "csv": _csv, "latex": _latex}


def render(table: Table, format: str) -> str:
    if format not in FORMATS:
        raise InputError(f"unknown table format {format!r}; {suggest(format, FORMATS)}")
    return FORMATS[format](table)
