"""`ablate table`: a run's result, for a paper or a spreadsheet."""

from dataclasses import replace
from pathlib import Path

from ablate.analysis.budgets import cost_named
from ablate.commands.results import read_run
from ablate.console import notify
from ablate.errors import InputError
from ablate.formatting import SEEN_IN_TRAINING
from ablate.report.privacy import without_paths
from ablate.report.tables.formats import render
from ablate.report.tables.latex import label_for, to_latex
from ablate.report.tables.result import result_table
from ablate.report.tables.table import with_columns, with_fields
from ablate.report.widths import inches


def table_text(
    path: Path,
    format: str,
    *,
    cost: str | None,
    columns: str | None,
    caption: str | None,
    label: str | None,
    width: str | None,
) -> str:
    if format != "latex" and (label or width):
        raise InputError("--label and --width are for --format latex")
    snapshot = without_paths(read_run(path)) if format == "latex" else read_run(path)
    table = result_table(snapshot, cost_named(snapshot, cost))
    table = replace(table, title=caption or table.title)
    if columns is not None:
        table = (with_fields if format == "csv" else with_columns)(table, columns.split(","))
    if format == "latex":
        return to_latex(table, label or label_for(snapshot.manifest.name), inches("--width", width) if width else None)
    if format == "csv" and snapshot.manifest.trained_on_val:  # the other formats have it as a note
        notify(SEEN_IN_TRAINING)
    return render(table, format)
