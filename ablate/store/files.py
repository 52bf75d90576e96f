"""Writing a file so that a reader, or a crash, sees all of it or none."""

import hashlib
import os
import tempfile
import uuid
from pathlib import Path

from ablate.errors import InputError, RunFailed

PARTIAL_SUFFIX = ".partial"


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunFailed(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if partial.exists():
            partial.unlink()


def require_writable(out: Path) -> None:
    """For a file or a folder, before any work is done, and without leaving anything."""
    try:
        nearest = next(path for path in (out, *out.absolute().parents) if path.is_symlink() or path.exists())
        if not out.is_file():  # whether that may be replaced is for the caller to say
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}. Choose another --out.") from None
