"""Keeping trials.csv and the report current. Both are derived, so a fault in either never stops training."""

import time
from collections.abc import Callable

from ablate.analysis.frames import trials_csv
from ablate.console import notify
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder
from ablate.store.store import Store

WriteReport = Callable[[RunFolder], object]
REPORT_SECONDS = 120


class Outputs:
    def __init__(self, store: Store, write_report: WriteReport) -> None:
        self._store, self._write_report = store, write_report
        self._refreshed = time.monotonic()
        self._faults: set[str] = set()

    def __enter__(self) -> "Outputs":
        self.refresh()  # so that even `kill -9` leaves a report
        return self

    def __exit__(self, *error: object) -> None:
        self.refresh()

    def write_csv(self) -> None:
        file = self._store.folder.csv_file
        self._attempt(file.name, lambda: write_atomically(file, trials_csv(self._store.snapshot())))

    def refresh(self) -> None:
        self.write_csv()
        self._attempt(self._store.folder.report_file.name, lambda: self._write_report(self._store.folder))
        self._refreshed = time.monotonic()

    def refresh_now_and_then(self) -> None:
        if time.monotonic() - self._refreshed > REPORT_SECONDS:
            self.refresh()

    def _attempt(self, name: str, write: Callable[[], object]) -> None:
        try:
            write()
        except Exception as error:
            if name not in self._faults:
                notify(f"{name} is not up to date ({type(error).__name__}: {error}). `ablate report` writes it again.")
            self._faults.add(name)
