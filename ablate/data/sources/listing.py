"""A folder's entries, without litter and in an order that is the same on every file system."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ablate.data.names import tidy
from ablate.errors import InputError

# Left by operating systems, archivers and file servers. So is every name that starts with a dot.
LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "icon\r"}


def entries(folder: Path, exclude: Sequence[str] = ()) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            kept = [entry for entry in found if entry.name[0] != "." and entry.name.lower() not in LITTER]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from error
    for pattern in exclude:
        kept = [entry for entry in kept if entry.name != pattern and not fnmatchcase(tidy(entry.name), pattern)]
    return sorted(kept, key=lambda entry: (tidy(entry.name), entry.name))


def folders_in(folder: Path, exclude: Sequence[str] = ()) -> list[Path]:
    return [Path(entry) for entry in entries(folder, exclude) if entry.is_dir()]


def files_under(
    folder: Path, exclude: Sequence[str] = (), depth: int = -1, parents: frozenset[Path] = frozenset()
) -> list[str]:
    """Through links, and into `depth` levels of folders, or all of them."""
    if (real := folder.resolve()) in parents:  # a link to a folder above
        return []
    files = []
    for entry in entries(folder, exclude):
        if not entry.is_dir():
            files.append(entry.path)
        elif depth:
            files += files_under(Path(entry), exclude, depth - 1, parents | {real})
    return files
