"""Where workers keep checkpoints: a path or a URI, through the file systems that Ray's own storage uses."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow.fs

from ablate.errors import RunFailed
from ablate.store.files import write_atomically
from ablate.store.records import TrialRecord

DIGEST_BYTES = 32


class StorageError(RunFailed):
    """The storage is full or out of reach. No trial is to blame, and none could go on."""


class Torn(Exception):
    pass


def checkpoint_name(record: TrialRecord) -> str:
    return f"{record.key}-{record.seed}.checkpoint"


def weights_name(record: TrialRecord) -> str:
    return f"{record.key}-{record.seed}.weights"


@dataclass(frozen=True)
class Storage:
    filesystem: pyarrow.fs.FileSystem
    root: str

    @classmethod
    def at(cls, location: str, folder: str) -> "Storage":
        remote = "://" in location
        filesystem, root = (
            pyarrow.fs.FileSystem.from_uri(location) if remote else (pyarrow.fs.LocalFileSystem(), location)
        )
        return cls(filesystem, f"{root.rstrip('/')}/{folder}")

    def write(self, name: str, content: bytes) -> None:
        path, content = f"{self.root}/{name}", hashlib.sha256(content).digest() + content
        try:
            if isinstance(self.filesystem, pyarrow.fs.LocalFileSystem):
                write_atomically(Path(path), content)
            else:  # an object store shows an upload only once it is whole
                with self.filesystem.open_output_stream(path, compression=None) as stream:
                    stream.write(content)
        except (OSError, RunFailed) as error:
            raise StorageError(str(error)) from error

    def read(self, name: str) -> bytes | None:
        try:
            with self.filesystem.open_input_stream(f"{self.root}/{name}", compression=None) as stream:
                content: bytes = stream.read()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StorageError(f"cannot read {self.root}/{name}: {error}") from error
        if hashlib.sha256(memoryview(content)[DIGEST_BYTES:]).digest() != content[:DIGEST_BYTES]:
            raise Torn(f"{self.root}/{name} is damaged")
        return content[DIGEST_BYTES:]

    def delete(self, name: str) -> None:
        with suppress(OSError):
            self.filesystem.delete_file(f"{self.root}/{name}")

    def keep_only(self, records: Iterable[TrialRecord]) -> None:
        """Keep the checkpoints that these trials can go on from. All else goes, also what a killed launch left."""
        needed = {checkpoint_name(record) for record in records if record.status in ("running", "failed")}
        with suppress(OSError):
            if not needed:
                return self.filesystem.delete_dir(self.root)
            for entry in self.filesystem.get_file_info(pyarrow.fs.FileSelector(self.root)):
                if entry.base_name not in needed:
                    (self.filesystem.delete_file if entry.is_file else self.filesystem.delete_dir)(entry.path)
