"""A run folder as the one process that holds its lock sees it. Every change to a trial goes through here."""

import time
from collections.abc import Callable
from typing import Any

from ablate.console import notify
from ablate.store.files import PARTIAL_SUFFIX
from ablate.store.folder import RunFolder, Snapshot, read_versioned
from ablate.store.records import Latency, Manifest, TrialRecord


class RunWriter:
    def __init__(self, folder: RunFolder) -> None:
        snapshot = folder.read()
        self.folder, self.manifest, self._latencies = folder, snapshot.manifest, snapshot.latencies
        self.records = {record.trial: record for record in snapshot.records}
        self.listeners: list[Callable[[TrialRecord], None]] = []  # told of each record that is saved
        files = folder.manifest_file, folder.manifest_copy
        if not all(path.is_file() and read_versioned(path, Manifest) == self.manifest for path in files):
            folder.write_manifest(self.manifest)
        for path in snapshot.damaged:
            aside = path.with_name(f"{path.name}.{time.time_ns()}.damaged")
            path.rename(aside)
            notify(f"{path} is damaged. It is kept as {aside.name}, and its place is taken anew.")
        for partial in (*folder.path.glob(f".*{PARTIAL_SUFFIX}"), *folder.path.glob(f"*/.*{PARTIAL_SUFFIX}")):
            if time.time() - partial.stat().st_mtime > 3600:  # `ablate report` may be writing a newer one
                partial.unlink(missing_ok=True)

    def snapshot(self) -> Snapshot:
        records = [record for _, record in sorted(self.records.items())]
        return Snapshot(self.manifest, records, self._latencies, predictions=self.folder.predictions)

    def save(self, record: TrialRecord) -> None:
        self.folder.write_record(record)
        for listener in self.listeners:
            listener(record)
        self.records[record.trial] = record

    def save_latency(self, latency: Latency) -> None:
        self.folder.write_latency(latency)
        self._latencies = [*(other for other in self._latencies if other.conditions != latency.conditions), latency]

    def amend_manifest(self, **changes: Any) -> None:
        if any(getattr(self.manifest, name) != value for name, value in changes.items()):
            self.manifest = self.manifest.model_copy(update=changes)
            self.folder.write_manifest(self.manifest)
