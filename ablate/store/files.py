"""Writing a file so that a reader, or a crash, sees all of it or none."""

import hashlib
import os
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ablate.errors import InputError, RunFailed

PARTIAL_SUFFIX = ".partial"


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_atomically(path: Path, content: str | bytes) -> None:
    _write_all({path: content})


def write_together(contents: Mapping[Path, str | bytes]) -> None:
    """All of the files or none: on a fault, the folders that were made for them go too."""
    places = {place for path in contents for place in (path, *path.parents)}
    new = sorted((place for place in places if not os.path.lexists(place)), reverse=True)
    try:
        _write_all(contents)
    except BaseException:
        for place in new:
            with suppress(OSError):
                place.rmdir() if place.is_dir() else place.unlink()
        raise


def _write_all(contents: Mapping[Path, str | bytes]) -> None:
    """No file is replaced until all are on the disk."""
    partials = {path: path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}") for path in contents}
    try:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with partials[path].open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path)
    except OSError as error:
        raise RunFailed(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        for partial in filter(Path.exists, partials.values()):
            partial.unlink()


def require_writable(out: Path) -> None:
    """For a file or a folder, before any work is done, and without leaving anything."""
    try:
        nearest = next(path for path in (out, *out.absolute().parents) if path.is_symlink() or path.exists())
        if not out.is_file():  # whether that may be replaced is for the caller to say
            tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}. Choose another --out.") from None
