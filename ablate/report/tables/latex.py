"""A table as LaTeX that fits a paper, at its natural size, with users' text kept as text."""

import math
import re
import unicodedata
from itertools import groupby, zip_longest

from ablate.errors import InputError
from ablate.formatting import one_line
from ablate.report.tables.table import Table
from ablate.report.widths import COLUMN, PAGE

# Lengths are in points, for Computer Modern at 8 points. Times at 9 is narrower.
POINTS_PER_INCH = 72.27
GAP = 8  # between columns
WIDTHS = dict.fromkeys(" .,:;'!|[]ijlf", 2.7) | dict.fromkeys("()rst-I", 3.4) | dict.fromkeys("mw%+−±×=<>@&#", 7.1)
WIDTHS |= dict.fromkeys("MW—→", 8.8)
NARROWEST = 70  # that a column of text is wrapped to
MOST_NOTE_LINES = 30  # of a float
MOST_LINES = 48  # of a float, which cannot break across pages
PIECES = r"[a-z]{1,13}\b[-_=/,.]?|.{0,9}[-_=/,.]|.{1,10}"  # an ordinary word stays whole
LABEL = re.compile(r"[A-Za-z0-9:._/+-]+")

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


def _character(character: str) -> str:
    if character in LATEX or character.isascii():
        return LATEX.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"  # pdflatex stops at a character that its fonts lack


