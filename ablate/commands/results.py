"""Showing a run's result in the terminal. pandas loads only for that, as every command imports this."""

from collections.abc import Collection, Sequence
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from ablate.console import notify, printable, results, show
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.watching import RunWatcher

UNBOUNDED = 100_000


def show_table(columns: Sequence[str], rows: Sequence[Sequence[str]], numeric: Collection[int] = ()) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(columns):
        table.add_column(Text(printable(heading)), justify="right" if index in numeric else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # At its full width: a cut figure is worse than a wrapped line.
    table.width = results.measure(table, options=results.options.update_width(UNBOUNDED)).maximum
    results.print(table, crop=False)


def read_run(path: Path) -> Snapshot:
    return _with_damage_told(RunFolder(path).read())


def _with_damage_told(snapshot: Snapshot) -> Snapshot:
    for damaged in snapshot.damaged:
        notify(f"{damaged} is damaged, and is left out. Running the study again replaces it.")
    return snapshot


def show_result(path: Path) -> None:
    from ablate.report.tables.result import result_table

    table = result_table(read_run(path))
    show(f"\n{table.title}")
    show_table(table.headings, table.rows, table.numeric)
    show("\n".join(["", *table.notes, f"Report: {RunFolder(path).report_file}"]))


def rewrite(path: Path) -> Path:
    from ablate.analysis.frames import trials_csv
    from ablate.report.page.document import write_report

    folder = RunFolder(path)
    reading = RunWatcher(folder).look()
    write_atomically(folder.csv_file, trials_csv(_with_damage_told(reading.snapshot)))
    return write_report(folder, reading)
