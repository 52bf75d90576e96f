"""The temporary folder of a local Ray, which lasts for one launch."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ray._common.utils import get_default_system_temp_dir

from ablate.console import notify
from ablate.errors import InputError

LONGEST_PATH = 38  # bytes; a socket's path may have 107, and Ray adds the rest


def temporary_folder() -> Path:
    """Where Ray would put its files. Raises InputError if nothing can be written there."""
    folder = Path(get_default_system_temp_dir() or "/tmp").absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"?")
    except OSError as error:
        name = "RAY_TMPDIR" if "RAY_TMPDIR" in os.environ else "TMPDIR"
        why = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write to the temporary folder {folder}: {why}. Set {name} to another.") from None
    return folder


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A new folder, under a name that is short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory(prefix="ablate-", dir=temporary_folder(), ignore_cleanup_errors=True) as folder:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            # Unlike a link in /tmp, this name needs no second place that can be written.
            is_long = sys.platform == "linux" and len(os.fsencode(folder)) > LONGEST_PATH
            yield Path(f"/proc/{os.getpid()}/fd/{descriptor}" if is_long else folder)
        finally:
            os.close(descriptor)


def keep_logs(scratch: Path, destination: Path) -> None:
    """Those that say anything, in place of an earlier launch's."""
    logs = sorted(scratch.glob("session_[0-9]*/logs"))[-1:]
    with suppress(OSError):  # a full disk may be the very failure
        if files := [file for folder in logs for file in folder.iterdir() if file.is_file() and file.stat().st_size]:
            shutil.rmtree(destination, ignore_errors=True)
            destination.mkdir(parents=True)
            for file in files:
                shutil.copyfile(file, destination / file.name)
            notify(f"Ray's logs, with the workers' output and tracebacks, are in {destination}")
