"""Following a run that may be training: each look reads only the files that have changed."""

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ablate.errors import InputError
from ablate.store.folder import Kind, RunFolder, Snapshot, read_versioned
from ablate.store.heartbeat import HEARTBEAT, Heartbeat
from ablate.store.records import Manifest, TrialRecord

Stamp = tuple[int, int, int]  # a file's inode, size and time


@dataclass(frozen=True)
class RunState:
    snapshot: Snapshot
    heartbeat: Heartbeat | None = None
    alive: bool = False
    results_version: int = 0  # changes with anything but the epochs of trials that are training
    version: int = 0  # changes with those too


def _stamps(folder: Path) -> dict[str, Stamp]:
    """By name within the run, for each file that a snapshot is made of."""
    stamps = {}
    for part in ("", "trials", "latency", "predictions"):
        with suppress(FileNotFoundError), os.scandir(folder / part) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # a launch has just removed it
                    if entry.name.endswith((".json", ".safetensors")) and not entry.name.startswith("."):
                        stat = entry.stat()
                        stamps[f"{part}/{entry.name}"] = stat.st_ino, stat.st_size, stat.st_mtime_ns
    return stamps


def _status(content: Any) -> str | None:
    return content.status if isinstance(content, TrialRecord) else None


class RunWatcher:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._lock = folder, threading.Lock()
        self._stamps: dict[str, Stamp] = {}
        self._contents: dict[str, Any] = {}
        self._whole: dict[tuple[Stamp, str | None], bool] = {}  # of predictions, by their stamp and expected digest
        self._snapshot: Snapshot | None = None
        self._heartbeat: Heartbeat | None = None
        self._last_beat_seen = 0.0

    def look(self) -> RunState:
        with self._lock:
            try:
                return self._look()
            except OSError as error:
                raise InputError(f"cannot read {self.folder.path}: {error.strerror}") from error

    def _look(self) -> RunState:
        # Before the records, or a launch that ends between the two would seem to have left a trial running.
        heartbeat = self._read_heartbeat()
        alive, stamps = bool(heartbeat and heartbeat.is_alive(self._last_beat_seen)), _stamps(self.folder.path)
        snapshot = self._snapshot if self._snapshot and stamps == self._stamps else self._read(stamps)
        training = {name for name, content in self._contents.items() if alive and _status(content) == "running"}
        settled = frozenset(name if name in training else stamp for name, stamp in stamps.items())
        return RunState(snapshot, heartbeat, alive, hash((settled, alive)), hash((frozenset(stamps.values()), alive)))

    def _read(self, stamps: dict[str, Stamp]) -> Snapshot:
        kept = {name: content for name, content in self._contents.items() if stamps.get(name) == self._stamps.get(name)}
        retrained = any(_status(self._contents[name]) == "complete" for name in self._contents.keys() - kept)
        retrained |= any(stamps.get(n) != was for n, was in self._stamps.items() if n.startswith("predictions/"))

        def read(path: Path, kind: type[Kind]) -> Kind | None:
            if (name := f"{'' if kind is Manifest else path.parts[-2]}/{path.name}") not in kept:
                kept[name] = read_versioned(path, kind)
            return kept[name]

        snapshot = self.folder.read(read)
        snapshot = replace(snapshot, damaged=snapshot.damaged + self._damaged_predictions(snapshot, stamps))
        if self._snapshot and not retrained:  # what is derived from predictions is cached by their reader
            snapshot = replace(snapshot, predictions=self._snapshot.predictions)
        self._stamps, self._contents, self._snapshot = stamps, kept, snapshot
        return snapshot

    def _damaged_predictions(self, snapshot: Snapshot, stamps: dict[str, Stamp]) -> list[Path]:
        files, damaged = self.folder.predictions, []
        for record in snapshot.records:
            path = files.trial_file(record.trial)
            if record.status == "complete" and (stamp := stamps.get(f"predictions/{path.name}")):
                if (key := (stamp, record.files.get("predictions"))) not in self._whole:
                    split = snapshot.manifest.on(record.dataset).data.val_fingerprint(record.fold)
                    self._whole[key] = files.is_whole(record, split)
                if not self._whole[key]:
                    damaged.append(path)
        return damaged

    def _read_heartbeat(self) -> Heartbeat | None:
        try:
            heartbeat = read_versioned(self.folder.path / HEARTBEAT, Heartbeat)
        except FileNotFoundError:
            heartbeat = None
        if self._heartbeat and heartbeat != self._heartbeat:
            self._last_beat_seen = time.time() if heartbeat else 0.0
        self._heartbeat = heartbeat
        return heartbeat
