"""The driver's view of the run folder. Every change to a trial goes through here, to its record."""

import time
from itertools import count
from typing import Any

from ablate.analysis.trials import trials_csv
from ablate.console import notify
from ablate.store.files import PARTIAL_SUFFIX, write_atomically
from ablate.store.folder import RunFolder, Snapshot
from ablate.store.records import Manifest, Phase, TrialRecord


class Ledger:
    def __init__(self, folder: RunFolder) -> None:
        """The caller holds the folder's lock."""
        snapshot = folder.read()
        self.folder, self.manifest = folder, snapshot.manifest
        self.records = {record.trial: record for record in snapshot.records}
        # The lowest free numbers, so that a fixed grid gets the same ones however often it is interrupted.
        self._numbers = (number for number in count() if number not in self.records)
        for path in snapshot.damaged:
            aside = path.with_name(f"{path.name}.{time.time_ns()}.damaged")
            path.rename(aside)
            notify(f"{path} is damaged. It is kept as {aside.name}, and its place is taken anew.")
        for partial in (*folder.path.glob(f".*{PARTIAL_SUFFIX}"), *folder.path.glob(f"*/.*{PARTIAL_SUFFIX}")):
            if time.time() - partial.stat().st_mtime > 3600:  # `ablate report` may be writing a newer one
                partial.unlink(missing_ok=True)

    def next_number(self) -> int:
        return next(self._numbers)

    def of_phase(self, *phases: Phase) -> list[TrialRecord]:
        return [record for _, record in sorted(self.records.items()) if record.phase in phases]

    def save(self, record: TrialRecord) -> None:
        self.folder.write_record(record)
        self.records[record.trial] = record

    def amend_manifest(self, **changes: Any) -> None:
        self.manifest = Manifest(**(dict(self.manifest) | changes))
        self.folder.write_manifest(self.manifest)

    def write_csv(self) -> None:
        snapshot = Snapshot(self.manifest, self.of_phase("main", "tune", "confirm"))
        write_atomically(self.folder.csv_file, trials_csv(snapshot))
