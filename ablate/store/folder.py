"""The run folder: where each file lies, and reading and writing it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ablate.errors import InputError
from ablate.memory import without_garbage_collection
from ablate.store.files import PARTIAL_SUFFIX, write_atomically
from ablate.store.lock import LOCK, RunLock
from ablate.store.migrations import upgraded_manifest, upgraded_record
from ablate.store.predictions import PredictionFiles
from ablate.store.records import FORMAT_VERSION, Latency, Location, Manifest, Stored, TrialRecord

Kind = TypeVar("Kind", bound=Stored)
Reader = Callable[[Path, Any], Any]  # as `read_versioned`
UPGRADES = {Manifest: upgraded_manifest, TrialRecord: upgraded_record}


class LostManifest(InputError):
    """The folder has a run's records, and no manifest that can be read."""


@dataclass(frozen=True)
class Snapshot:
    """A run at one moment. Every table, figure and report is derived from one."""

    manifest: Manifest
    records: list[TrialRecord]  # all on disk, in trial order; `analysis.trials.in_study` gives those that count
    latencies: list[Latency] = field(default_factory=list)  # oldest first
    damaged: list[Path] = field(default_factory=list)  # files that could not be read
    predictions: PredictionFiles | None = None  # read on demand


def read_versioned(path: Path, kind: type[Kind]) -> Kind | None:
    """The content of a JSON file, or None if it is damaged. A file from a newer release is refused."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
        if version <= FORMAT_VERSION:
            current = UPGRADES[kind](content, version) if kind in UPGRADES else content
            return kind.model_validate(current | {"format_version": FORMAT_VERSION})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    raise InputError(f"{path} has format version {version}, and this ablate reads up to {FORMAT_VERSION}. Upgrade it.")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest_file = self.path / "run.json"
        self.manifest_copy = self.path / "run.copy.json"  # every trial depends on the manifest, so it is kept twice
        self.study_file = self.path / "study.yaml"
        self.csv_file = self.path / "trials.csv"
        self.report_file = self.path / "report.html"
        self.plugins = self.path / "plugins"
        self.logs = self.path / "logs"
        self._lock: RunLock | None = None

    @property
    def predictions(self) -> PredictionFiles:
        """A new reader each time, since what is derived from one is cached."""
        return PredictionFiles(self.path / "predictions")

    def record_file(self, trial: int) -> Path:
        return self.path / "trials" / f"{trial:05d}.json"

    def weights_file(self, trial: int) -> Path:
        return self.path / "weights" / f"{trial:05d}.safetensors"

    def plugin_sources(self, manifest: Manifest) -> list[str]:
        """The run's own copies of its plugin files, and the names of its modules."""
        return [str(copy) if (copy := self.plugins / name).is_file() else name for name in manifest.plugins]

    def location(self) -> Location:
        return Location(path=str(self.path.resolve()), inode=self.path.stat().st_ino)

    def is_run(self) -> bool:
        return self.manifest_file.is_file() or self.manifest_copy.is_file()

    def manifest(self, read: Reader = read_versioned) -> Manifest:
        if not self.is_run():
            raise InputError(f"{self.path} is not a run folder: it has no {self.manifest_file.name}")
        for path in (self.manifest_file, self.manifest_copy):
            if path.is_file() and (manifest := read(path, Manifest)):
                return manifest
        if any(self.records().values()):
            raise LostManifest(f"{self.manifest_file} is damaged. Run the study again: that rebuilds it.")
        raise InputError(f"{self.manifest_file} is damaged, or was not written by ablate. Nothing was changed.")

    @without_garbage_collection()  # reading makes many objects and no garbage
    def records(self, read: Reader = read_versioned) -> dict[Path, TrialRecord | None]:
        """None for a file that is damaged."""
        records = {path: read(path, TrialRecord) for path in self.path.glob("trials/[0-9]*.json")}
        return {path: record if record and self._is_sound(path, record) else None for path, record in records.items()}

    def _is_sound(self, path: Path, record: TrialRecord) -> bool:
        return path == self.record_file(record.trial) and (record.status != "complete" or record.accuracy is not None)

    def read(self, read: Reader = read_versioned, manifest: Manifest | None = None) -> Snapshot:
        """A `read` of the caller's can spare the files that it has read before."""
        manifest, records = manifest or self.manifest(read), self.records(read)
        latencies = {path: read(path, Latency) for path in self.path.glob("latency/[!.]*.json")}
        return Snapshot(
            manifest,
            sorted(filter(None, records.values()), key=lambda record: record.trial),
            sorted(filter(None, latencies.values()), key=lambda latency: latency.measured),
            sorted(path for path, content in {**records, **latencies}.items() if content is None),
            self.predictions,
        )

    def _write(self, path: Path, content: str) -> None:
        if self._lock:
            self._lock.require_held()
        write_atomically(path, content)

    def write_manifest(self, manifest: Manifest) -> None:
        content = manifest.model_dump_json(indent=1)
        for path in (self.manifest_file, self.manifest_copy):
            self._write(path, content)

    def write_record(self, record: TrialRecord) -> None:
        self._write(self.record_file(record.trial), record.model_dump_json(indent=1))

    def write_latency(self, latency: Latency) -> None:
        setting = hashlib.sha256(f"{latency.device} {latency.threads}".encode()).hexdigest()[:8]
        runtime = "" if latency.runtime == "torch" else f"-{latency.runtime}"
        name = f"batch-{latency.batch_size}-{setting}{runtime}.json"
        self._write(self.path / "latency" / name, latency.model_dump_json(indent=1))

    def refuse_foreign(self) -> None:
        """Raise unless this is a run, an empty folder or nothing yet."""
        if self.is_run():
            with suppress(LostManifest):
                self.manifest()
        elif self.path.exists() and (
            not self.path.is_dir()
            or any(not path.name.startswith(LOCK) and path.suffix != PARTIAL_SUFFIX for path in self.path.iterdir())
        ):
            raise InputError(f"{self.path} exists and is not a run, so it is left alone. Choose another --out.")

    @contextmanager
    def locked(self, new: bool = False) -> Iterator[None]:
        """Hold the folder for one driver."""
        self.refuse_foreign()
        with RunLock(self.path) as self._lock:
            if new and self.is_run():
                raise InputError(f"another ablate process has just started a run in {self.path}")
            yield
