"""Following a run that may be training: each look reads only the files that have changed."""

import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ablate.errors import InputError
from ablate.store.folder import Kind, RunFolder, Snapshot, read_versioned
from ablate.store.heartbeat import HEARTBEAT, Heartbeat
from ablate.store.records import Latency, Manifest, TrialRecord

Stamp = tuple[int, int, int]  # a file's inode, size and time


@dataclass(frozen=True)
class Reading:
    snapshot: Snapshot
    heartbeat: Heartbeat | None = None
    alive: bool = False
    results_version: int = 0  # changes with anything but the epochs of trials that are training
    version: int = 0  # changes with those too


class Watcher:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._lock = folder, threading.Lock()
        self._files: dict[Path, tuple[Stamp, Any]] = {}
        self._predictions = folder.predictions
        self._heartbeat: Heartbeat | None = None
        self._last_beat_seen = 0.0

    def look(self) -> Reading:
        with self._lock:
            try:
                return self._look()
            except OSError as error:
                raise InputError(f"cannot read {self.folder.path}: {error.strerror}") from error

    def _look(self) -> Reading:
        # Before the records, or a launch that ends between the two would seem to have left a trial running.
        heartbeat = self._read_heartbeat()
        alive, known, found = bool(heartbeat and heartbeat.is_alive(self._last_beat_seen)), self._files, {}

        def read(path: Path, kind: type[Kind]) -> Kind | None:
            stat = path.stat()
            stamp, (before, content) = (stat.st_ino, stat.st_size, stat.st_mtime_ns), known.get(path, (None, None))
            if stamp != before and isinstance(content, TrialRecord) and content.status == "complete":
                self._predictions = self.folder.predictions  # what was derived from the old ones is cached
            found[path] = stamp, content if stamp == before else read_versioned(path, kind)
            return found[path][1]

        folder = self.folder
        manifest = (folder.is_run() and read(folder.manifest_file, Manifest)) or folder.manifest()
        records = {path: read(path, TrialRecord) for path in folder.path.glob("trials/[0-9]*.json")}
        latencies = {path: read(path, Latency) for path in folder.path.glob("latency/[!.]*.json")}
        snapshot = Snapshot(
            manifest,
            sorted(filter(None, records.values()), key=lambda record: record.trial),
            sorted(filter(None, latencies.values()), key=lambda latency: latency.measured),
            sorted(path for path, content in {**records, **latencies}.items() if content is None),
            self._predictions,
        )
        self._files = found
        settled = frozenset(
            content.trial if alive and isinstance(content, TrialRecord) and content.status == "running" else stamp
            for stamp, content in found.values()
        )
        everything = frozenset(stamp for stamp, _ in found.values())
        return Reading(snapshot, heartbeat, alive, hash((settled, alive)), hash((everything, alive)))

    def _read_heartbeat(self) -> Heartbeat | None:
        try:
            heartbeat = read_versioned(self.folder.path / HEARTBEAT, Heartbeat)
        except FileNotFoundError:
            heartbeat = None
        if self._heartbeat and heartbeat != self._heartbeat:
            self._last_beat_seen = time.time() if heartbeat else 0.0
        self._heartbeat = heartbeat
        return heartbeat
