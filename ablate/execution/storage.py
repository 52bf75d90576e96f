"""Where workers keep checkpoints: a path or a URI, through the file systems that Ray's own storage uses."""

import hashlib
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow.fs

from ablate.errors import RunFailed, StorageError
from ablate.execution.environment import NO_INSTANCE_ROLES
from ablate.store.files import write_atomically
from ablate.store.folder import RunFolder
from ablate.store.records import TrialRecord
from ablate.store.writer import RunWriter
from ablate.study.study import Study

DIGEST_BYTES = 32


class DamagedFile(Exception):
    """Its content does not match the digest that it begins with."""


def checkpoint_name(record: TrialRecord) -> str:
    return f"{record.identity}.checkpoint"


def weights_name(record: TrialRecord) -> str:
    return f"{record.identity}.weights"


def predictions_name(record: TrialRecord) -> str:
    return f"{record.identity}.predictions"


def _can_go_on(record: TrialRecord) -> bool:
    return not record.ended or record.status == "failed"


@dataclass(frozen=True)
class CheckpointStorage:
    filesystem: pyarrow.fs.FileSystem
    root: str

    @classmethod
    def at(cls, location: str, folder: str) -> "CheckpointStorage":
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
            raise DamagedFile(f"{self.root}/{name} is damaged")
        return content[DIGEST_BYTES:]

    def delete(self, name: str) -> None:
        with suppress(OSError):
            self.filesystem.delete_file(f"{self.root}/{name}")

    def keep_only(self, records: Iterable[TrialRecord]) -> None:
        """Keep the checkpoints that these trials can go on from. All else goes, also what a killed launch left."""
        needed = {checkpoint_name(record) for record in records if _can_go_on(record)}
        with suppress(OSError):
            if not needed:
                return self.filesystem.delete_dir(self.root)
            for entry in self.filesystem.get_file_info(pyarrow.fs.FileSelector(self.root)):
                if entry.base_name not in needed:
                    (self.filesystem.delete_file if entry.is_file else self.filesystem.delete_dir)(entry.path)


def _advice(error: Exception) -> str:
    """Without credentials the S3 client sends its request unsigned, so all that it can report is the refusal."""
    if "ACCESS_DENIED" not in str(error) or os.environ.get(NO_INSTANCE_ROLES, "").lower() != "true":
        return ""
    return (
        "\nCredentials are looked for in the environment and in ~/.aws. "
        f"To use this machine's instance role, set {NO_INSTANCE_ROLES}=false."
    )


def open_storage(study: Study, store: RunWriter) -> CheckpointStorage:
    """A run that was copied takes a folder of its own on shared storage, with copies of its checkpoints."""
    was, here = store.manifest.location, store.folder.location()
    same = was and was.inode == here.inode and (was.path == here.path or not RunFolder(was.path).is_run())
    name = store.manifest.id if same else uuid.uuid4().hex[:12]
    storage = CheckpointStorage.at(str(store.folder.path), "checkpoints")
    if location := study.spec.resources.storage:
        try:
            storage, original = (CheckpointStorage.at(location, f"ablate-{each}") for each in (name, store.manifest.id))
            storage.write("probe", b"?")
            for record in filter(_can_go_on, () if same else store.records.values()):
                with suppress(DamagedFile):
                    if checkpoint := original.read(checkpoint_name(record)):
                        storage.write(checkpoint_name(record), checkpoint)
        except (OSError, ValueError, StorageError) as error:
            raise study.document.error(
                [("resources.storage", f"cannot be written: {error}{_advice(error)}")]
            ) from error
    store.amend_manifest(id=name, location=here)
    return storage
