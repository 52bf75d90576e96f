"""Numbers and settings as people read them, and users' text kept as text."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

SEEN_IN_TRAINING = "The validation images were trained on, so their score says nothing of new images."
RUNTIME_NAMES = {"torch": "PyTorch", "onnx": "onnxruntime"}
FLOPS_MEANING = "FLOPs are multiply-accumulates of matrix products and convolutions for one image."
MISSING = "–"
NUMBER = re.compile(r" *[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?%? *")
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def quantity(n: float, zeros: bool = True) -> str:
    """Three significant digits: 4.49 G, 28.3 M, 512. Without `zeros`, 2.00 M is 2 M."""
    rounded = float(f"{n:.3g}")  # first, so that 999,900 becomes 1.00 M
    for size, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if rounded >= size:
            scaled = rounded / size
            decimals = max(3 - len(str(int(scaled))), 0)
            return f"{scaled:.{decimals}f} {prefix}" if zeros else f"{scaled:g} {prefix}"
    return f"{rounded:g}"


def percent(x: float | None, digits: int = 1) -> str:
    return MISSING if x is None or math.isnan(x) else f"{100 * x:.{digits}f}%"


def signed(x: float, digits: int = 2) -> str:
    """A difference of fractions in percentage points: +0.33."""
    return MISSING if math.isnan(x) else f"{100 * x:+z.{digits}f}".replace("-", "−")


def with_interval(mean: float, low: float, high: float) -> str:
    return percent(mean, 2) + ("" if math.isnan(low) else f" [{100 * low:.2f}, {100 * high:.2f}]")


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def listed(names: Iterable[object], most: int = 10, separator: str = ", ") -> str:
    """The first few, and how many more there are. A separator that breaks the line gives that count a line too."""
    texts = list(map(str, names))
    if len(texts) <= most:
        return separator.join(texts)
    gap = separator if "\n" in separator else " "
    return f"{separator.join(texts[:most])}{gap}and {len(texts) - most:,} more"


def clipped(text: str, longest: int) -> str:
    """Cut in the middle, since names that are alike most often differ at the end."""
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[-((longest - 1) // 2) :]}"


def setting(value: Any) -> str:
    """A factor's value, much as a study file would give it."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(setting, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.4g}"
    return MISSING if value is None else str(value)


def short_names(keys: list[str]) -> dict[str, str]:
    """Dotted keys without their section, where that is unambiguous."""
    tails = [key.partition(".")[2] or key for key in keys]
    return {key: tail if tails.count(tail) == 1 else key for key, tail in zip(keys, tails, strict=True)}


def distinct_tail(path: str, others: Iterable[str]) -> str:
    """As few of its last parts as tell a path from the others."""
    parts, rivals = PurePath(path).parts, [PurePath(other).parts for other in others if other != path]
    kept = next((count for count in range(1, len(parts)) if all(r[-count:] != parts[-count:] for r in rivals)), 1)
    return "/".join(parts[-kept:])


def one_line(text: str) -> str:
    """Line breaks would end a table's row, and escape characters would drive a terminal."""
    return CONTROL_CHARACTERS.sub(" ", text)


def stage_cells(stages: list[dict[str, Any]]) -> list[list[str]]:
    """A model's own description of its stages as a table, the headings first. Empty if it gives none."""
    rows = [{"stage": number} | stage for number, stage in enumerate(stages, 1)]
    cells = [["×".join(map(str, v)) if isinstance(v, list) else setting(v) for v in row.values()] for row in rows]
    return [list(rows[0]), *cells] if rows else []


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
