"""`ablate table`: a run's result, for a paper or a spreadsheet."""

from pathlib import Path

from ablate.analysis.costs import cost_named
from ablate.commands.results import read_run
from ablate.console import notify
from ablate.errors import InputError
from ablate.formatting import SEEN_IN_TRAINING
from ablate.report.privacy import without_paths
from ablate.report.tables.formats import table_csv, table_markdown
from ablate.report.tables.latex import label_for, table_latex
from ablate.report.tables.table import with_columns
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
    baseline: str | None = None,
) -> str:
    if format != "latex" and (label or width):
        raise InputError("--label and --width are for --format latex")
    snapshot = without_paths(read_run(path)) if format == "latex" else read_run(path)
    from ablate.report.tables.result import result_table

    table = result_table(snapshot, cost_named(snapshot, cost), baseline)
    table.title = caption or table.title
    names = [] if columns is None else columns.split(",")
    if format == "csv":
        if snapshot.manifest.trained_on_val:  # the other formats have it as a note
            notify(SEEN_IN_TRAINING)
        return table_csv(table, names)
    if names:
        table = with_columns(table, names)
    if format == "markdown":
        return table_markdown(table)
    return table_latex(table, label or label_for(snapshot.manifest.name), inches("--width", width) if width else None)