def _escaped(text: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFKC", one_line(text))))
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would merge into a dash


def _width(text: str) -> float:
    def of(character: str) -> float:
        if "U+" in _character(character):
            return 42
        return WIDTHS.get(character, 6.5 if character.isupper() else 4.5)

    return sum(map(of, text))


def _column_widths(table: Table, room: float) -> tuple[list[float], set[int]]:
    """Each column's width, and which must be wrapped for that. Those of numbers never are."""
    natural = [max(map(_width, [column.heading, *column.cells])) for column in table.columns]
    long = {at for at, width in enumerate(natural) if width > NARROWEST and at not in table.numeric}
    spare = room - sum(width for at, width in enumerate(natural) if at not in long) - GAP * (len(natural) - 1)
    if sum(natural[at] for at in long) <= spare:
        return natural, set()
    # With too little to spare there will be a further block anyway, so there is no need to squeeze.
    limit = spare / len(long) if spare >= NARROWEST * len(long) > 0 else max(NARROWEST, 0.35 * room)
    wrapped = {at for at in long if natural[at] > limit}
    return [limit if at in wrapped else width for at, width in enumerate(natural)], wrapped


def _blocks(table: Table, widths: list[float], room: float) -> list[list[int]]:
    """Columns that find no room go into a further block below, which repeats the names. Settings stay together."""

    def fits(columns: list[int]) -> bool:
        return sum(widths[at] + GAP for at in columns) - GAP <= room + 0.01

    names = list(range(table.naming))
    blocks = [[*names]]
    for is_numeric, alike in groupby(range(table.naming, len(widths)), table.numeric.__contains__):
        run = list(alike)
        for group in [run] if not is_numeric and fits([*names, *run]) else ([at] for at in run):
            if len(blocks[-1]) > len(names) and not fits(blocks[-1] + group):
                blocks.append([*names])
            blocks[-1] += group
    return blocks


def _breakable(text: str) -> str:
    """For a cell or a note that wraps: a long name has no spaces to break at."""
    words = unicodedata.normalize("NFKC", one_line(text)).split(" ")
    parts = (re.findall(PIECES, word) if _width(word) > 0.8 * NARROWEST else [word] for word in words)
    return " ".join(r"\hspace{0pt}".join(map(_escaped, pieces)) for pieces in parts)


def _tabular(table: Table, rows: list[list[str]], block: list[int], wrapped: dict[int, float]) -> list[str]:
    def cell(text: str, at: int) -> str:
        if at not in wrapped:
            return _escaped(text)
        return rf"\parbox[t]{{{math.floor(wrapped[at])}pt}}{{\raggedright\strut {_breakable(text)}\strut}}"

    header, *body = (" & ".join(cell(row[at], at) for at in block) + r" \\" for row in (table.headings, *rows))
    alignment = "".join("r" if at in table.numeric else "l" for at in block)
    rules = [r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return [rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", *rules, r"\end{tabular}\par\smallskip"]


def _note_pages(table: Table, room: float) -> list[list[str]]:
    """The notes under the last rows, and then those of each further float that they need."""
    pages: list[list[str]] = [[]]
    for text in (note.text for note in table.remarks if note.text):
        if pages[-1] and 1.15 * _width(" ".join([*pages[-1], text])) / room > MOST_NOTE_LINES:
            pages.append([])
        pages[-1].append(text)
    return pages


def _pages(table: Table, wrapped: dict[int, float], blocks: list[list[int]], room: float) -> list[list[list[str]]]:
    """The rows of each float, about as many in each."""

    def lines(text: str, width: float) -> int:
        return math.ceil(1.15 * _width(text) / width) or 1

    cells = ([lines(row[at], wrapped.get(at, math.inf)) for at in block] for row in table.rows for block in blocks)
    notes = lines(" ".join(_note_pages(table, room)[0]), room)
    count = math.ceil(sum(map(max, cells)) / max(MOST_LINES - 3 * len(blocks) - notes, 10)) or 1
    size = math.ceil(len(table.rows) / count) or 1
    return [table.rows[start : start + size] for start in range(0, len(table.rows) or 1, size)]


def label_for(name: str) -> str:
    return "tab:" + (re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60] or "results")


def table_latex(table: Table, label: str, width: float | None = None) -> str:
    """A `table` for one column of a paper, or a `table*` across both.

    Args:
        table: Its advice becomes comments.
        label: For `\\ref`.
        width: The room that it has, in inches. By default one column if that is enough, or else the page.
    """
    if not LABEL.fullmatch(label):
        raise InputError(f"--label {label}: a LaTeX label can have letters, digits and : . _ / + -")
    if width is None:
        widths, long = _column_widths(table, room := COLUMN * POINTS_PER_INCH)
        width = COLUMN if not long and len(_blocks(table, widths, room)) == 1 else PAGE
    widths, long = _column_widths(table, room := width * POINTS_PER_INCH)
    wrapped, blocks = {at: widths[at] for at in long}, _blocks(table, widths, room)
    environment, pages = "table*" if width > 1.25 * COLUMN else "table", _pages(table, wrapped, blocks, room)
    lines = [r"% Needs \usepackage{booktabs}", *(f"% {_escaped(str(n))}" for n in table.remarks if n.advice)]
    notes = [*([] for _ in pages[1:]), *_note_pages(table, room)]
    for page, (rows, texts) in enumerate(zip_longest(pages, notes), 1):
        caption, name = (table.title, label) if page == 1 else (f"{table.title}, continued", f"{label}-{page}")
        lines += [
            rf"\begin{{{environment}}}",
            rf"\caption{{{_breakable(caption)}}}",
            rf"\label{{{name}}}",
            rf"\smallskip\centering\fontsize{{8}}{{9.5}}\selectfont\setlength{{\tabcolsep}}{{{GAP // 2}pt}}",
            *(line for block in blocks if rows is not None for line in _tabular(table, rows, block, wrapped)),
            *([r"\raggedright", *(f"{_breakable(text)}." for text in texts)] if page >= len(pages) else []),
            rf"\end{{{environment}}}",
        ]
    return "\n".join(lines) + "\n"


def listing_latex(text: str) -> str:
    """Lines of a file, with their indents. `verbatim` would let the text end it."""
    lines = (r"\mbox{}" + "~" * (len(line) - len(line.lstrip())) + _escaped(line.strip()) for line in text.splitlines())
    return "\\begin{flushleft}\\ttfamily\\footnotesize\n" + "\\\\\n".join(lines) + "\n\\end{flushleft}\n"
