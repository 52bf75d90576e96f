"""Keeping trials.csv and the report current. Both are derived, so a fault in either never stops training."""

import time
from collections.abc import Callable

from ablate.analysis.frames import trials_csv
from ablate.console import notify
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder
from ablate.store.writer import RunWriter

WriteReport = Callable[[RunFolder], object]
REPORT_SECONDS = 120  # between two reports, at least
MOST_SHARE = 0.02  # of the loop's time for each file, since writing one takes longer as the study grows


class DerivedFiles:
    def __init__(self, store: RunWriter, write_report: WriteReport) -> None:
        self._store, self._write_report = store, write_report
        self.csv_is_behind = False
        self._csv_due = self._report_due = 0.0
        self._faults: set[str] = set()

    def __enter__(self) -> "DerivedFiles":
        self.refresh()  # so that even `kill -9` leaves a report
        return self

    def __exit__(self, *error: object) -> None:
        self.refresh()

    def refresh(self) -> None:
        self._refresh_csv()
        self._refresh_report()

    def refresh_now_and_then(self) -> None:
        if self.csv_is_behind and time.monotonic() > self._csv_due:
            self._refresh_csv()
        if time.monotonic() > self._report_due:
            self._refresh_report()

    def _refresh_csv(self) -> None:
        """Whole, since a new trial can take an earlier one off the front."""
        file, self.csv_is_behind = self._store.folder.csv_file, False
        self._csv_due = self._write(file.name, lambda: write_atomically(file, trials_csv(self._store.snapshot())))

    def _refresh_report(self) -> None:
        folder = self._store.folder
        due = self._write(folder.report_file.name, lambda: self._write_report(folder))
        self._report_due = max(due, time.monotonic() + REPORT_SECONDS)

    def _write(self, name: str, write: Callable[[], object]) -> float:
        """Returns when it can be afforded again."""
        started = time.thread_time()
        try:
            write()
        except Exception as error:
            if name not in self._faults:
                notify(f"{name} is not up to date ({type(error).__name__}: {error}). `ablate report` writes it again.")
            self._faults.add(name)
        return time.monotonic() + (time.thread_time() - started) / MOST_SHARE
