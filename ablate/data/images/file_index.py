"""What earlier launches found in image files, kept in the user's cache folder so that each is decoded once."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import PIL

from ablate.data.sources.source import Notify

VERSION = 3  # raise it when decoding, resizing, a record's meaning or what counts as a near copy changes
MAX_BYTES = 10_000_000_000  # of all indexes; those unused for longest go first
SECOND, CLOCK_TICK = 10**9, 20 * 10**6  # in nanoseconds


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ablate"
    return Path(os.environ.get("ABLATE_CACHE_DIR") or default).expanduser().absolute()


def hashed_name(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def stamp(path: bytes | Path) -> tuple[int, int, int, int]:
    """What differs once a file is rewritten or replaced. Copying tools can set a modification time, but no ctime."""
    try:
        found = os.stat(path)  # noqa: PTH116 - paths are bytes
    except OSError:
        return -1, 0, 0, 0
    return found.st_size, found.st_ino % 2**63, found.st_mtime_ns % 2**63, found.st_ctime_ns


class FileIndex:
    """The records of one split's files under one set of settings, and their resized pixels if those fit in memory.

    It is replaced whole, so launches side by side need no lock, and checksummed, so a damaged one counts as none.
    """

    def __init__(self, paths: np.ndarray, *settings: object) -> None:
        self.file = _file_for(*settings)
        self.paths = paths
        now = time.time_ns()
        # Taken before any decoding, so that a file which changes meanwhile is decoded again next time.
        self.stamps = np.array([stamp(path) for path in paths.tolist()], np.int64)
        # A file written within the file system's present tick could change again and keep its stamp.
        changed = self.stamps[:, 3]
        self.settled = np.abs(now - changed) > np.where(changed % SECOND, CLOCK_TICK, 2 * SECOND)

    def load(self, kind: np.dtype, with_pixels: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The rows whose files are unchanged, their records, and their pixels if wanted and stored."""
        try:
            with self.file.open("rb") as file, np.load(file) as stored:
                places = {path: at for at, path in enumerate(stored["paths"].tolist())}
                at = np.array([places.get(path, -1) for path in self.paths.tolist()])
                rows = np.flatnonzero((at >= 0) & (stored["stamps"][at] == self.stamps).all(axis=1))
                records = stored["records"].view(kind)[at[rows]]
                pixels = stored["pixels"] if with_pixels and "pixels" in stored else None
                if pixels is not None and not np.array_equal(at[rows], np.arange(len(pixels))):
                    pixels = pixels[at[rows]]
        except Exception:  # absent, or damaged in any of the ways that zipfile and NumPy report
            return np.zeros(0, np.int64), np.zeros(0, kind), None
        with suppress(OSError):
            os.utime(self.file)
        return rows, records, pixels

    def save(self, readable: np.ndarray, records: np.ndarray, pixels: np.ndarray | None, notify: Notify) -> None:
        stamps = np.where((readable & self.settled)[:, None], self.stamps, -2)
        arrays: dict[str, Any] = {"paths": self.paths, "stamps": stamps, "records": records.view(np.uint8)}
        if pixels is not None and pixels.nbytes < MAX_BYTES / 2:
            arrays["pixels"] = pixels
        _write(self.file, arrays, notify)


def cached_array(key: tuple[object, ...], find: Callable[[], np.ndarray], notify: Notify) -> np.ndarray:
    """What `find` gives, which `key` must determine."""
    path = _file_for(*key)
    with suppress(Exception), path.open("rb") as file, np.load(file) as stored:  # absent or damaged, as an index may be
        return stored["found"]
    _write(path, {"found": (found := find())}, notify)
    return found


def _file_for(*key: object) -> Path:
    return cache_folder() / "index" / f"{hashed_name(VERSION, PIL.__version__, *key)}.npz"


def _write(path: Path, arrays: dict[str, Any], notify: Notify) -> None:
    partial = None
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
            partial = Path(file.name)
            np.savez(file, **arrays)
        partial.replace(path)
    except OSError as error:
        notify(f"Cannot keep an index in {path.parent} ({error.strerror}); set ABLATE_CACHE_DIR to move it.")
    finally:
        if partial:
            partial.unlink(missing_ok=True)
    with suppress(OSError):  # another launch may be pruning too
        _prune(path.parent)


def _prune(folder: Path) -> None:
    total = 0
    for file in sorted([*folder.glob("*.npz"), *folder.glob("*.partial")], key=lambda file: -file.stat().st_mtime):
        total += file.stat().st_size
        if total > MAX_BYTES:
            file.unlink()
